//! What a DEL reports, given how its wait ended and what became of the flows. Pure.

use drain_api::record::Outcome;

use crate::ledger::LedgerTotals;

/// Why the loop stopped waiting.
#[derive(Clone, Debug)]
pub enum End {
    NothingHolds,
    Deadline,
    Released(String),
    /// The pod is not ours to hold, and this is the outcome.
    Exempt(Outcome),
}

/// What this DEL and any before it on the same sandbox have done.
#[derive(Clone, Copy)]
pub struct Attempts {
    pub have_waited: bool,
    /// A flow that owed bytes ended between two DELs.
    pub missed_a_flow: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Conclusion {
    pub outcome: Outcome,
    pub reason: Option<String>,
    pub bytes_lost: Option<u64>,
}

pub fn conclude(end: End, totals: &LedgerTotals, attempts: Attempts) -> Conclusion {
    let bytes_lost = totals.bytes_lost.filter(|_| !attempts.missed_a_flow);
    let (outcome, reason) = match end {
        End::Exempt(outcome) => (outcome, None),
        End::Released(reason) => (Outcome::Released, Some(reason)),
        End::Deadline => (Outcome::Deadline, None),
        End::NothingHolds if totals.was_reset => (Outcome::PeerReset, None),
        End::NothingHolds if !attempts.have_waited => (Outcome::Idle, None),
        End::NothingHolds if totals.was_silent => (Outcome::PeerSilent, None),
        End::NothingHolds if bytes_lost == Some(0) => (Outcome::Drained, None),
        End::NothingHolds if bytes_lost.is_some() => {
            (Outcome::Unknown, Some("a flow that came at the last moment was cut".to_owned()))
        }
        End::NothingHolds => (Outcome::Unknown, Some("a flow ended unseen".to_owned())),
    };
    Conclusion { outcome, reason, bytes_lost: bytes_lost.filter(|_| outcome != Outcome::OptedOut) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_end_has_its_outcome_and_drained_needs_evidence() {
        use End::{Deadline, Exempt, NothingHolds, Released};

        let clean =
            LedgerTotals { flows: 1, bytes_lost: Some(0), was_reset: false, was_silent: false };
        let lossy = LedgerTotals { bytes_lost: Some(9), ..clean };
        let unexplained = LedgerTotals { bytes_lost: None, ..clean };
        let (reset, silent) =
            (LedgerTotals { was_reset: true, ..lossy }, LedgerTotals { was_silent: true, ..lossy });
        let both = LedgerTotals { was_silent: true, ..reset };
        let waited = Attempts { have_waited: true, missed_a_flow: false };
        let (at_once, retried) =
            (Attempts { have_waited: false, ..waited }, Attempts { missed_a_flow: true, ..waited });
        for (end, totals, attempts, outcome, bytes_lost) in [
            (NothingHolds, clean, at_once, Outcome::Idle, Some(0)),
            (NothingHolds, clean, waited, Outcome::Drained, Some(0)),
            (NothingHolds, unexplained, waited, Outcome::Unknown, None),
            (NothingHolds, lossy, waited, Outcome::Unknown, Some(9)),
            (NothingHolds, clean, retried, Outcome::Unknown, None),
            (NothingHolds, silent, waited, Outcome::PeerSilent, Some(9)),
            (NothingHolds, both, waited, Outcome::PeerReset, Some(9)),
            (NothingHolds, reset, at_once, Outcome::PeerReset, Some(9)),
            (Deadline, both, waited, Outcome::Deadline, Some(9)),
            (Deadline, lossy, retried, Outcome::Deadline, None),
            (Released("by hand".into()), lossy, waited, Outcome::Released, Some(9)),
            (Exempt(Outcome::Observed), lossy, at_once, Outcome::Observed, Some(9)),
            (Exempt(Outcome::OptedOut), lossy, at_once, Outcome::OptedOut, None),
        ] {
            let found = conclude(end.clone(), &totals, attempts);
            assert_eq!(
                (found.outcome, found.bytes_lost),
                (outcome, bytes_lost),
                "{end:?}, {totals:?}"
            );
            assert_eq!(
                found.reason.is_some(),
                matches!(outcome, Outcome::Released | Outcome::Unknown)
            );
        }
    }
}
