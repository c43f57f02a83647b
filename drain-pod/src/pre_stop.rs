//! Tells a preStop hook that is only a sleep from one that does more.

use std::time::Duration;

use drain_api::value;
use k8s_openapi::api::core::v1::{Container, ExecAction, LifecycleHandler, SleepAction};

use crate::spec::pre_stop;

/// A container's preStop hook.
#[derive(Debug, PartialEq, Eq)]
pub enum OwnHook {
    None,
    Sleep(Sleep),
    Other,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Sleep {
    /// To the nearest millisecond.
    pub duration: Duration,
    /// The time as it was typed, less a unit of seconds: `15`, `0.5` or `1m`.
    pub time: String,
    /// The whole hook, such as `sleep|15` or `exec|sh|-c|sleep 15`. CEL can split text, but cannot
    /// read JSON.
    text: String,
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

    pub fn sleep(&self) -> Option<&Sleep> {
        if let Self::Sleep(sleep) = self { Some(sleep) } else { None }
    }

    pub(crate) fn from_text(text: &str) -> Self {
        let time = match Vec::from_iter(text.split('|'))[..] {
            [""] => return Self::None,
            ["sleep", seconds] => Some(seconds).filter(|seconds| is_digits(seconds)),
            ["exec", program, time] => time_of(program, time),
            ["exec", shell, "-c", script]
                if is_program(shell, "sh") || is_program(shell, "bash") =>
            {
                let words = script.trim_ascii().split_once([' ', '\t']);
                words.and_then(|(program, time)| {
                    time_of(program, time.trim_start_matches([' ', '\t']))
                })
            }
            _ => None,
        };
        let sleep = time.and_then(|time| {
            let micros = u64::try_from(value::age(time).ok()?.as_micros()).ok()?;
            let duration = Duration::from_millis((micros + 500) / 1000);
            Some(Sleep { duration, time: time.to_owned(), text: text.to_owned() })
        });
        sleep.map_or(Self::Other, Self::Sleep)
    }

    /// Empty for all but a sleep.
    pub(crate) fn text(&self) -> &str {
        self.sleep().map_or("", |sleep| &sleep.text)
    }

    /// The same sleep in the same form, and longer by `more`.
    pub(crate) fn lengthened(&self, more: Duration) -> Option<LifecycleHandler> {
        let Sleep { duration, time, text } = self.sleep()?;
        let seconds = (*duration + more).as_secs_f64().ceil();
        let (before, _) = text.rsplit_once(time.as_str())?;
        Self::from_text(&format!("{before}{seconds}")).handler()
    }

    pub(crate) fn handler(&self) -> Option<LifecycleHandler> {
        let mut handler = LifecycleHandler::default();
        match self.text().split_once('|')? {
            ("sleep", seconds) => {
                handler.sleep = Some(SleepAction { seconds: seconds.parse().ok()? })
            }
            (_, words) => {
                let command = Some(words.split('|').map(str::to_owned).collect());
                handler.exec = Some(ExecAction { command });
            }
        }
        Some(handler)
    }
}

/// The argument of `sleep`, if that is the program and it would take this one.
fn time_of<'a>(program: &str, argument: &'a str) -> Option<&'a str> {
    let number = argument.strip_suffix(['s', 'm', 'h', 'd']).unwrap_or(argument);
    let is_number = number.splitn(2, '.').all(|part| part.is_empty() || is_digits(part));
    (is_program(program, "sleep") && is_number).then(|| argument.trim_end_matches('s'))
}

/// The directory may be any in which a shell would find nothing to expand or to run.
fn is_program(path: &str, name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._+@-".contains(&byte);
    path.rsplit('/').next() == Some(name) && path.bytes().all(is_plain)
}

/// Few enough that no sum of them overflows.
pub(crate) fn is_digits(text: &str) -> bool {
    (1..=9).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit())
}
