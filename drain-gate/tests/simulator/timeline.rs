//! Prints a world in a few lines, for whoever must find out why it failed.

use crate::{
    client::Exchange,
    judge::Finding,
    manifest::Stored,
    play::play,
    world::{Client, Ms, NEVER, Port, World},
};

const MOST_CLIENTS: usize = 8;

/// The requests that are shown of each client, before SIGTERM and after.
const AROUND_SIGTERM: (usize, usize) = (3, 1);

pub fn of(world: &World, findings: &[(Finding, Option<usize>)]) -> String {
    let World {
        seed,
        cause,
        grace,
        own_grace,
        hook,
        origin,
        query,
        has_proxy,
        containers,
        server,
        ports,
        filters,
        shifter_latency,
        service,
        api_latency,
        ..
    } = world;
    let (gate, control) =
        (play(world, &Stored::with_gate(world)), play(world, &Stored::control(world)));
    let port = |port: &Port| {
        let notes = [(port.is_udp, "/udp"), (port.is_named_for_monitoring, " (metrics)")];
        format!(
            "{}{}",
            port.number,
            String::from_iter(notes.iter().filter(|one| one.0).map(|one| one.1))
        )
    };
    let mut lines = vec![
        format!("CNI_DRAIN_SEED={seed}: {findings:?}"),
        format!("{cause:?} with a grace period of {grace} ms, or {own_grace:?}; {hook:?}"),
        format!("{origin:?} with {query:?}; {containers:?}"),
        format!(
            "{server:?}; ports {}; proxy {has_proxy}; filters {filters:?}",
            Vec::from_iter(ports.iter().map(port)).join(", ")
        ),
        format!(
            "{service:?}; recreated {}; cloud {}; the API server takes {api_latency} ms, and the shifter {shifter_latency}",
            world.is_recreated, world.has_cloud_balancer
        ),
    ];
    let mut shown = Vec::from_iter(0..world.clients.len());
    shown.sort_by_key(|&id| !findings.iter().any(|&(_, about)| about == Some(id)));
    let mut events = vec![
        (0, "the hook begins".to_owned()),
        (gate.sigterm, format!("SIGTERM: {:?}, {:?}", gate.run.outcome, gate.run.unproved)),
        (control.sigterm, "SIGTERM in the control".to_owned()),
    ];
    for id in shown.into_iter().take(MOST_CLIENTS) {
        let Client {
            address,
            port,
            role,
            protocol,
            library,
            reuse,
            hears_at,
            connects_early_by,
            work,
            delay,
            channel,
            rhythm,
            ..
        } = &world.clients[id];
        lines.push(format!(
            "client {id}: {role:?} from address {address} to {}, {protocol:?} by {library:?}, reuse {reuse:?}, connects {connects_early_by} ms early, delay {delay} ms, channel {channel:?}, {rhythm:?}, {work:?}",
            port.number
        ));
        events.extend(
            (*hears_at < NEVER).then(|| (*hears_at, format!("client {id}'s balancer hears"))),
        );
        let (all, (before, after)) = (&gate.exchanges[id], AROUND_SIGTERM);
        let next = all.partition_point(|exchange| exchange.began <= gate.sigterm);
        let near = all.iter().take(next + after).skip(next.saturating_sub(before));
        events.extend(
            near.map(|exchange| (exchange.began, describe(id, exchange, &control.exchanges[id]))),
        );
    }
    events.sort();
    lines.extend(events.into_iter().map(|(at, event)| format!("{:>9}  {event}", seconds(at))));
    lines.push(format!("stops: {:?}; in the control {:?}", gate.stops, control.stops));
    lines.push(format!("counted: {:?}", gate.failures));
    lines.join("\n")
}

fn describe(id: usize, exchange: &Exchange, of_control: &[Exchange]) -> String {
    let Some(failure) = exchange.failure else {
        return format!("client {id} asks, and is answered at {}", seconds(exchange.ended));
    };
    let same = of_control.iter().find(|other| other.number == exchange.number);
    let in_control =
        same.and_then(|same| same.failure).map_or("served".to_owned(), |one| format!("{one:?}"));
    format!(
        "client {id} asks: {failure:?} at {}; in the control {in_control}",
        seconds(exchange.ended)
    )
}

fn seconds(at: Ms) -> String {
    format!("{:.3} s", at as f64 / 1000.0)
}
