//! What a pod had before the label, as it is kept in two annotations so that it can be put back.

use k8s_openapi::{
    api::core::v1::{
        Container, ExecAction, Lifecycle, LifecycleHandler, Pod, PodSpec, SleepAction,
    },
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};

use super::{CHANGES, grace_seconds};

/// `NAME=HOOK` for each container, between semicolons, such as `web=exec|sleep|15;nginx=sleep|15`.
/// CEL can split text, but cannot read JSON.
const HOOKS: &str = "cni-drain/gate-original-hooks";

/// Such as `30 to 45`.
const GRACE: &str = "cni-drain/gate-raised-grace";

/// A container's preStop hook.
#[derive(Debug, PartialEq, Eq)]
pub enum OwnHook {
    None,
    /// One that does nothing but sleep.
    Sleep {
        seconds: String,
        text: String,
    },
    Other,
}

impl OwnHook {
    pub fn of(container: &Container) -> Self {
        let Some(handler) = pre_stop(container) else { return Self::None };
        let words = handler.exec.as_ref().and_then(|exec| exec.command.as_ref());
        match (&handler.sleep, words.filter(|words| !words.concat().contains('|'))) {
            (Some(action), _) => Self::from_text(&format!("sleep|{}", action.seconds)),
            (None, Some(words)) => Self::from_text(&format!("exec|{}", words.join("|"))),
            (None, None) => Self::Other,
        }
    }

    pub fn seconds(&self) -> Option<&str> {
        if let Self::Sleep { seconds, .. } = self { Some(seconds) } else { None }
    }

    fn from_text(text: &str) -> Self {
        let seconds = match Vec::from_iter(text.split('|'))[..] {
            [""] => return Self::None,
            ["sleep", seconds] => Some(seconds).filter(|seconds| is_digits(seconds)),
            ["exec", program, time] => seconds_of(program, time),
            ["exec", shell, "-c", script] if matches!(name_of(shell), "sh" | "bash") => {
                let words = script.trim_ascii().split_once([' ', '\t']);
                words.and_then(|(program, time)| {
                    seconds_of(program, time.trim_start_matches([' ', '\t']))
                })
            }
            _ => None,
        };
        seconds.map_or(Self::Other, |seconds| Self::Sleep {
            seconds: seconds.to_owned(),
            text: text.to_owned(),
        })
    }

    fn text(&self) -> &str {
        if let Self::Sleep { text, .. } = self { text } else { "" }
    }

    fn handler(&self) -> Option<LifecycleHandler> {
        Some(match self.text().split_once('|')? {
            ("sleep", seconds) => LifecycleHandler {
                sleep: Some(SleepAction { seconds: seconds.parse().ok()? }),
                ..Default::default()
            },
            (_, words) => LifecycleHandler {
                exec: Some(ExecAction {
                    command: Some(words.split('|').map(str::to_owned).collect()),
                }),
                ..Default::default()
            },
        })
    }
}

pub fn keep_hooks(metadata: &mut ObjectMeta, hooks: &[(&str, &OwnHook)]) {
    let entries =
        Vec::from_iter(hooks.iter().map(|(name, hook)| format!("{name}={}", hook.text())));
    metadata.annotations.get_or_insert_default().insert(HOOKS.to_owned(), entries.join(";"));
}

pub fn raise_grace(metadata: &mut ObjectMeta, spec: &mut PodSpec, seconds: i64) {
    let text = format!("{} to {seconds}", grace_seconds(spec));
    metadata.annotations.get_or_insert_default().insert(GRACE.to_owned(), text);
    spec.termination_grace_period_seconds = Some(seconds);
}

/// A note that was copied from another pod would have the next pass lower the grace period.
pub fn keep_grace(metadata: &mut ObjectMeta) {
    metadata.annotations.get_or_insert_default().remove(GRACE);
}

/// The pod with its own hooks and grace period. What someone else has changed since then stays.
pub fn undo(pod: &Pod, gate_port: u16) -> Pod {
    let mut pod = pod.clone();
    let (Some(annotations), Some(spec)) = (&mut pod.metadata.annotations, &mut pod.spec) else {
        return pod;
    };
    let Some(hooks) = annotations.remove(HOOKS) else { return pod };
    annotations.remove(CHANGES);
    if let Some(text) = annotations.remove(GRACE)
        && let Some((from, to)) = text.split_once(" to ")
        && is_digits(from)
        && to == grace_seconds(spec).to_string()
    {
        spec.termination_grace_period_seconds = from.parse().ok();
    }
    for container in spec.containers.iter_mut().filter(|one| has_our_hook(one, gate_port)) {
        let mut entries = hooks.split(';').filter_map(|entry| entry.split_once('='));
        let own = entries
            .find(|(name, _)| *name == container.name)
            .map(|(_, text)| OwnHook::from_text(text));
        if let Some(own) = own.filter(|own| *own != OwnHook::Other) {
            container.lifecycle.get_or_insert_default().pre_stop = own.handler();
            container.lifecycle.take_if(|lifecycle| *lifecycle == Lifecycle::default());
        }
    }
    pod.metadata.annotations.take_if(|annotations| annotations.is_empty());
    pod
}

/// Istio's webhook points it at its own sidecar.
fn has_our_hook(container: &Container, gate_port: u16) -> bool {
    pre_stop(container).and_then(|handler| handler.http_get.as_ref()).is_some_and(|action| {
        action.port == IntOrString::Int(gate_port.into())
            || action.path.as_ref().is_some_and(|path| path.starts_with("/app-lifecycle/"))
    })
}

fn pre_stop(container: &Container) -> Option<&LifecycleHandler> {
    container.lifecycle.as_ref()?.pre_stop.as_ref()
}

fn seconds_of<'a>(program: &str, time: &'a str) -> Option<&'a str> {
    let seconds = time.strip_suffix('s').unwrap_or(time);
    (name_of(program) == "sleep" && seconds.splitn(2, '.').all(is_digits)).then_some(seconds)
}

/// A program in any other directory may be anything.
fn name_of(program: &str) -> &str {
    program.strip_prefix("/bin/").or(program.strip_prefix("/usr/bin/")).unwrap_or(program)
}

/// Few enough that no sum of them overflows.
pub fn is_digits(text: &str) -> bool {
    (1..=9).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit())
}
