//! Tells a netns that is gone from one that the agent merely cannot see.

use std::{fs, path::Path};

use drain_core::netns::{self, Netns};

use crate::model::Target;

#[derive(Debug, PartialEq, Eq)]
pub enum Presence {
    Open,
    Gone,
    /// With the cause and the remedy.
    Unreachable(String),
}

/// `was_opened` says that this agent has opened the netns by the same path before.
pub fn probe(target: &Target, was_opened: bool) -> Presence {
    let found = Netns::open(&target.path).map(|netns| netns.cookie());
    judge(target, found, was_opened, || shows_a_netns(target.path.parent()))
}

/// A file that is missing proves something only if the agent sees the runtime's directory.
fn judge(
    target: &Target,
    found: Result<u64, netns::Error>,
    was_opened: bool,
    sees_directory: impl FnOnce() -> bool,
) -> Presence {
    let path = target.path.display();
    match found {
        Ok(cookie) if cookie == target.cookie => Presence::Open,
        Ok(_) => Presence::Gone,
        Err(netns::Error::Io(error)) => {
            Presence::Unreachable(format!("cannot open {path}: {error}"))
        }
        Err(_) if was_opened => Presence::Gone,
        Err(netns::Error::Gone) if sees_directory() => Presence::Gone,
        Err(netns::Error::Gone) => Presence::Unreachable(format!(
            "the agent does not see {path}: set cni.netnsDir to that directory"
        )),
        Err(netns::Error::NotNetns | netns::Error::Host) => Presence::Unreachable(format!(
            "the agent sees {path}, but not the netns that is mounted on it: the host must mount \
             that directory as shared, so that new mounts reach the agent"
        )),
    }
}

fn shows_a_netns(dir: Option<&Path>) -> bool {
    let entries = dir.and_then(|dir| fs::read_dir(dir).ok()).into_iter().flatten().flatten();
    entries.into_iter().any(|entry| Netns::open(&entry.path()).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_evidence_makes_a_netns_gone() {
        let target = Target { path: "/run/netns/web".into(), cookie: 7 };
        let is_gone = |found, was_opened, sees_directory| {
            judge(&target, found, was_opened, || sees_directory) == Presence::Gone
        };
        let io = || netns::Error::Io(std::io::ErrorKind::PermissionDenied.into());
        assert!(is_gone(Ok(8), false, false));
        assert!(is_gone(Err(netns::Error::Gone), true, false));
        assert!(is_gone(Err(netns::Error::Gone), false, true));
        assert!(is_gone(Err(netns::Error::NotNetns), true, false));
        assert!(!is_gone(Ok(7), true, true));
        assert!(!is_gone(Err(netns::Error::Gone), false, false));
        assert!(!is_gone(Err(netns::Error::NotNetns), false, true));
        assert!(!is_gone(Err(io()), true, true));
    }
}
