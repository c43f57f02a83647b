//! The report's counts, against the clients' own.

use drain_tests::isolated;

use super::{Shop, Stall, a_few_at_a_time, start_postgres};

/// Each has a name, and whether its clients fail when it has no hook.
fn stalls() -> [(&'static str, Stall, bool); 10] {
    [
        ("http", Stall::new("http", "exits", "keep-alive"), true),
        ("short", Stall::new("http", "graceful", "short"), false),
        ("chunked", Stall::new("http", "exits", "chunked"), true),
        ("sse", Stall::new("http", "exits", "sse"), true),
        ("ws-closed", Stall::new("http", "graceful", "websocket"), false),
        ("ws-dropped", Stall::new("http", "drops", "websocket"), true),
        ("grpc", Stall::new("grpc", "exits", "grpc"), true),
        ("tls", Stall::new("tls", "exits", "tls"), true),
        ("postgres", Stall::new("pgbouncer", "", "postgres"), false),
        ("udp", Stall::new("udp", "lingers", "udp"), true),
    ]
}

fn with_hook(stall: Stall, hook: &str) -> Stall {
    match hook {
        "none" => stall,
        "followed" => stall.followed(),
        "sleep" => stall.with(|pod| pod.sleep(6)).lagging(1),
        _ => stall.with(|pod| pod.gate("?sleep=6")).lagging(1),
    }
}

#[test]
fn the_report_agrees_with_the_clients_of_every_protocol() {
    isolated(|| {
        let shop = Shop::open(&[]);
        start_postgres();
        let rounds =
            ["gate", "sleep", "followed", "none"].map(|hook| stalls().map(|one| (hook, one)));
        a_few_at_a_time(rounds.as_flattened(), |&(hook, (kind, ref stall, fails))| {
            let deletion = shop.delete(&format!("{kind}-{hook}"), &with_hook(stall.clone(), hook));
            let (seen, failed, cut) = (
                deletion.failures.len(),
                deletion.reported(),
                deletion.figure("connectionsCut") + deletion.figure("refusalsInDoubt"),
            );
            println!(
                "{kind:<11}{hook:<9} clients saw {seen:>2}, FAILED {failed:>2}, IN DOUBT {cut:>2}, exit code {}",
                deletion.code
            );
            assert!(if seen == 0 { failed == 0 } else { failed + cut > 0 }, "{deletion:?}");
            match (hook, kind) {
                ("none", _) => assert_eq!(seen > 0, fails, "{deletion:?}"),
                ("followed", "http" | "sse" | "grpc") => deletion.assert_within_a_tenth(),
                ("gate", "http" | "grpc") => {
                    assert_eq!(seen, 0, "{deletion:?}")
                }
                _ => {}
            }
        });
    });
}
