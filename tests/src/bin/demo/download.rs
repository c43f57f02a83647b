//! One download under stock teardown, and one under cni-drain.

use std::{
    io::{IsTerminal, Write, stdout},
    thread::sleep,
    time::{Duration, Instant},
};

use drain_tests::{
    lab::{Family, Lab},
    traffic::{BODY_BYTES, End, Reader},
};
use serde_json::json;

const PACE: usize = 400_000;
const DELETE_AT: usize = BODY_BYTES / 4;

pub fn show(lab: &Lab) {
    println!(
        "A pod writes {BODY_BYTES} bytes and exits. Its client reads {PACE} a second. A quarter in, the pod is deleted."
    );

    for (title, name, is_chained) in
        [("Stock teardown", "stock", false), ("With cni-drain", "drained", true)]
    {
        println!("\n{title}");
        let pod = lab.pod_from(
            name,
            drain_tests::lab::Spec { keys: json!({}), gets_add: is_chained, ..Default::default() },
        );
        let reader = pod.download(Family::V4).read_in_background(PACE);
        show_progress(&reader, "pod running", || reader.bytes() >= DELETE_AT);

        let began = Instant::now();
        if is_chained {
            let del = pod.del();
            show_progress(&reader, "DEL holding", || del.is_finished());
            del.finish();
        } else {
            pod.del_stock();
        }
        let took = began.elapsed();
        show_progress(&reader, "pod gone", || reader.is_finished());

        let received = reader.join();
        let end = match received.end {
            End::Eof => "ended with EOF",
            End::Reset => "was reset",
            End::Hung => "hangs, with no FIN and no reset",
        };
        println!(
            "\n  received {} of {BODY_BYTES} bytes; the connection {end}; DEL took {:.2} s",
            received.bytes,
            took.as_secs_f64()
        );
    }
}

fn show_progress(reader: &Reader, stage: &str, is_over: impl Fn() -> bool) {
    const WIDTH: usize = 40;

    // A log gets a line a second in place of a moving bar.
    let (start, every) = if stdout().is_terminal() { ('\r', 5) } else { ('\n', 100) };
    for step in 0.. {
        let is_last = is_over();
        if is_last || step % every == 0 {
            let bytes = reader.bytes();
            print!(
                "{start}  [{:<WIDTH$}] {:>3}%  {stage:<12}",
                "#".repeat(bytes * WIDTH / BODY_BYTES),
                bytes * 100 / BODY_BYTES
            );
            stdout().flush().unwrap();
        }
        if is_last {
            return;
        }
        sleep(Duration::from_millis(10));
    }
}
