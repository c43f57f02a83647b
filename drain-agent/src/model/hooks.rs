//! The hooks that are running in a netns. All that concerns one hook goes when it ends.

use super::{Answered, Cookie, Effect, HookId, Model};

impl Model {
    pub(super) fn begin_hook(&mut self, id: HookId, cookie: Cookie) {
        self.change(cookie, |netns| drop(netns.hooks.insert(id, None)));
    }

    pub(super) fn end_hook(&mut self, id: HookId, cookie: Cookie, answered: Option<Answered>) {
        if let Some(answered) = &answered {
            self.emit(Effect::GateOpened(answered.run.clone()));
        }
        let Some(netns) = self.netns.get_mut(&cookie) else { return };
        if netns.hooks.remove(&id).is_none() {
            return;
        }
        self.changes.netns.insert(cookie);
        // To a pod that lives on, no connection comes too late.
        let is_ending = self.pods.get(&netns.pod).is_some_and(|pod| pod.is_terminating);
        netns.answered.extend(answered.filter(|hook| is_ending && hook.run.outcome.ends_the_pod()));
        if !netns.wants_arrivals() {
            self.emit(Effect::EndArrivals(cookie, Vec::new()));
        }
    }

    pub(super) fn release_hooks(&mut self, cookie: Cookie, reason: &str) {
        self.change(cookie, |netns| {
            netns.hooks.values_mut().for_each(|release| *release = Some(reason.to_owned()));
        });
    }
}
