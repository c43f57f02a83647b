//! The parts of a plan that take time to set up and can fail. Each is tried until it works.

use std::{collections::BTreeSet, time::Duration};

use drain_api::time::Uptime;

use super::{Cookie, Effect, Model, Target};

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(4);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Part {
    /// Checks that the agent can open the netns at all.
    Access,
    Listener,
    /// For a pod with no gate: the entries by which the filters read its requests.
    Follow,
    /// The entries by which eBPF counts what a terminating pod fails.
    Meter,
    /// Moves the clients of a deleted pod while its own hook runs.
    Mover,
    /// Asks whether the Services of a followed pod have an endpoint while it terminates.
    Endpoints,
    Filters {
        ifname: String,
    },
    /// Its program also hears what clients send, and changes nothing unless the plan `is_shielded`.
    Shield {
        ifname: String,
    },
    /// The program that counts what a terminating pod refuses.
    Refusals {
        ifname: String,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    /// With the last failure, if this is a retry.
    Trying(Option<Failure>),
    Failed(Failure),
    Done,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Failure {
    problem: String,
    pause: Duration,
    retry_at: Uptime,
}

impl Progress {
    pub fn problem(&self) -> Option<&str> {
        match self {
            Self::Trying(Some(failure)) | Self::Failed(failure) => Some(&failure.problem),
            Self::Trying(None) | Self::Done => None,
        }
    }

    fn retry_at(&self) -> Option<Uptime> {
        match self {
            Self::Failed(failure) => Some(failure.retry_at),
            Self::Trying(_) | Self::Done => None,
        }
    }
}

impl Model {
    /// When the next [`super::Input::Tick`] has something to do.
    pub fn next_retry(&self) -> Option<Uptime> {
        self.netns
            .values()
            .flat_map(|netns| netns.parts.values())
            .filter_map(Progress::retry_at)
            .min()
    }

    pub(super) fn retry_due(&mut self, now: Uptime) {
        let is_due = |progress: &Progress| progress.retry_at().is_some_and(|at| at <= now);
        let due = self.netns.iter().filter(|(_, netns)| netns.parts.values().any(is_due));
        self.changes.netns.extend(due.map(|(&cookie, _)| cookie));
    }

    pub(super) fn note_attempt(
        &mut self,
        cookie: Cookie,
        part: Part,
        result: Result<(), String>,
        now: Uptime,
    ) {
        let tried = self
            .netns
            .get_mut(&cookie)
            .and_then(|netns| Some((netns.name.clone(), netns.parts.get_mut(&part)?)));
        let Some((pod, progress)) = tried else {
            // It was given up meanwhile.
            return self.changes.effects.extend(result.ok().map(|()| Effect::Stop(cookie, part)));
        };
        *progress = match (&*progress, result) {
            (_, Ok(())) => Progress::Done,
            (Progress::Trying(earlier), Err(problem)) => {
                let pause = earlier.as_ref().map_or(FIRST_RETRY, |earlier| earlier.pause * 2);
                if earlier.is_none() {
                    self.changes.effects.push(Effect::Failed {
                        pod,
                        part,
                        problem: problem.clone(),
                    });
                }
                let pause = pause.min(LONGEST_RETRY);
                Progress::Failed(Failure { problem, pause, retry_at: now + pause })
            }
            (Progress::Failed(_) | Progress::Done, Err(_)) => return,
        };
        self.changes.netns.insert(cookie);
    }

    /// Starts what the plan wants and is not there, and stops what is there and is not wanted.
    pub(super) fn converge(&mut self, cookie: Cookie, now: Uptime) {
        let wanted: BTreeSet<_> = self.plan(cookie).map(|plan| plan.parts).unwrap_or_default();
        let Some(netns) = self.netns.get_mut(&cookie) else { return };
        let effects = &mut self.changes.effects;
        for (part, _) in netns.parts.extract_if(.., |part, _| !wanted.contains(part)) {
            effects.push(Effect::Stop(cookie, part));
        }
        for part in wanted {
            let failure = match netns.parts.remove(&part) {
                None => None,
                Some(Progress::Failed(failure)) if failure.retry_at <= now => Some(failure),
                Some(unchanged) => {
                    netns.parts.insert(part, unchanged);
                    continue;
                }
            };
            effects.push(Effect::Start(Target { path: netns.path.clone(), cookie }, part.clone()));
            netns.parts.insert(part, Progress::Trying(failure));
        }
    }
}
