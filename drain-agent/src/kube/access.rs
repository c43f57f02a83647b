//! Whether the agent may read its pods, which its readiness depends on. Pure.

use std::time::Duration;

use drain_api::time::Uptime;

use super::follow::Failure;

/// An API server that has just started refuses everyone until it has read its roles.
const LASTING: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct ApiAccess {
    has_listed: bool,
    refused_since: Option<Uptime>,
    problem: Option<String>,
}

impl ApiAccess {
    pub fn note_success(&mut self) {
        *self = Self { has_listed: true, ..Self::default() };
    }

    /// An outage changes nothing: the agent works without the API server.
    pub fn note_failure(&mut self, failure: &Failure, now: Uptime) {
        if !failure.is_refusal {
            return;
        }
        let lasted = now.since(*self.refused_since.get_or_insert(now));
        if !self.has_listed || lasted >= LASTING {
            self.problem = Some(format!(
                "the agent may not list and watch pods, so no gate can work: restore its \
                 ClusterRole and binding ({})",
                failure.message
            ));
        }
    }

    pub fn readiness(&self) -> Result<(), String> {
        self.problem.clone().map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `+` is a list that worked, `!` a refusal and `.` an outage, 20 s apart.
    fn is_ready_after(story: &str) -> bool {
        let (mut access, mut now) = (ApiAccess::default(), Uptime::default());
        for step in story.chars() {
            now = now + Duration::from_secs(20);
            match step {
                '+' => access.note_success(),
                _ => access
                    .note_failure(&Failure { is_refusal: step == '!', message: step.into() }, now),
            }
        }
        access.readiness().is_ok()
    }

    #[test]
    fn a_refusal_makes_the_agent_unready_and_an_outage_does_not() {
        for story in ["+", "......", "+......", "+!", "+!......", "!+", "+!!!+"] {
            assert!(is_ready_after(story), "{story}");
        }
        for story in ["!", "..!", "!....", "+!!!"] {
            assert!(!is_ready_after(story), "{story}");
        }
    }
}
