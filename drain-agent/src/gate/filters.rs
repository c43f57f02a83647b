//! The filters can be removed or bypassed. They prove themselves by seeing the SYN of a call.

use std::time::Duration;

use tokio::{net::TcpStream, time};

use super::{Context, Message, Site};

/// The handshake never leaves the node.
const PATIENCE: Duration = Duration::from_millis(500);

/// Dials the gate from the node, as kubelet does. `None` if that fails.
pub async fn filters_see_a_call(site: Site, context: &Context) -> Option<bool> {
    let gate = site.address?;
    let stream = time::timeout(PATIENCE, TcpStream::connect(gate)).await.ok()?.ok()?;
    let is_seen = context.maps().call_began(gate, stream.local_addr().ok()?).is_some();
    // A reset leaves no socket behind in the pod.
    let _ = stream.set_zero_linger();
    Some(report(is_seen, site, context))
}

/// Gives `is_seen` back.
pub fn report(is_seen: bool, site: Site, context: &Context) -> bool {
    if !is_seen {
        let _ = context.messages.send(Message::FiltersMissedCall { cookie: site.cookie });
    }
    is_seen
}
