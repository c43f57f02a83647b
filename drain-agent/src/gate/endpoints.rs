//! Tells the node whether the Services of a terminating pod have a ready endpoint. With none, its
//! clients fail where no pod can count them.

use super::{Context, Message, destination::Lookup};
use crate::model::{Cookie, Pod};

pub async fn follow_endpoints(cookie: Cookie, pod: &Pod, context: &Context) {
    let mut lookup = Lookup::new(pod, false, context);
    lookup.ask(context);
    loop {
        let endpoints = lookup.current().endpoints;
        let _ = context.messages.send(Message::Endpoints { cookie, endpoints });
        lookup.changed().await;
    }
}
