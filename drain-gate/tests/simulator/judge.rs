//! Holds a world's gate to its promises, by what the clients saw and the containers saw with it and without.

use drain_api::gate::GateOutcome;

use crate::{
    client::{Exchange, Failure},
    history::{History, MINUTE},
    limits::Limit,
    manifest::Stored,
    play::{Played, TICK, play},
    world::{
        Cause, Client, Filters, Ms, NEVER, Origin, Protocol, Reuse, Role, SECOND, Shape, World,
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    /// No request that the control served is lost.
    LosesNothing,
    /// Under `enabled` nothing excuses that.
    MakesNoBet,
    /// An added wait lengthens no outage, but for the time that it takes to ask.
    KeepsOutagesShort,
    /// An added wait ends within 3 s of the last new connection, unless a long exchange is running.
    WaitsOnlyWhileItHelps,
    /// Behind a cloud's balancer, the wait lasts until that has heard.
    OutlastsCloudBalancers,
    /// No clean stop becomes a SIGKILL.
    StopsCleanly,
    /// Containers get SIGTERM in the same order, unless the pod's owner has said that it does not matter.
    KeepsOrder,
    /// The label adds a wait only to a deletion, and only where that makes no outage longer.
    AddsNoOtherDelay,
    /// Under the label an idle pod keeps its sleep.
    KeepsAnIdleSleep,
    /// A restart's hook ends within the probe's own grace period.
    BoundsRestarts,
    KeepsMin,
    KeepsTimeout,
    /// Bytes are changed only as `keepAlive` allows, and only a deleted pod sends a GOAWAY.
    ChangesOnlyWhatItMay,
    /// `drained` means that no client failed, that each has its answers, and that nothing was unproved.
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
    LeftAlone,
    /// An added wait has moved SIGTERM, which cuts another request of a client that it would have cut anyway.
    CutAtAnotherInstant,
    EndedEarly,
    ShortenedALabelledSleep,
    SavedWhatTheControlLost,
}

impl Finding {
    pub fn broken_rule(self) -> Option<Rule> {
        if let Self::Broke(rule) = self { Some(rule) } else { None }
    }
}

/// Each with the client that it is about, if it is about one.
pub fn judge(world: &World, gate: &Played, control: &Played) -> Vec<(Finding, Option<usize>)> {
    let history = &History::new(world, gate, control);
    let is_drained = gate.run.outcome == GateOutcome::Drained;
    let was_shortened = world.has_a_sleep_under_the_label() && gate.sigterm < control.sigterm;
    let is_restart_by_hand = world.cause == Cause::Restart && !world.has_the_labels_hook();
    let hook = world.hook;
    let may_insert = hook.moves_http2 && world.cause == Cause::Deletion;
    let of_pod = [
        (Finding::Broke(Rule::StopsCleanly), kills(world, gate, control)),
        (Finding::Broke(Rule::KeepsOrder), changes_order(world, gate, control)),
        (
            Finding::Broke(Rule::AddsNoOtherDelay),
            world.has_the_labels_hook() && gate.sigterm > control.sigterm && !may_add_a_wait(world),
        ),
        (
            Finding::Broke(Rule::KeepsAnIdleSleep),
            was_shortened && !hook.is_until_quiet && !history.had_clients(),
        ),
        (
            Finding::Broke(Rule::BoundsRestarts),
            is_restart_by_hand && world.own_grace.is_some_and(|grace| gate.sigterm >= grace),
        ),
        (
            Finding::Broke(Rule::KeepsMin),
            gate.sigterm < hook.min && world.own_grace.is_none() && !world.keeps_its_hooks(),
        ),
        (
            Finding::Broke(Rule::KeepsOutagesShort),
            world.is_recreated
                && gate.sigterm > control.sigterm + world.api_latency.min(2 * SECOND + 1),
        ),
        (Finding::Broke(Rule::WaitsOnlyWhileItHelps), waits_in_vain(world, history)),
        (Finding::Broke(Rule::KeepsTimeout), gate.sigterm > hook.timeout),
        (
            Finding::Broke(Rule::ChangesOnlyWhatItMay),
            (gate.has_changed_http1 && !hook.moves_http1) || (gate.has_inserted && !may_insert),
        ),
        (Finding::ShortenedALabelledSleep, was_shortened),
        (Finding::Broke(Rule::DrainedIsTrue), is_drained && !gate.run.unproved.is_empty()),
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
            Finding::SavedWhatTheControlLost,
            of_control.iter().filter(has_failed).take(1).any(was_saved),
        );
        find(
            Finding::Broke(Rule::MovesClients),
            stays_needlessly(world, history, client, exchanges),
        );

        find(
            Finding::Broke(Rule::DrainedIsTrue),
            is_drained && awaits_an_answer(history, client, exchanges),
        );

        // What a client meets after its first failure follows from that one.
        let Some(failed) = exchanges.iter().find(has_failed) else { continue };
        let limit = Limit::of(world, history, client, failed);
        let is_lost = !fails_in(of_control, failed.number);
        let is_equal = is_lost && world.had_no_hook() && {
            let (sigterm, grace) = (Some(gate.sigterm), Stored::with_gate(world).grace);
            let shifted = play(world, &Stored { sigterm, grace, ..Stored::control(world) });
            failed.failure == Some(Failure::Cut) && fails_in(&shifted.exchanges[id], failed.number)
        };
        let is_worse = is_lost && !is_equal;
        find(Finding::CutAtAnotherInstant, is_equal);
        find(Finding::Broke(Rule::MakesNoBet), is_worse && world.is_enabled());
        find(
            Finding::Broke(Rule::OutlastsCloudBalancers),
            client.address >= 5000 && can_outlast_its_balancer(world),
        );
        find(Finding::Broke(Rule::LosesNothing), is_worse && limit.is_none());
        // A name that does not resolve in the control either is no doing of this pod's.
        let is_of_dns = failed.failure == Some(Failure::NoAddress) && !is_worse;
        find(Finding::Broke(Rule::DrainedIsTrue), is_drained && limit.is_none() && !is_of_dns);
        find(
            Finding::Broke(Rule::DrainedIsTrue),
            is_drained && failed.failure == Some(Failure::Dropped),
        );
        find(Finding::Broke(Rule::AwaitsKnownRequests), is_owed(world, history, client, failed));
        if let Some(limit) = limit {
            find(Finding::Excused(limit), is_worse);
        }
    }
    findings
}

fn kills(world: &World, gate: &Played, control: &Played) -> bool {
    // A deletion may allow more than the manifest asks for, and the label's gate may use the excess.
    let may_lose_excess = may_add_a_wait(world) && world.own_grace.is_some();
    let mut stops = gate.stops.iter().zip(&control.stops).zip(&world.containers);
    stops.any(|((with_gate, in_control), container)| {
        let needs_excess = may_lose_excess && container.needs_to_stop > world.grace;
        with_gate.was_killed && !in_control.was_killed && !needs_excess
    })
}

fn changes_order(world: &World, gate: &Played, control: &Played) -> bool {
    let order = |played: &Played| {
        let pairs =
            played.stops.iter().flat_map(|one| played.stops.iter().map(move |other| (one, other)));
        Vec::from_iter(pairs.map(|(one, other)| one.sigterm.cmp(&other.sigterm)))
    };
    order(gate) != order(control)
        && !matches!(world.origin, Origin::Label(label) if label.names_the_server)
}

fn may_add_a_wait(world: &World) -> bool {
    world.cause == Cause::Deletion
        && world.had_no_hook()
        && !matches!(world.origin, Origin::Label(label) if !label.is_the_pods && label.owner != "ReplicaSet")
}

/// Whether the client's last answer was still on its way at SIGTERM.
fn awaits_an_answer(history: &History<'_>, client: &Client, exchanges: &[Exchange]) -> bool {
    let sigterm = history.played.sigterm;
    exchanges.iter().rfind(|one| one.began <= sigterm).is_some_and(|last| {
        (client.role, client.gives_up) == (Role::User, false)
            && history.world.counts(client.port)
            && !history.world.hook.is_until_quiet
            && history.can_read(client, last)
            && last.failure.is_none()
            && (last.ended..last.ended + client.delay).contains(&sigterm)
    })
}

fn is_owed(world: &World, history: &History<'_>, client: &Client, failed: &Exchange) -> bool {
    world.cause == Cause::Deletion
        && world.filters.see_packets_at(0)
        && !world.hook.is_until_quiet
        && (!world.had_no_hook() || is_owed_by_an_added_wait(world, client, failed))
        && failed.failure == Some(Failure::Cut)
        && failed.began <= world.hook.sleep
        && history.can_be_awaited(client, failed)
}

/// It waits for the requests of a client that it can move, and for what any other has running.
fn is_owed_by_an_added_wait(world: &World, client: &Client, failed: &Exchange) -> bool {
    let is_moved = world.moves(client) && client.reuse != Reuse::IgnoresClose;
    !world.is_recreated
        && world.api_latency != NEVER
        && !world.keeps_its_hooks()
        && (failed.began <= 0 || (is_moved && world.moves_from(client.port) == 0))
}

fn can_outlast_its_balancer(world: &World) -> bool {
    // Other new addresses would hide the balancer's.
    let newcomers =
        world.clients.iter().filter(|one| one.address < 5000 && one.port == world.ports[0]);
    world.cause == Cause::Deletion
        && world.own_grace.is_none()
        && world.service.is_none()
        && !world.is_recreated
        && world.api_latency != NEVER
        && world.filters == Filters::FromStart
        && !world.keeps_its_hooks()
        && newcomers.count() <= 1
}

fn waits_in_vain(world: &World, history: &History<'_>) -> bool {
    let (sigterm, hook) = (history.played.sigterm, world.hook);
    let is_plain = world.had_no_hook()
        && !world.has_cloud_balancer
        && !world.keeps_its_hooks()
        && world.shifter_latency == 0
        && world.filters == Filters::FromStart
        && world.ports.iter().all(|&port| world.moves_from(port) == 0)
        && world
            .clients
            .iter()
            .all(|one| one.work.duration() + one.delay < 200 && one.connects_early_by == 0);
    let dials = world
        .clients
        .iter()
        .zip(&history.played.dials)
        .filter(|(one, _)| one.role != Role::Kubelet);
    let last = dials
        .flat_map(|(_, dials)| dials)
        .filter(|&&at| at <= sigterm)
        .fold(0, |last, &at| at.max(last));
    is_plain && sigterm > (last + hook.quiet + SECOND).max(hook.min)
}

fn outlasts_needlessly(world: &World, history: &History<'_>) -> bool {
    let (sleep, sigterm) = (world.hook.sleep, history.played.sigterm);
    if sigterm <= sleep {
        return false;
    }
    // Each connection gets the request that it had at `sleep`, and one more.
    let is_awaited = |(client, exchanges): (&Client, &Vec<Exchange>)| {
        let older = exchanges
            .iter()
            .filter(|one| one.connected <= sleep && one.ended + client.delay >= sleep);
        let (running, later): (Vec<&Exchange>, _) = older.partition(|one| one.began <= sleep);
        // Nothing shows where one of its downloads ends and the next begins.
        let is_opaque = matches!(client.work.shape, Shape::Backlog { .. })
            && !running.iter().all(|one| history.can_read(client, one));
        let more = match client.protocol {
            _ if is_opaque => usize::MAX,
            // It gets those that it begins while it is too young for its GOAWAY.
            Protocol::Http2 => {
                later.iter().filter(|one| one.began <= sleep + 2 * SECOND).count().max(1)
            }
            _ => 1,
        };
        let is_endless = |one: &Exchange| {
            client.work.shape == Shape::Paced { is_announced: false } && one.ended >= sigterm
        };
        let has_stalled = |one: &Exchange| {
            let is_response =
                matches!(client.work.shape, Shape::Paced { .. } | Shape::Backlog { .. });
            let silence = (sigterm - one.began) % client.work.gap;
            is_response && silence > (sleep * 2 / 3).max(2 * SECOND) + 2 * TICK
        };
        let is_last = |one: &&Exchange| {
            one.ended + client.delay >= sigterm - TICK
                && one.began <= sigterm
                && !has_stalled(one)
                && !is_endless(one)
        };
        let is_plain_monitor = !client.is_user()
            && client.protocol == Protocol::Http1
            && world.filters == Filters::FromStart;
        !is_plain_monitor
            && running.into_iter().chain(later.into_iter().take(more)).any(|one| is_last(&one))
    };
    let mut clients = world.clients.iter().zip(&history.played.exchanges);
    world.cause != Cause::Deletion || !clients.any(is_awaited)
}

fn ends_late(world: &World, history: &History<'_>) -> bool {
    if world.filters != Filters::FromStart
        || world.hook.is_until_quiet
        || world.is_crowded()
        || world.has_a_sleep_under_the_label()
        || world.keeps_its_hooks()
        || world.ports.iter().any(|&port| world.moves_from(port) > 0)
        || world.shifter_latency > 0
        || history.played.failures.requests_dropped > 0
    {
        return false;
    }
    let (sigterm, hook) = (history.played.sigterm, world.hook);
    let sources = history
        .sources()
        .into_iter()
        .filter(|&(port, _)| world.counts(port) && !history.is_left_to_its_name(port));
    let series = sources.flat_map(|(port, address)| [(port, None), (port, Some(address))]);
    let expected = series.flat_map(|(port, address)| {
        [history.expected_until(port, address), history.newcomer_expected_until(port)]
    });

    let holds = |client: &Client| {
        let is_read_as_monitor = client.role != Role::User && client.protocol == Protocol::Http1;
        client.role != Role::Kubelet
            && !is_read_as_monitor
            && world.counts(client.port)
            && !history.is_left_to_its_name(client.port)
    };
    let begun = history.exchanges().filter(|(client, one)| holds(client) && one.began <= sigterm);
    let in_use = begun.map(|(client, one)| {
        let stays_unreadable = client.protocol == Protocol::Tls
            && matches!(client.reuse, Reuse::UntilTold | Reuse::IgnoresClose);
        one.ended + client.delay + if stays_unreadable { hook.request_timeout } else { 0 }
    });
    // A connection may be made ahead of its request, and gets its GOAWAY when it is a second old.
    let dials = world.clients.iter().zip(&history.played.dials).flat_map(|(client, dials)| {
        let is_told = client.protocol == Protocol::Http2 && holds(client);
        let lasts =
            client.connects_early_by.max(if is_told { SECOND + TICK + client.delay } else { 0 });
        dials.iter().filter(move |&&at| lasts > 0 && at <= sigterm).map(move |at| at + lasts)
    });
    sigterm > expected.chain(in_use).chain(dials).fold(hook.quiet.max(hook.min), Ms::max) + TICK
}

fn stays_needlessly(
    world: &World,
    history: &History<'_>,
    client: &Client,
    all: &[Exchange],
) -> bool {
    // A client that came straight back is left alone for a second.
    let is_free = client.hears_at.max(world.moves_from(client.port)).min(NEVER);
    let from = is_free + world.shifter_latency + 3 * SECOND / 2 + client.delay;
    let late = all.iter().filter(|one| (from..history.played.sigterm).contains(&one.began));
    // The same goes for one that shares its address with a client that does so all the time.
    let floods = |other: &Client| other.address == client.address && other.schedule.len() > 1000;
    let is_beside_a_flood = world.clients.iter().any(floods) && !floods(client);
    world.moves(client)
        && (world.cause == Cause::Deletion || !world.keeps_its_hooks())
        && !is_beside_a_flood
        && world.counts(client.port)
        && world.filters.see_packets_at(0)
        && client.role == Role::User
        && !client.resolves_rarely
        && history.played.failures.requests_dropped == 0
        && matches!(client.reuse, Reuse::UntilTold | Reuse::Reconnects)
        && late.filter(|one| one.failure.is_none() && history.can_read(client, one)).count() > 1
}

fn miscounts(history: &History<'_>) -> bool {
    let count = |failure, is_meant: &dyn Fn(&Client, &Exchange) -> bool| {
        let as_counted = |one: &Exchange| match one.failure {
            Some(Failure::Dropped) => Some(Failure::Cut),
            Some(Failure::StaleAddress) => Some(Failure::Refused),
            same => same,
        };
        let failed = history.exchanges().filter(|(_, one)| as_counted(one) == Some(failure));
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
                && (other.is_user() || other.protocol != Protocol::Http1)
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
    let leaves_a_trace = |client: &Client, one: &Exchange| {
        (client.role, client.reuse != Reuse::HalfCloses) == (Role::User, true)
            && client.protocol != Protocol::Udp
            && client.channel.is_none()
            && !client.port.is_named_for_monitoring
            && history.played.stops[0].sigkill - one.began < MINUTE
    };
    let may_be_a_call = |client: &Client, one: &Exchange| {
        let is_known = client.protocol == Protocol::Http1 && history.can_read(client, one);
        client.is_user() || (client.role == Role::Monitor && !is_known)
    };
    let counted = &history.played.failures;
    // A port that has had an HTTP/1 request lends that kind to its other connections.
    let may_be_a_request = |client: &Client, _: &Exchange| {
        let lends = |other: &Client| (other.port, other.protocol) == (client.port, Protocol::Http1);
        client.is_http() || history.world.clients.iter().any(lends)
    };
    // On such a port, a cancellation that nobody could read looks like an unanswered request.
    let is_unread =
        |client: &&Client| client.gives_up && history.world.filters != Filters::FromStart;
    let cancellations = history.world.clients.iter().filter(is_unread).count() as u64;
    let (requests, connections) = (counted.requests_cut, counted.connections_cut);
    let was_all_read = history.sees_packets_at_the_end()
        && history.exchanges().all(|(client, one)| history.can_read(client, one));
    let mistakes = [
        counted.connections_refused + counted.refusals_in_doubt
            > count(Failure::Refused, &may_be_users),
        requests < count(Failure::Cut, &was_read),
        history.sees_packets_at_the_end()
            && requests > count(Failure::Cut, &may_be_a_call) + cancellations,
        requests > count(Failure::Cut, &may_be_a_request) + cancellations,
        requests + connections < count(Failure::Cut, &leaves_a_trace),
        was_all_read && connections > 0,
    ];
    mistakes.contains(&true)
}
