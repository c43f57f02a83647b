//! What differs between container runtimes.

use nix::sys::inotify::AddWatchFlags as Events;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Runtime {
    /// containerd before 2.0.1, which holds no lock during DEL.
    OldContainerd,
    /// It reads drop-ins from 2.1 on. `None` if its version does not say.
    Containerd {
        reads_drop_ins: Option<bool>,
    },
    CriO,
    Other,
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
        let Some(version) = text.strip_prefix("containerd") else {
            return if text.is_empty() { Self::Unknown } else { Self::Other };
        };
        let numbers = version.split(|c: char| !c.is_ascii_digit()).filter_map(|n| n.parse().ok());
        let version: Vec<u32> = numbers.take(3).collect();
        // With no version, or only part of one, it may be one that stalls.
        match version[..] {
            [..=1, ..] | [2, 0, 0] => Self::OldContainerd,
            [] | [2] => Self::Containerd { reads_drop_ins: None },
            [2, 0, ..] => Self::Containerd { reads_drop_ins: Some(false) },
            _ => Self::Containerd { reads_drop_ins: Some(true) },
        }
    }

    /// Whether this event makes the runtime reload, and so block every ADD until holds end.
    pub fn stalls_on(self, dir: CniDir, event: Events) -> bool {
        let changes = Events::IN_MODIFY | Events::IN_MOVED_FROM | Events::IN_DELETE;
        let stalling = match (self, dir) {
            (Self::OldContainerd, _) | (Self::Containerd { .. }, CniDir::Bin) => Events::empty(),
            (Self::Containerd { .. }, CniDir::Conf) => changes,
            (Self::CriO, _) => changes | Events::IN_MOVED_TO | Events::IN_CREATE,
            (Self::Other | Self::Unknown, _) => changes | Events::IN_MOVED_TO,
        };
        // Events were lost, and any of them may have been one.
        stalling.intersects(event)
            || (!stalling.is_empty() && event.contains(Events::IN_Q_OVERFLOW))
    }

    /// Whether DEL runs the chain that the pod was started with. `None` if that is not known.
    pub fn caches_chain(self) -> Option<bool> {
        match self {
            Self::OldContainerd | Self::Containerd { .. } => Some(false),
            Self::CriO => Some(true),
            Self::Other | Self::Unknown => None,
        }
    }

    /// Whether the plugins in a network's own directory get DEL. CRI-O gives them only ADD.
    pub fn reads_drop_ins(self) -> Option<bool> {
        match self {
            Self::Containerd { reads_drop_ins } => reads_drop_ins,
            Self::OldContainerd | Self::CriO | Self::Other => Some(false),
            Self::Unknown => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_as_distributions_write_them() {
        let containerd = |reads_drop_ins| Runtime::Containerd { reads_drop_ins };
        for (text, runtime) in [
            ("containerd://1.6.20~ds1", Runtime::OldContainerd),
            ("containerd://1.7.27-k3s1", Runtime::OldContainerd),
            (" Containerd v1.7", Runtime::OldContainerd),
            ("containerd://2.0.0", Runtime::OldContainerd),
            ("containerd://2.0.1", containerd(Some(false))),
            ("containerd://2.1.9+unknown", containerd(Some(true))),
            ("containerd://10.0.0", containerd(Some(true))),
            ("containerd://2", containerd(None)),
            ("containerd://Unknown", containerd(None)),
            ("cri-o://1.34.1", Runtime::CriO),
            ("docker://28.0.1", Runtime::Other),
            ("", Runtime::Unknown),
        ] {
            assert_eq!(Runtime::named(text), runtime, "{text}");
        }
    }
}
