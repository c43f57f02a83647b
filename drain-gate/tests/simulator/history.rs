//! What an observer of the wire could have known at SIGTERM. It is worked out from the clients' own
//! records, and shares nothing with the gate.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    client::Exchange,
    play::Played,
    world::{Client, Filters, Ms, Port, Protocol, Reuse, Role, SECOND, Shape, World},
};

pub const MINUTE: Ms = 60 * SECOND;

/// A pause is remembered for at most this long.
const MEMORY: Ms = 69 * SECOND;

pub struct History<'a> {
    pub world: &'a World,
    pub played: &'a Played,
    pub sigterm_in_control: Ms,
    /// When, from which client. Oldest first.
    arrivals: Vec<(Ms, &'a Client)>,
}

impl<'a> History<'a> {
    pub fn new(world: &'a World, played: &'a Played, control: &Played) -> Self {
        let mut history =
            Self { world, played, sigterm_in_control: control.sigterm, arrivals: Vec::new() };
        let mut all = Vec::new();
        for (id, client) in world.clients.iter().enumerate() {
            let readable = played.exchanges[id].iter().filter(|one| history.can_read(client, one));
            all.extend(played.dials[id].iter().map(|&at| (at, id, false)));
            // A client answers each challenge with a request of its own.
            let work = client.work;
            let requests = if matches!(work.shape, Shape::Challenge(_)) { work.pieces } else { 1 };
            all.extend(readable.flat_map(|exchange| {
                (0..requests).map(move |number| (exchange.began + number * work.gap, id, true))
            }));
            // The first bytes of any connection show that it is a client's.
            let unreadable = played.exchanges[id].iter().filter(|one| {
                one.began == one.first_used
                    && client.protocol == Protocol::Tls
                    && world.filters.see_packets_at(one.began)
            });
            all.extend(unreadable.map(|exchange| (exchange.began, id, true)));
        }
        all.sort();
        let since = match world.filters {
            Filters::Since(found) => found.min(played.sigterm - MINUTE),
            _ => Ms::MIN,
        };
        // Until an address has sent a scrape or a check, its connections may be anyone's.
        let mut monitors = BTreeSet::new();
        for (at, id, has_bytes) in
            all.into_iter().filter(|one| (since..=played.sigterm).contains(&one.0))
        {
            let client = &world.clients[id];
            let is_monitoring = client.role != Role::User && client.protocol == Protocol::Http1;
            if has_bytes && is_monitoring {
                monitors.insert((client.address, client.port.number));
            } else if client.role != Role::Kubelet
                && (has_bytes || !monitors.contains(&(client.address, client.port.number)))
            {
                history.arrivals.push((at, client));
            }
        }
        history
    }

    /// Whether the filters could follow the exchange's connection.
    pub fn can_read(&self, client: &Client, exchange: &Exchange) -> bool {
        let filters = self.world.filters;
        client.is_http()
            && filters.see_packets_at(exchange.first_used)
            && filters.see_packets_at(exchange.began)
    }

    /// Whether the gate could tell that the request runs and will end, and it does so in time.
    pub fn can_be_awaited(&self, client: &Client, exchange: &Exchange) -> bool {
        let makes_progress = client.work.gap < self.world.hook.sleep / 2;
        let will_end = match client.work.shape {
            Shape::Think | Shape::Upload => client.reuse != Reuse::HalfCloses,
            Shape::Paced { is_announced } => is_announced && makes_progress,
            Shape::Backlog { .. } => makes_progress,
            Shape::Challenge(_) => false,
        };
        let is_in_time = exchange.began + client.work.duration() <= self.world.hook.timeout;
        client.role == Role::User
            && self.world.counts(client.port)
            && self.can_read(client, exchange)
            && will_end
            && is_in_time
    }

    pub fn sees_packets_at_the_end(&self) -> bool {
        self.world.filters.see_packets_at(self.played.sigterm)
    }

    /// Whether nothing but its name tells what the port is for.
    pub fn is_left_to_its_name(&self, port: Port) -> bool {
        let has_had_users = self.exchanges().any(|(client, exchange)| {
            // Nothing tells a gRPC health check from a call.
            let is_health_check =
                (client.role, client.protocol) == (Role::Monitor, Protocol::Http2);
            client.port == port
                && (client.role == Role::User || is_health_check)
                && exchange.began <= self.played.sigterm
                && self.can_read(client, exchange)
        });
        let serves_another = self.world.ports.iter().any(|other| !other.is_named_for_monitoring);
        self.world.hook.only_port.is_none()
            && port.is_named_for_monitoring
            && serves_another
            && !has_had_users
    }

    pub fn exchanges(&self) -> impl Iterator<Item = (&'a Client, &'a Exchange)> {
        let by_client = self.world.clients.iter().zip(&self.played.exchanges);
        by_client.flat_map(|(client, exchanges)| exchanges.iter().map(move |one| (client, one)))
    }

    /// Until when the arrivals at a port, or those from one address to it, give reason to expect
    /// another, by the manual. This bounds the wait, and excuses nothing.
    pub fn expected_until(&self, port: Port, address: Option<u32>) -> Ms {
        let is_meant = |client: &Client| {
            client.port == port && address.is_none_or(|one| one == client.address)
        };
        let times =
            Vec::from_iter(self.arrivals.iter().filter(|one| is_meant(one.1)).map(|one| one.0));
        self.expected_after(&times)
    }

    /// The same for each address's first arrival in a minute.
    pub fn newcomer_expected_until(&self, port: Port) -> Ms {
        let mut last = BTreeMap::new();
        let firsts = self.arrivals.iter().filter(|(at, client)| {
            client.port == port
                && last.insert(client.address, *at).is_none_or(|before| at - before >= MINUTE)
        });
        self.expected_after(&Vec::from_iter(firsts.map(|one| one.0)))
    }

    fn expected_after(&self, times: &[Ms]) -> Ms {
        let Some(&last) = times.last() else { return self.world.hook.quiet };
        let recent = times.windows(2).filter(|pair| pair[1] >= last - MEMORY);
        let longest = recent.map(|pair| pair[1] - pair[0]).filter(|&pause| pause < MINUTE).max();
        let quiet = self.world.hook.quiet;
        (last + (3 * longest.unwrap_or(0)).clamp(quiet, MINUTE)).max(quiet)
    }

    /// Whether anything arrived in the minute before the hook, and there was more than one call.
    pub fn had_clients(&self) -> bool {
        let before = self.arrivals.iter().any(|&(at, _)| (-MINUTE..0).contains(&at));
        before && self.arrivals.first().map(|one| one.0) != self.arrivals.last().map(|one| one.0)
    }

    /// The pairs of port and address that something has arrived from.
    pub fn sources(&self) -> Vec<(Port, u32)> {
        let mut all =
            Vec::from_iter(self.arrivals.iter().map(|(_, client)| (client.port, client.address)));
        all.sort_by_key(|&(port, address)| (port.number, address));
        all.dedup();
        all
    }
}
