//! Each piece of advice, and its words.

use std::fmt;

use drain_api::{
    gate::{HeldOn, Unproved},
    obstacle::Obstacle,
    time::seconds,
};

use crate::{
    label::{self, Mode},
    parameters::Parameters,
    remedy::{
        self, CLOSE_GRACEFULLY, END_STREAMS, NAME_PORTS, RAISE_MIN, RAISE_TIMEOUT, SEND_NO_GOAWAY,
        UNSEEN_WORK,
    },
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Advice {
    MendLabel(String),
    AskWhyNoGate,
    AskWhyMissed,
    ReadEvents,
    FailedBeforeGate,
    AddGate(NewGate),
    /// With the reason for which the label would leave it alone.
    NoGateFits(String),
    CallGate,
    MoveClients,
    AskWhoStayed,
    CannotBeMoved,
    ReplaceLongSleep {
        gate: NewGate,
        sleep_ms: u64,
        needed_seconds: u64,
    },
    RaiseSleep,
    RaiseMin,
    RaiseTimeout,
    SendNoGoaway,
    NotMovedAtOnce(Obstacle),
    EndStreams,
    CloseGracefully,
    Follow,
    /// `None` if it has the gate already.
    UntilQuiet(Option<NewGate>),
    GateSlept(HeldOn),
    GiveGraceBack {
        seconds: u64,
    },
    ExitAtSigterm,
    Enforce,
    RaiseDeadline,
    AskWhyBytesWereLost,
}

/// How a workload can get the gate. By hand it gets the very hook that the label would give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NewGate {
    pub(super) is_by_label: bool,
    pub(super) sleep_ms: Option<u64>,
    pub(super) grace_seconds: u64,
    pub(super) port: u16,
}

impl NewGate {
    /// `more` has further parameters for the gate.
    fn change(self, more: &str) -> String {
        let Self { is_by_label, sleep_ms, grace_seconds, port } = self;
        if is_by_label {
            let mode = if sleep_ms.is_some() { Mode::ReplaceSleep } else { Mode::Enabled };
            let annotation = format!(", and annotate them {}={more}", label::PARAMETERS);
            let annotation = if more.is_empty() { "" } else { &annotation };
            return format!("label its pods {}={}{annotation}", label::KEY, mode.word());
        }
        let sleep = sleep_ms.map(|millis| seconds(millis).to_string());
        let path = label::gate_path(sleep.as_deref(), grace_seconds, more);
        let raised = grace_seconds.saturating_add(Parameters::default().sleep.as_secs());
        let grace = format!(", and terminationGracePeriodSeconds to {raised}");
        let grace = if sleep.is_some() { "" } else { &grace };
        format!("set its preStop to an httpGet of {path} on port {port}{grace}")
    }
}

pub(super) fn may_be_a_monitor(held_on: &HeldOn) -> bool {
    held_on.has_other_port && matches!(held_on.why, Unproved::Arrivals | Unproved::SparseArrivals)
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const QUIET: &str = "its TLS connections close gracefully, so it need not wait for them";

        let text = match self {
            Self::MendLabel(mistake) => mistake,
            Self::AskWhyNoGate => {
                "failed with no gate, despite the label: `drain-agent doctor POD` says why"
            }
            Self::AskWhyMissed => "its hook got no gate: run doctor",
            Self::ReadEvents => {
                "fails despite the gate: its gate's Event says what it could not wait for"
            }
            Self::FailedBeforeGate => "failed only before it had the gate",
            Self::AddGate(gate) => &format!("add the gate: {}", gate.change("")),
            Self::NoGateFits(reason) => {
                &format!("fails its clients, and the gate does not suit it, as {reason}")
            }
            Self::CallGate => {
                &format!("call the gate from its hook, and label its pods {}=enabled", label::KEY)
            }
            Self::MoveClients => &format!(
                "HTTP clients outlast its hook: to move those that can be while that runs, label its pods {}=enabled",
                label::KEY
            ),
            Self::AskWhoStayed => {
                "fails though its clients are moved: `kubectl cni-drain explain` says how many stayed"
            }
            Self::CannotBeMoved => &format!(
                "its HTTP clients could not be moved, so a longer wait would not help: {CLOSE_GRACEFULLY}"
            ),
            Self::ReplaceLongSleep { gate, sleep_ms, needed_seconds } => &format!(
                "sleeps {} s, needs {needed_seconds} s: {}, but {UNSEEN_WORK}",
                seconds(*sleep_ms),
                gate.change("")
            ),
            Self::RaiseSleep => {
                "refuses clients after its sleep: lengthen the sleep, and keep another replica ready"
            }
            Self::RaiseMin => &format!("refuses clients after its gate: {RAISE_MIN}"),
            Self::RaiseTimeout => &format!("requests outlast its gate: {RAISE_TIMEOUT}"),
            Self::SendNoGoaway => &format!("its clients drop calls at a GOAWAY: {SEND_NO_GOAWAY}"),
            Self::NotMovedAtOnce(obstacle) => &remedy::for_obstacle(obstacle),
            Self::EndStreams => &format!("cuts streams: {END_STREAMS}"),
            Self::CloseGracefully => {
                &format!("drops connections that no gate can move: {CLOSE_GRACEFULLY}")
            }
            Self::Follow => &format!(
                "drops connections that may be in use: to count their requests, annotate its pods {}=true",
                label::FOLLOW
            ),
            Self::UntilQuiet(Some(gate)) => {
                &format!("{QUIET}: {}, but {UNSEEN_WORK}", gate.change("until=quiet"))
            }
            Self::UntilQuiet(None) => &format!("{QUIET}: give its gate until=quiet"),
            Self::GateSlept(held_on) => {
                let remedy = format!("; {NAME_PORTS}");
                let remedy = if may_be_a_monitor(held_on) { &remedy } else { "" };
                &format!("its gate slept, as {} {held_on}{remedy}", held_on.why)
            }
            Self::GiveGraceBack { seconds } => &format!(
                "was killed after the gate took {seconds} s of its time to stop: add {seconds} to terminationGracePeriodSeconds"
            ),
            Self::ExitAtSigterm => {
                "ignores SIGTERM, or needs longer: have it exit then, or raise terminationGracePeriodSeconds"
            }
            Self::Enforce => "loses bytes: set the chart's plugin.mode to enforce",
            Self::RaiseDeadline => {
                "loses bytes: raise its deadline, with the annotation cni-drain/deadline"
            }
            Self::AskWhyBytesWereLost => "loses bytes: read its Events",
        };
        f.write_str(text)
    }
}
