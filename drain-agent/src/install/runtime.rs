//! What differs between container runtimes.

use nix::sys::inotify::AddWatchFlags as Events;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Runtime {
    /// containerd before 2.0.1, which holds no lock during DEL.
    OldContainerd,
    Containerd,
    CriO,
    #[default]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CniDir {
    Conf,
    Bin,
}

impl Runtime {
    /// Reads a name and a version as a Node shows them, such as `containerd://1.7.27-k3s1`.
    pub fn named(text: &str) -> Self {
        let text = text.trim().to_lowercase();
        if text.starts_with("cri-o") || text.starts_with("crio") {
            return Self::CriO;
        }
        let Some(version) = text.strip_prefix("containerd") else { return Self::Unknown };
        let numbers = version.split(|c: char| !c.is_ascii_digit()).filter_map(|n| n.parse().ok());
        let version: Vec<u32> = numbers.take(3).collect();
        // With no version, or only part of one, it may be one that stalls.
        if matches!(version[..], [..=1, ..] | [2, 0, 0]) {
            Self::OldContainerd
        } else {
            Self::Containerd
        }
    }

    /// Whether this event makes the runtime reload, and so block every ADD until holds end.
    pub fn stalls_on(self, dir: CniDir, event: Events) -> bool {
        let changes = Events::IN_MODIFY | Events::IN_MOVED_FROM | Events::IN_DELETE;
        let stalling = match (self, dir) {
            (Self::OldContainerd, _) | (Self::Containerd, CniDir::Bin) => Events::empty(),
            (Self::Containerd, CniDir::Conf) => changes,
            (Self::CriO, _) => changes | Events::IN_MOVED_TO | Events::IN_CREATE,
            (Self::Unknown, _) => changes | Events::IN_MOVED_TO,
        };
        // Events were lost, and any of them may have been one.
        stalling.intersects(event)
            || (!stalling.is_empty() && event.contains(Events::IN_Q_OVERFLOW))
    }

    /// Whether DEL runs the chain that the pod was started with. `None` if that is not known.
    pub fn caches_chain(self) -> Option<bool> {
        match self {
            Self::OldContainerd | Self::Containerd => Some(false),
            Self::CriO => Some(true),
            Self::Unknown => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_as_distributions_write_them() {
        for (text, runtime) in [
            ("containerd://1.6.20~ds1", Runtime::OldContainerd),
            ("containerd://1.7.27-k3s1", Runtime::OldContainerd),
            (" Containerd v1.7", Runtime::OldContainerd),
            ("containerd://2.0.0", Runtime::OldContainerd),
            ("containerd://2.0.1", Runtime::Containerd),
            ("containerd://2.1.9+unknown", Runtime::Containerd),
            ("containerd://10.0.0", Runtime::Containerd),
            ("containerd://2", Runtime::Containerd),
            ("containerd://Unknown", Runtime::Containerd),
            ("cri-o://1.34.1", Runtime::CriO),
            ("docker://28.0.1", Runtime::Unknown),
            ("", Runtime::Unknown),
        ] {
            assert_eq!(Runtime::named(text), runtime, "{text}");
        }
    }
}
