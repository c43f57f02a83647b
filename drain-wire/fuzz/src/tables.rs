//! Whatever arrives, each client's last pause is in the pod's tables, or they say that they have
//! missed something.
//!
//! Each four bytes of an input are one arrival: a delay, an address, a port, and a kind and count.

use std::collections::HashMap;

use drain_wire::{
    arrivals::{Arrivals, MEMORY_NS, Source},
    clients::Clients,
    http1::Received,
    pod::Tables,
};

const MILLISECOND: u64 = 1_000_000;

pub fn check(input: &[u8]) {
    let (arrivals, clients) = (Arrivals::default(), Clients::default());
    let tables = Tables { arrivals: &arrivals, clients: Some(&clients), crowd: None };
    // The clock of the table of clients wraps within a minute.
    let mut now_ns = (u64::from(u32::MAX) - 60_000) * MILLISECOND;
    let (mut last_arrivals, mut connections) = (HashMap::new(), 0);
    for &[delay, address, port, kind] in input.as_chunks().0 {
        now_ns += u64::from(delay).pow(2) * MILLISECOND;
        // Up to 64 neighbours at once, so that a short input can fill the table.
        for neighbour in 0..=u32::from(kind >> 2) {
            let (from, port) =
                ([0, 0, 0xffff, neighbour << 8 | u32::from(address)], 1 + u16::from(port % 20));
            let source = if kind % 4 == 0 { Source::udp(port) } else { Source::tcp(0, port) };
            match kind % 4 {
                0 => tables.note_datagram(port, &from, now_ns),
                1 => _ = tables.note_received(source, &from, Received::Request, now_ns),
                2 => {
                    // This is an arrival only if the address has never monitored.
                    tables.note_connection(source, &from, false, now_ns);
                    tables.note_received(source, &from, Received::Other, now_ns);
                    connections += 1;
                }
                _ => {
                    tables.note_received(source, &from, Received::Monitoring, now_ns);
                    continue;
                }
            }
            let before_ns = last_arrivals.insert((source.pack(), from), now_ns).unwrap_or(0);
            let pause_ns = Some(now_ns - before_ns).filter(|&pause| pause < MEMORY_NS).unwrap_or(0);
            let is_known = clients.peers.iter().any(|peer| {
                peer.last_ns.get() == now_ns
                    && u64::from(peer.pauses.longest_ms(now_ns)) >= pause_ns / MILLISECOND
                    && arrivals.tallies[peer.tally()].source().is_none_or(|own| own == source)
            });
            assert!(is_known || clients.full_ns.get() >= now_ns - pause_ns);
        }
    }
    assert!(
        arrivals.tallies.iter().map(|tally| tally.connections.get()).sum::<u64>() <= connections
    );
}
