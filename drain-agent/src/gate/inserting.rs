//! What the agent does so that a GOAWAY or a header can be inserted.

use std::{future, io, sync::Arc};

use drain_core::{
    forge::{Forged, RawSockets},
    netns::Netns,
};
use drain_gate::{Poke, Shifter};
use tokio::sync::oneshot;

use super::{Context, Message};
use crate::model::{Cookie, Target};

/// The pod's shifter, as one hook knows it. The hook goes on looking while that is attached.
#[derive(Default)]
pub struct ShifterRequest {
    pub state: Shifter,
    reply: Option<oneshot::Receiver<()>>,
}

impl ShifterRequest {
    /// Only the first call asks.
    pub fn ask(&mut self, cookie: Cookie, context: &Context) {
        if self.state == Shifter::Awaited && self.reply.is_none() {
            let (reply, is_attached) = oneshot::channel();
            let _ = context.messages.send(Message::WantsShifter { cookie, reply });
            self.reply = Some(is_attached);
        }
    }

    /// Returns once it has been attached or refused, and never again.
    pub async fn changed(&mut self) {
        let Some(reply) = &mut self.reply else { return future::pending().await };
        self.state = reply.await.map_or(Shifter::Refused, |()| Shifter::Attached);
        self.reply = None;
    }
}

/// Has each socket send an acknowledgement, which its GOAWAY can be made from.
pub async fn poke(target: &Target, pokes: &[Poke], context: &Arc<Context>) -> io::Result<()> {
    /// A poke is so far behind that the socket takes nothing from the segment.
    const BEHIND: u32 = 1 << 30;

    if pokes.is_empty() {
        return Ok(());
    }
    let (target, pokes) = (target.clone(), pokes.to_vec());
    let send = move || {
        let netns = Netns::reopen(&target.path, target.cookie).map_err(io::Error::other)?;
        let raw = netns.enter(RawSockets::open)?;
        let send = |&Poke { ends, bound_interface, next_received }| {
            raw.send(ends, bound_interface, &Forged::challenge(next_received.wrapping_sub(BEHIND)))
        };
        pokes.iter().map(send).fold(Ok(()), Result::and)
    };
    context.looks.run(send).await?
}
