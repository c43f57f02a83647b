//! The loop of one wait: read the netns on another thread, ask `drain-gate`, sleep, and read again.

use std::{io, sync::Arc};

use drain_api::time::Uptime;
use drain_core::diag;
use drain_gate::{HookFacts, Next, Wait};
use tokio::{sync::watch, time};

use super::{Context, closing::Closing, destination::Lookup, sockets};
use crate::model::{Pod, Target};

/// `note` gets the wait after each look, because this may be dropped at any moment.
pub async fn until_answer(
    mut wait: Box<Wait>,
    (target, pod): (Target, &Pod),
    mut facts: watch::Receiver<HookFacts>,
    mut note: impl FnMut(&Wait),
    context: &Arc<Context>,
) -> io::Result<()> {
    let mut closing = Closing::new(target.clone(), context.clone());
    let mut destination = Lookup::new(pod, wait.is_added(), context);
    loop {
        wait.set_destination(destination.current());
        wait.set_shifter(closing.shifter());
        let (began, known) = (Uptime::now(), facts.borrow_and_update().clone());
        let (target, shared) = (target.clone(), context.clone());
        // A pod can have so many flows that even judging them would hold up the other tasks.
        let look = move || {
            let next = sockets::read(&target, &shared, |reading| {
                wait.look(reading, &known, Uptime::now())
            });
            (wait, next)
        };
        let next;
        (wait, next) = context.looks.run(look).await?;
        note(&wait);
        let by = match next {
            Ok(Next::Answer) => return Ok(()),
            Ok(Next::LookAgainBy(at)) => {
                if wait.moves().wants_destination {
                    destination.ask(context);
                }
                closing.renew(wait.moves()).await;
                at
            }
            Err(error) => match wait.after_failed_look(&facts.borrow(), Uptime::now()) {
                Next::Answer => return Err(error),
                Next::LookAgainBy(at) => at,
            },
        };
        tokio::select! {
            () = time::sleep(by.remaining().min(diag::tick(began.elapsed()))) => {}
            () = destination.changed() => {}
            () = closing.shifter_changed() => {}
            Ok(()) = facts.changed() => {}
        }
    }
}
