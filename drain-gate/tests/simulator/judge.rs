//! Holds a world's gate to its promises, by what the clients saw with it and with the sleep.

use drain_api::gate::GateOutcome;

use crate::{
    client::{Exchange, Failure},
    history::{History, MEMORY},
    limits::Limit,
    play::{Played, TICK},
    world::{Cause, Client, Filters, Ms, Protocol, Reuse, Role, SECOND, Shape, World},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    /// No request that the sleep served is lost.
    LosesNothing,
    /// No clean stop becomes a SIGKILL.
    StopsCleanly,
    /// `drained` means that no client failed, and that nothing was unproved.
    DrainedIsTrue,
    /// A known request that ends within `timeout` is answered.
    AwaitsKnownRequests,
    /// It outlasts `sleep` only for a deleted pod's requests, and not for ever new ones.
    OutlastsOnlyForRequests,
    /// It ends once all that it can see is over.
    EndsPromptly,
    /// A keep-alive client leaves soon after its balancer has heard.
    MovesClients,
    /// The counts of failures are never over the truth, and have each cut request that was read.
    CountsFailures,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Finding {
    Broke(Rule),
    Excused(Limit),
    EndedEarly,
    SavedWhatTheSleepLost,
}

impl Finding {
    pub fn broken_rule(self) -> Option<Rule> {
        if let Self::Broke(rule) = self { Some(rule) } else { None }
    }
}

/// Each with the client that it is about, if it is about one.
pub fn judge(world: &World, gate: &Played, control: &Played) -> Vec<(Finding, Option<usize>)> {
    let history = &History::new(world, gate);
    let is_drained = gate.run.outcome == GateOutcome::Drained;
    let of_pod = [
        (Finding::Broke(Rule::StopsCleanly), gate.was_killed && !control.was_killed),
        (Finding::Broke(Rule::DrainedIsTrue), is_drained != gate.run.unproved.is_empty()),
        (Finding::Broke(Rule::OutlastsOnlyForRequests), outlasts_needlessly(world, history)),
        (Finding::Broke(Rule::EndsPromptly), ends_late(world, history)),
        (Finding::Broke(Rule::CountsFailures), miscounts(history)),
        (Finding::EndedEarly, gate.sigterm < control.sigterm),
    ];
    let mut findings =
        Vec::from_iter(of_pod.into_iter().filter(|one| one.1).map(|one| (one.0, None)));

    for (id, client) in world.clients.iter().enumerate().filter(|(_, client)| client.is_user()) {
        let mut find = |finding, is_so: bool| findings.extend(is_so.then_some((finding, Some(id))));
        let (exchanges, of_control) = (&gate.exchanges[id], &control.exchanges[id]);
        let has_failed = |exchange: &&Exchange| exchange.failure.is_some();
        let fails_in = |all: &[Exchange], number| {
            all.iter().filter(has_failed).any(|one| one.number == number)
        };
        let was_saved = |one: &Exchange| !fails_in(exchanges, one.number);
        find(
            Finding::SavedWhatTheSleepLost,
            of_control.iter().filter(has_failed).take(1).any(was_saved),
        );
        find(
            Finding::Broke(Rule::MovesClients),
            stays_needlessly(world, history, client, exchanges),
        );

        // What a client meets after its first failure follows from that one.
        let Some(failed) = exchanges.iter().find(has_failed) else { continue };
        let limit = Limit::of(world, history, client, failed);
        let is_worse = !fails_in(of_control, failed.number);
        find(Finding::Broke(Rule::LosesNothing), is_worse && limit.is_none());
        find(Finding::Broke(Rule::DrainedIsTrue), is_drained && limit.is_none());
        find(Finding::Broke(Rule::AwaitsKnownRequests), is_owed(world, history, client, failed));
        if let Some(limit) = limit {
            find(Finding::Excused(limit), is_worse);
        }
    }
    findings
}

fn is_owed(world: &World, history: &History<'_>, client: &Client, failed: &Exchange) -> bool {
    world.cause == Cause::Deletion
        && world.filters.see_packets_at(0)
        && failed.failure == Some(Failure::Cut)
        && failed.began <= world.hook.sleep
        && history.can_be_awaited(client, failed)
}

fn outlasts_needlessly(world: &World, history: &History<'_>) -> bool {
    let (sleep, sigterm) = (world.hook.sleep, history.played.sigterm);
    if sigterm <= sleep {
        return false;
    }
    // Each connection gets the request that it had at `sleep`, and one more.
    let is_awaited = |(client, exchanges): (&Client, &Vec<Exchange>)| {
        let older = exchanges.iter().filter(|one| one.connected <= sleep && one.ended >= sleep);
        let (running, later): (Vec<&Exchange>, _) = older.partition(|one| one.began <= sleep);
        // Nothing shows where one of its downloads ends and the next begins.
        let is_opaque = matches!(client.work.shape, Shape::Backlog { .. })
            && !running.iter().all(|one| history.can_read(client, one));
        let more = if is_opaque { usize::MAX } else { 1 };
        let is_endless = client.work.shape == Shape::Paced { is_announced: false };
        let is_last = |one: &&Exchange| one.ended >= sigterm - TICK && one.began <= sigterm;
        let is_plain_monitor = !client.is_user()
            && client.protocol == Protocol::Http1
            && world.filters == Filters::FromStart;
        !is_endless
            && !is_plain_monitor
            && running.into_iter().chain(later.into_iter().take(more)).any(|one| is_last(&one))
    };
    let mut clients = world.clients.iter().zip(&history.played.exchanges);
    world.cause != Cause::Deletion || sigterm > world.hook.timeout || !clients.any(is_awaited)
}

fn ends_late(world: &World, history: &History<'_>) -> bool {
    let holds_nothing = |client: &Client| {
        client.role == Role::Kubelet
            || history.is_left_to_its_name(client.port)
            || (client.role == Role::Monitor && client.protocol == Protocol::Http1)
    };
    let is_opaque =
        |client: &Client| client.protocol == Protocol::Tls || client.connects_early_by > 0;
    let is_plain = world.filters == Filters::FromStart
        && !world.is_crowded()
        && world.clients.iter().all(|client| !is_opaque(client) || holds_nothing(client));
    if !is_plain {
        return false;
    }
    let sources =
        history.sources().into_iter().filter(|&(port, _)| !history.is_left_to_its_name(port));
    let series = sources.flat_map(|(port, address)| [(port, None), (port, Some(address))]);
    let expected = series.map(|(port, address)| history.expected_until(port, address, MEMORY[1]));
    let sigterm = history.played.sigterm;
    let running = history
        .exchanges()
        .filter(|(client, one)| client.role == Role::User && one.began <= sigterm);
    let over: Ms =
        expected.chain(running.map(|(_, one)| one.ended)).fold(world.hook.quiet, Ms::max);
    sigterm > over + TICK
}

fn stays_needlessly(
    world: &World,
    history: &History<'_>,
    client: &Client,
    all: &[Exchange],
) -> bool {
    // One that came straight back is left alone for a second.
    let from = client.hears_at.max(0) + 3 * SECOND / 2;
    let late = all.iter().filter(|one| (from..history.played.sigterm).contains(&one.began));
    world.hook.moves_clients
        && world.filters.see_packets_at(0)
        && (client.role, client.reuse) == (Role::User, Reuse::UntilTold)
        && late.filter(|one| history.can_read(client, one)).count() > 1
}

fn miscounts(history: &History<'_>) -> bool {
    let count = |failure, is_meant: &dyn Fn(&Client, &Exchange) -> bool| {
        let failed = history.exchanges().filter(|(_, one)| one.failure == Some(failure));
        failed.filter(|(client, one)| is_meant(client, one)).count() as u64
    };
    // Nothing tells a client from a monitor that was never read.
    let may_be_users = |client: &Client, _: &Exchange| {
        let was_read = history.exchanges().any(|(same, one)| {
            std::ptr::eq(client, same)
                && one.failure != Some(Failure::Refused)
                && history.can_read(same, one)
        });
        let shares_address = history.exchanges().any(|(other, _)| {
            (other.address, other.port) == (client.address, client.port)
                && (other.is_user() || other.protocol == Protocol::Tls)
        });
        client.is_user()
            || (client.role == Role::Monitor
                && (!was_read || shares_address || history.world.is_crowded()))
    };
    let was_read = |client: &Client, one: &Exchange| {
        (client.role, client.reuse != Reuse::HalfCloses) == (Role::User, true)
            && history.can_read(client, one)
            && history.sees_packets_at_the_end()
    };
    let counted = history.played.failures;
    counted.connections_refused > count(Failure::Refused, &may_be_users)
        || counted.requests_cut < count(Failure::Cut, &was_read)
        || (history.sees_packets_at_the_end()
            && counted.requests_cut > count(Failure::Cut, &|client, _| client.is_user()))
}
