//! What must be true of the verdict for any flow.

use std::{net::SocketAddr, time::Duration};

use drain_api::{
    flow::{State, Verdict},
    settings::{IdleAfter, Settings},
    tcp::{Flow, Silence},
};
use drain_core::{attachment::Attachment, verdict::judge};
use proptest::{prelude::*, sample::select};

fn attachment() -> Attachment {
    Attachment {
        addresses: vec!["10.0.0.2".parse().unwrap(), "fd00::2".parse().unwrap()],
        is_up: true,
    }
}

fn any_time() -> impl Strategy<Value = Duration> {
    (0..8000u64).prop_map(Duration::from_millis)
}

prop_compose! {
    fn any_flow()(
        state in select([&State::LIVE[..], &State::NOT_LIVE].concat()),
        local in select(&["10.0.0.2", "10.0.0.2", "fd00::2", "10.9.9.9", "127.0.0.1"][..]),
        peer in select(&["192.0.2.1", "192.0.2.1", "fd00::1", "10.0.0.2", "::1"][..]),
        unacknowledged in prop_oneof![0..3u32, any::<u32>()],
        times in [any_time(), any_time(), any_time()],
        counts in [0..3u64, 0..3u64, 0..3u64],
    ) -> Flow {
        let end = |ip: &str| SocketAddr::new(ip.parse().unwrap(), 80);
        let mut flow = Flow { state, local: end(local), peer: end(peer), unacknowledged, ..Flow::example() };
        let info = &mut flow.info;
        [info.since_data_sent, info.since_data_received, info.since_ack] = times;
        (info.bytes_sent, info.bytes_received, info.peer_window) = (counts[0], counts[1], counts[2] as u32);
        flow
    }
}

prop_compose! {
    fn any_silence()(transmissions in 0..4u32, lasted in any_time()) -> Silence {
        Silence { transmissions, lasted }
    }
}

fn is_on_attachment(flow: &Flow) -> bool {
    flow.is_live() && attachment().addresses.contains(&flow.local.ip())
}

proptest! {
    #![proptest_config(drain_core::seeded!())]

    #[test]
    fn only_live_flows_of_the_attachment_are_ever_held_or_reset(flow in any_flow(), silence in any_silence(), is_up: bool) {
        let verdict = judge(&flow, &Attachment { is_up, ..attachment() }, silence, &Settings::default());
        prop_assert_eq!(verdict.is_ours(), is_on_attachment(&flow) && is_up);
    }

    #[test]
    fn owed_bytes_hold_until_two_transmissions_go_unanswered_for_3_s(flow in any_flow(), silence in any_silence()) {
        if is_on_attachment(&flow) && flow.unacknowledged > 1 {
            let is_dead = silence.transmissions >= 2 && silence.lasted >= Duration::from_secs(3);
            prop_assert_eq!(judge(&flow, &attachment(), silence, &Settings::default()).holds(), !is_dead);
        }
    }

    #[test]
    fn more_patient_settings_never_let_go_sooner(flow in any_flow(), silence in any_silence(), more in any_time()) {
        let usual = Settings::default();
        let holds = |settings: &Settings| judge(&flow, &attachment(), silence, settings).holds();
        for idle_after in [IdleAfter::After(Duration::from_secs(2) + more), IdleAfter::Never] {
            let patient = Settings { idle_after, silent_after: usual.silent_after + more, ..usual.clone() };
            prop_assert!(holds(&patient) || !holds(&usual));
        }
    }
}

#[test]
fn a_handshake_is_not_data() {
    let mut fresh = Flow::example();
    (fresh.info.since_data_sent, fresh.info.since_data_received) = (Duration::ZERO, Duration::ZERO);
    assert_eq!(
        judge(&fresh, &attachment(), Silence::default(), &Settings::default()),
        Verdict::Idle
    );
}

#[test]
fn a_paused_peer_that_answers_is_not_silent() {
    let mut flow = Flow::example();
    (flow.info.timeouts, flow.info.since_ack, flow.info.since_data_sent) =
        (8, Duration::from_secs(28), Duration::from_secs(28));
    assert!(!Silence::passive(&flow).exceeds(Duration::from_secs(3)));
    flow.info.since_data_sent = Duration::from_secs(5);
    assert!(Silence::passive(&flow).exceeds(Duration::from_secs(3)));
}

#[test]
fn a_peer_may_be_reading_for_longer_the_more_it_was_sent() {
    let reading = |kib: u64, seconds| {
        drain_core::verdict::may_be_reading(kib << 10, std::time::Duration::from_secs(seconds))
    };
    assert_eq!(
        [reading(0, 0), reading(15, 0), reading(16, 0), reading(16, 1)],
        [false, false, true, false]
    );
    assert_eq!([reading(160, 9), reading(160, 10), reading(2048, 59)], [true, false, true]);
}
