//! A pod with no hook, some clients of every kind, and a DEL that may be killed.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use drain_tests::{
    lab::{FAMILIES, Lab},
    shell::kill,
    traffic::{End, Received, end_of, was_reset},
};
use serde_json::json;

use super::{DEADLINE, Soak, is_lossy};

pub fn lifecycle(soak: &Soak, lab: &Lab, seed: usize) {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let with_mesh = lab.with_mesh();
    let lab = if random.u8(..8) == 0 { &with_mesh } else { lab };
    let pod = lab.pod_with(&format!("pod-{seed}"), json!({"deadline": DEADLINE.as_secs_f64()}));
    let family = FAMILIES[random.usize(..2)];
    let with_loss = |client| (is_lossy(&client), client);
    let idle = random
        .bool()
        .then(|| pod.connect(family))
        .map(|(server, client)| (server, with_loss(client)));
    let half_closed = (random.u8(..4) == 0).then(|| with_loss(pod.connect(family).1));
    let stalled = (random.u8(..5) == 0).then(|| with_loss(pod.download(family)));
    let reader = random.bool().then(|| with_loss(pod.download(family)));
    let reader =
        reader.map(|(is_lossy, download)| (is_lossy, download.read_in_background(20 << 20)));
    if idle.is_none()
        && half_closed.is_none()
        && reader.is_none()
        && stalled.is_none()
        && random.u8(..4) == 0
    {
        return pod.del_stock();
    }

    let is_retry = random.u8(..4) == 0;
    if is_retry {
        let victim = pod.call("DEL").spawn();
        sleep(Duration::from_micros(random.u64(..100_000) >> random.u8(..6)));
        kill(victim);
    }
    let began = Instant::now();
    let log = pod.del_only();
    assert!(began.elapsed() < DEADLINE + Duration::from_secs(1), "seed {seed} overran: {log:?}");
    pod.del_stock();

    let downloads: Vec<_> =
        (reader.map(|(is_lossy, reader)| (is_lossy, reader.join())).into_iter())
            .chain(stalled.map(|(is_lossy, download)| (is_lossy, download.read())))
            .collect();
    let story = format!("seed {seed}: {downloads:?}, {log:?}");
    let mut ends: Vec<_> =
        downloads.iter().map(|(is_lossy, received)| (*is_lossy, received.end)).collect();
    ends.extend(idle.map(|(_, (is_lossy, client))| (is_lossy, end_of(&client.stream))));
    ends.iter().for_each(|&(is_lossy, end)| soak.note_end(is_lossy, end, &story));
    let lost: usize = downloads.iter().map(|(_, received)| received.lost()).sum();
    assert!(
        downloads.iter().all(|(_, one)| one.end != End::Eof || *one == Received::WHOLE),
        "{story}"
    );
    assert!(lost == 0 || log.outcome() != "drained", "{story}");
    // A killed DEL takes its count of resets with it.
    if is_retry {
        return;
    }
    // This one is reset only while an agent can vouch for it, and the report must say whether it was.
    let is_half_closed_reset =
        half_closed.as_ref().is_some_and(|(_, client)| was_reset(&client.stream));
    soak.note(|seen| seen.half_closed_reset += usize::from(is_half_closed_reset));
    let told = ends.iter().filter(|(_, end)| *end == End::Reset).count()
        + usize::from(is_half_closed_reset);
    // A reset can be lost on its way, or cross the peer's last ACK.
    let may_miss_one = ends.iter().filter(|(_, end)| *end != End::Reset).count()
        + usize::from(half_closed.is_some_and(|(is_lossy, _)| is_lossy));
    assert!((told..=told + may_miss_one).contains(&log.number("flowsReset")), "{story}");
    assert_eq!(log.number("flowsNotReset"), 0, "{story}");
    assert!(
        log.field("bytesLost").parse().ok().is_none_or(|reported: usize| reported >= lost),
        "{story}"
    );
}
