//! Reads a hook's request. kubelet sends a query as it was typed, spaces and all, which an HTTP
//! library would turn down.

use std::time::Duration;

use drain_api::gate::Route;
use drain_pod::{hooks::GateHook, parameters::query_of};
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::Place;
use crate::model::Pod;

const MAX_BYTES: usize = 8 << 10;
const READ_TIME: Duration = Duration::from_secs(2);
const KUBELETS_AGENT: &str = "kube-lifecycle/";

#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    target: String,
    user_agent: String,
}

impl Request {
    /// `None` if it is too long, too slow or not a GET.
    pub async fn read(stream: impl AsyncRead + Unpin) -> Option<Self> {
        let mut stream = stream.take(MAX_BYTES as u64);
        let head = async {
            let mut head = Vec::new();
            while !head.windows(4).any(|bytes| bytes == b"\r\n\r\n") {
                stream.read_buf(&mut head).await.ok().filter(|&length| length > 0)?;
            }
            Some(head)
        };
        Self::parse(&String::from_utf8_lossy(&tokio::time::timeout(READ_TIME, head).await.ok()??))
    }

    fn parse(head: &str) -> Option<Self> {
        let mut lines = head.lines();
        let (target, _version) = lines.next()?.strip_prefix("GET ")?.rsplit_once(' ')?;
        let agent = lines
            .filter_map(|line| line.split_once(':'))
            .find(|(name, _)| name.eq_ignore_ascii_case("user-agent"));
        Some(Self {
            target: unescaped(target),
            user_agent: agent.map_or("", |(_, value)| value.trim()).to_owned(),
        })
    }

    pub fn target(&self) -> &str {
        &self.target
    }

    /// The hook whose parameters the call gets. `None` if it is answered at once.
    ///
    /// A hook that a proxy has passed on cannot be told from a stranger's call, so both get a sleep.
    pub fn admitted_as<'a>(&self, place: Place, pod: &'a Pod) -> Option<(&'a GateHook, Route)> {
        query_of(&self.target)?;
        let kubelets = self.hook(&pod.hooks);
        let direct = match place {
            Place::Node { .. } => kubelets,
            Place::Pod => pod.inner_hook.as_ref().filter(|_| kubelets.is_none()),
            Place::Sidecar | Place::Elsewhere => None,
        };
        let proxied = || Some((kubelets.or_else(|| self.pick(pod.hooks.iter()))?, Route::Proxied));
        direct.map(|hook| (hook, Route::Direct)).or_else(proxied)
    }

    /// Why the call is answered at once, if it may well be meant as a hook.
    pub fn why_unrecognised(&self, place: Place, pod: &Pod) -> Option<&'static str> {
        (place == Place::Pod && pod.is_terminating).then_some(
            "a call from inside the pod was answered at once: its path must be /cni-drain",
        )
    }

    /// Which of the pod's hooks this is, if it has kubelet's user agent.
    fn hook<'a>(&self, hooks: &'a [GateHook]) -> Option<&'a GateHook> {
        self.pick(hooks.iter().filter(|hook| match &hook.user_agent {
            Some(agent) => self.user_agent == agent.trim(),
            None => self.user_agent.starts_with(KUBELETS_AGENT),
        }))
    }

    /// The request only picks a hook; it never gives a parameter.
    fn pick<'a>(
        &self,
        mut hooks: impl Iterator<Item = &'a GateHook> + Clone,
    ) -> Option<&'a GateHook> {
        let query = unescaped(query_of(&self.target)?);
        hooks.clone().find(|hook| unescaped(&hook.query) == query).or_else(|| hooks.next())
    }
}

/// kubelet escapes the spaces in a path. If it has a newline, kubelet escapes all of it, `?` too.
fn unescaped(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().trim().to_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokio::io::AsyncWriteExt;

    use super::*;

    fn picked(target: &str, agent: &str) -> Option<String> {
        let hooks =
            ["", "quiet= 5s"].map(|query| GateHook { query: query.to_owned(), user_agent: None });
        let request =
            Request::parse(&format!("GET {target} HTTP/1.1\r\nuser-agent: {agent}\r\n\r\n"))?;
        request.hook(&hooks).map(|hook| hook.query.clone())
    }

    #[test]
    fn a_request_only_picks_among_the_pods_hooks() {
        assert_eq!(
            picked("/cni-drain?quiet= 5s", "kube-lifecycle/1.34").as_deref(),
            Some("quiet= 5s")
        );
        assert_eq!(picked("/cni-drain?timeout=0", "kube-lifecycle/1.34").as_deref(), Some(""));
        for target in ["/%20/cni-drain%20?quiet= 5s ", "/cni-drain%3Fquiet=%205s%0A"] {
            assert_eq!(picked(target, "kube-lifecycle/1.34").as_deref(), Some("quiet= 5s"));
        }
        assert_eq!(picked("/other", "kube-lifecycle/1.34"), None);
        assert_eq!(picked("/cni-drain", "curl/8"), None);
    }

    #[test]
    fn only_kubelet_and_the_pods_own_script_get_more_than_a_sleep() {
        let hook = GateHook { query: String::new(), user_agent: None };
        let pod = Pod { hooks: vec![hook.clone()], inner_hook: Some(hook), ..Pod::default() };
        let (node, kubelet) = (Place::Node { cgroup: 1 }, "kube-lifecycle/1.34");
        for (place, target, user_agent, expected) in [
            (node, "/cni-drain", kubelet, Some(Route::Direct)),
            (node, "/cni-drain", "curl", Some(Route::Proxied)),
            (Place::Pod, "/cni-drain", "curl", Some(Route::Direct)),
            (Place::Pod, "/cni-drain", kubelet, Some(Route::Proxied)),
            (Place::Sidecar, "/cni-drain", "curl", Some(Route::Proxied)),
            (Place::Elsewhere, "/cni-drain", kubelet, Some(Route::Proxied)),
            (Place::Sidecar, "/", kubelet, None),
        ] {
            let request = Request { target: target.to_owned(), user_agent: user_agent.to_owned() };
            let route = request.admitted_as(place, &pod).map(|(_, route)| route);
            assert_eq!(route, expected, "{request:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn slow_and_long_requests_are_dropped() {
        let (mut client, server) = tokio::io::duplex(64);
        client.write_all(b"GET /cni-drain HTTP/1.1\r\n").await.unwrap();
        let began = tokio::time::Instant::now();
        assert_eq!(Request::read(server).await, None);
        assert_eq!(began.elapsed(), READ_TIME);

        let long = format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(MAX_BYTES));
        assert_eq!(Request::read(long.as_bytes()).await, None);
    }

    proptest! {
        #![proptest_config(drain_core::seeded!())]

        #[test]
        fn kubelets_request_picks_its_own_hook_and_a_strangers_picks_none(
            queries in prop::collection::btree_set("[a-z0-9=&,?/][a-z0-9=&,?/ ]{0,8}[a-z0-9]", 1..4),
            chosen: prop::sample::Index,
            escapes_spaces: bool,
            stranger in "(kube-probe/|x)[ -~]{0,10}(kube-lifecycle/)?",
        ) {
            let hooks: Vec<_> = queries.into_iter().map(|query| GateHook { query, user_agent: None }).collect();
            let hook = chosen.get(&hooks);
            let query = if escapes_spaces { hook.query.replace(' ', "%20") } else { hook.query.clone() };
            let from = |agent: &str| {
                let head = format!("GET /cni-drain?{query} HTTP/1.1\r\nHost: pod\r\nUser-Agent: {agent}\r\n\r\n");
                Request::parse(&head).unwrap().hook(&hooks)
            };
            prop_assert_eq!(from("kube-lifecycle/1.34"), Some(hook));
            prop_assert_eq!(from(&stranger), None);
        }
    }
}
