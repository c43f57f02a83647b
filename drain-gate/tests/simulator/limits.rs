//! The traffic that a gate cannot be safe for. Only these kinds excuse a lost request.

use crate::{
    client::{Exchange, Failure},
    history::{History, MEMORY},
    world::{Client, Protocol, Reuse, Role, World},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit {
    Unexpected,
    SilentAndUnreadable,
    SlowDatagram,
    LooksLikeMonitoring,
    UnreadableOnAMonitoringPort,
    NotMovedBySleep,
}

impl Limit {
    pub const ALL: [Self; 6] = [
        Self::Unexpected,
        Self::SilentAndUnreadable,
        Self::SlowDatagram,
        Self::LooksLikeMonitoring,
        Self::UnreadableOnAMonitoringPort,
        Self::NotMovedBySleep,
    ];

    pub fn in_the_manual(self) -> &'static str {
        match self {
            Self::Unexpected => "A request after a silence that nothing foretold",
            Self::SilentAndUnreadable => {
                "An unreadable connection that is silent for `requestTimeout`"
            }
            Self::SlowDatagram => "A datagram whose answer takes longer than `quiet`",
            Self::LooksLikeMonitoring => "A client's request that looks like monitoring",
            Self::UnreadableOnAMonitoringPort => {
                "Unreadable clients on a port that is named for monitoring"
            }
            Self::NotMovedBySleep => {
                "A request that begins after `sleep`, on a connection that was not moved"
            }
        }
    }

    /// The kind that a failed exchange is of, if any.
    pub fn of(
        world: &World,
        history: &History<'_>,
        client: &Client,
        exchange: &Exchange,
    ) -> Option<Self> {
        let (hook, sigterm) = (world.hook, history.played.sigterm);
        let (can_read, has_begun) = (history.can_read(client, exchange), exchange.began <= sigterm);
        let applies = |limit: &Self| match limit {
            Self::Unexpected => {
                let expected = |address| history.expected_until(client.port, address, MEMORY[0]);
                !has_begun
                    && exchange.lost_connection.is_none()
                    && exchange.began >= expected(None).max(expected(Some(client.address)))
            }
            Self::SilentAndUnreadable => {
                let last_byte = sigterm - (sigterm - exchange.began) % client.work.gap;
                (has_begun && !can_read && sigterm - last_byte >= hook.request_timeout)
                    || exchange
                        .lost_connection
                        .is_some_and(|made| sigterm - made >= hook.request_timeout)
            }
            Self::SlowDatagram => {
                client.protocol == Protocol::Udp && sigterm - exchange.began >= hook.quiet
            }
            Self::LooksLikeMonitoring => client.role == Role::LookAlike,
            Self::UnreadableOnAMonitoringPort => history.is_left_to_its_name(client.port),
            Self::NotMovedBySleep => {
                let is_too_young =
                    client.protocol == Protocol::Http2 && exchange.connected > hook.sleep;
                let stays =
                    !hook.moves_clients || client.reuse == Reuse::IgnoresClose || is_too_young;
                sigterm > history.sigterm_in_control
                    && exchange.began > history.sigterm_in_control
                    && (stays || !history.can_be_awaited(client, exchange))
            }
        };
        let is_by_sigterm = matches!(exchange.failure, Some(Failure::Cut | Failure::Refused));
        Self::ALL.into_iter().filter(|_| is_by_sigterm).find(applies)
    }
}
