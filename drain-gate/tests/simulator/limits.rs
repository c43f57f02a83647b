//! The traffic that a gate cannot be safe for. Only these kinds excuse a lost request. Each says
//! what the client did, and none says how the gate decides.

use crate::{
    client::{Exchange, Failure},
    history::{History, MINUTE},
    service::{Kind, LATE, USUAL_TTL},
    world::{Cause, Client, Library, Protocol, Reuse, Rhythm, Role, SECOND, Shape, World},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit {
    NotInPorts,
    LeftToAGuess,
    Newcomer,
    LongestPauseYet,
    SharesAnAddress,
    SilentAndUnreadable,
    SlowDatagram,
    LooksLikeMonitoring,
    UnreadableOnAMonitoringPort,
    NotMovedInAnAddedWait,
    NeededTheLastSeconds,
    DropsCallsUnknown,
}

impl Limit {
    /// Each with the words in which the manual lists it.
    pub const ALL: [(Self, &str); 12] = [
        (Self::NotInPorts, "Clients of a port that `ports` leaves out"),
        (Self::LeftToAGuess, "They are safe only for"),
        (Self::Newcomer, "A client that has not called twice in the last minute"),
        (Self::LongestPauseYet, "A client that calls in bursts, after its longest pause yet"),
        (Self::SharesAnAddress, "A client that shares its address with others"),
        (Self::SilentAndUnreadable, "An unreadable connection that is silent for `requestTimeout`"),
        (Self::SlowDatagram, "A datagram whose answer takes longer than `quiet`"),
        (Self::LooksLikeMonitoring, "A client's request that looks like monitoring"),
        (
            Self::UnreadableOnAMonitoringPort,
            "Unreadable clients on a port that is named for monitoring",
        ),
        (
            Self::NotMovedInAnAddedWait,
            "A request that begins during such a wait, on a connection that was not moved",
        ),
        (Self::NeededTheLastSeconds, "A client that is moved late, and needed the last 3 s"),
        (Self::DropsCallsUnknown, "A client that drops its calls at a GOAWAY, and cannot be known"),
    ];

    /// The kind that a failed exchange is of, if any.
    pub fn of(
        world: &World,
        history: &History<'_>,
        client: &Client,
        exchange: &Exchange,
    ) -> Option<Self> {
        let (hook, sigterm) = (world.hook, history.played.sigterm);
        let (can_read, has_begun) = (history.can_read(client, exchange), exchange.began <= sigterm);
        let is_yet_to_come = !has_begun && exchange.lost_connection.is_none();
        let is_passer_by = |one: &Client| one.rhythm == Rhythm::PasserBy;
        let is_same =
            |one: &Client| std::ptr::eq(one, client) || (is_passer_by(one) && is_passer_by(client));
        let own = history.exchanges().filter(|(one, _)| is_same(one)).map(|(_, one)| one.began);
        let calls = Vec::from_iter(own.filter(|at| (sigterm - MINUTE + 1..=sigterm).contains(at)));
        let pauses = || calls.windows(2).map(|pair| pair[1] - pair[0]);
        let applies = |limit: &Self| match limit {
            Self::NotInPorts => !world.counts(client.port),
            Self::LeftToAGuess => {
                let is_short_call =
                    client.work.shape == Shape::Think && client.work.gap < 10 * SECOND;
                let is_frequent =
                    client.schedule.windows(2).all(|pair| pair[1] - pair[0] < hook.quiet);
                let is_safe = world.cause == Cause::Deletion
                    && client.reuse == Reuse::Never
                    && client.connects_early_by == 0
                    && matches!(client.protocol, Protocol::Http1 | Protocol::Tls)
                    && if has_begun {
                        is_short_call
                    } else {
                        is_frequent && calls.len() >= 2 && !is_passer_by(client)
                    };
                hook.is_until_quiet && !is_safe
            }
            Self::Newcomer => is_yet_to_come && calls.len() < 2,
            Self::LongestPauseYet => {
                let pause = calls.last().map(|last| exchange.began - last);
                is_yet_to_come && client.rhythm == Rhythm::Bursts && pause > pauses().max()
            }
            Self::SharesAnAddress => {
                let mut others =
                    world.clients.iter().filter(|one| !is_same(one) && one.port == client.port);
                let is_new = |one: &Client| one.schedule.first().is_some_and(|&at| at > -MINUTE);
                is_yet_to_come
                    && others.any(|one| {
                        one.address == client.address || (is_passer_by(client) && is_new(one))
                    })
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
            Self::NotMovedInAnAddedWait => {
                let is_too_young =
                    client.protocol == Protocol::Http2 && exchange.connected >= hook.sleep;
                let stays = !world.moves(client)
                    || world.moves_from(client.port) > 0
                    || client.reuse == Reuse::IgnoresClose
                    || is_too_young;
                sigterm > history.sigterm_in_control
                    && exchange.began > history.sigterm_in_control
                    && (stays || !history.can_be_awaited(client, exchange))
            }
            Self::NeededTheLastSeconds | Self::DropsCallsUnknown => false,
        };
        let is_dns_slow = world.service.is_some_and(
            |service| matches!(service.kind, Kind::Headless { stale_for } if stale_for > USUAL_TTL),
        );
        let is_late = exchange.began >= history.sigterm_in_control - LATE;
        let left_out = [Self::NotInPorts, Self::UnreadableOnAMonitoringPort];
        match exchange.failure? {
            _ if hook.is_until_quiet && world.cause != Cause::Deletion => Some(Self::LeftToAGuess),
            Failure::Cut | Failure::Refused => {
                Self::ALL.map(|(limit, _)| limit).into_iter().find(applies)
            }
            _ if !has_begun && let Some(limit) = left_out.into_iter().find(applies) => Some(limit),
            Failure::WrongPod => is_late.then_some(Self::NeededTheLastSeconds),
            Failure::NoAddress => (is_late && is_dns_slow).then_some(Self::NeededTheLastSeconds),
            Failure::StaleAddress => (client.hears_at >= history.sigterm_in_control - LATE
                && is_dns_slow)
                .then_some(Self::NeededTheLastSeconds),
            Failure::Dropped => {
                (client.library == Library::TunedUndici).then_some(Self::DropsCallsUnknown)
            }
            Failure::NotAuthenticated | Failure::OutOfPorts => None,
        }
    }
}
