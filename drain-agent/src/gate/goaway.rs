//! What the agent does so that a pod's HTTP/2 connections get their GOAWAY.

use std::{io, sync::Arc};

use drain_core::{
    forge::{Forged, RawSockets},
    netns::Netns,
};
use drain_gate::Poke;
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::{Context, Message};
use crate::model::{Cookie, Target};

/// The pod's shifter, as one hook knows it. The hook goes on looking while that is attached.
pub enum Shifter {
    NotAsked,
    Asked(oneshot::Receiver<()>),
    Attached,
    Refused,
}

impl Shifter {
    /// The first call asks for it.
    pub fn want(&mut self, cookie: Cookie, context: &Context) {
        match self {
            Self::NotAsked => {
                let (reply, is_attached) = oneshot::channel();
                let _ = context.messages.send(Message::WantsShifter { cookie, reply });
                *self = Self::Asked(is_attached);
            }
            Self::Asked(is_attached) => match is_attached.try_recv() {
                Ok(()) => *self = Self::Attached,
                Err(TryRecvError::Closed) => *self = Self::Refused,
                Err(TryRecvError::Empty) => {}
            },
            Self::Attached | Self::Refused => {}
        }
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
