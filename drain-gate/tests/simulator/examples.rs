//! The parameters that the manual shows, and what it promises of each.

use crate::world::{APP_PORT, Promise, SECOND, SLEEP};

pub const SLEEP_15: &str = "sleep=15";
pub const SLEEP_AND_PORTS: &str = "sleep=30&ports=8080";
pub const TIMEOUT: &str = "timeout=60";
pub const HTTP1: &str = "keepAlive=http1";
pub const UNTIL_QUIET: &str = "until=quiet";
pub const QUIET_AND_PORTS: &str = "quiet=5s&ports=8080";
pub const LEAVE: &str = "keepAlive=leave&min=15";

/// Only for the label, which raises the grace period to cover it.
pub const MIN: &str = "min=26s";

pub const ALL: [&str; 7] =
    [SLEEP_15, SLEEP_AND_PORTS, TIMEOUT, HTTP1, UNTIL_QUIET, QUIET_AND_PORTS, LEAVE];

pub fn promise(query: &str) -> Promise {
    let usual = Promise {
        min: 0,
        sleep: SLEEP,
        quiet: 2 * SECOND,
        timeout: SLEEP,
        request_timeout: 60 * SECOND,
        moves_http1: true,
        moves_http2: true,
        only_port: None,
        is_until_quiet: false,
    };
    let only_port = Some(APP_PORT);
    match query {
        "" | SLEEP_15 => usual,
        SLEEP_AND_PORTS => Promise { sleep: 30 * SECOND, timeout: 30 * SECOND, only_port, ..usual },
        TIMEOUT => Promise { timeout: 60 * SECOND, ..usual },
        HTTP1 => Promise { moves_http2: false, ..usual },
        UNTIL_QUIET => Promise { is_until_quiet: true, request_timeout: 10 * SECOND, ..usual },
        QUIET_AND_PORTS => Promise { quiet: 5 * SECOND, only_port, ..usual },
        LEAVE => Promise { min: SLEEP, moves_http1: false, moves_http2: false, ..usual },
        MIN => Promise { min: 26 * SECOND, sleep: 26 * SECOND, timeout: 26 * SECOND, ..usual },
        other => panic!("{other} is not an example"),
    }
}

#[test]
fn these_are_the_manuals_examples() {
    let manual =
        [include_str!("../../../docs/choosing.md"), include_str!("../../../docs/limits.md")]
            .concat();
    for query in ALL.into_iter().chain([MIN]) {
        assert!(manual.contains(&format!("{query}`")), "{query}");
    }
    for rest in manual.split("/cni-drain?").skip(1) {
        let query = rest.split(['`', '"', ' ', ',', '\n']).next().unwrap();
        assert!(ALL.contains(&query) || query.contains("replaces="), "{query}");
    }
}
