//! tcx, from Linux 6.6: programs on an interface that need no qdisc, and so are in nobody's way.
//!
//! aya attaches them only by links, which would end with the agent or with its pins.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::LazyLock,
};

use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType};
use nix::{libc, net::if_::if_nametoindex};

use super::slot::{Position, Slot};
use crate::ebpf::syscall::{Command, bpf};

const BPF_TCX_INGRESS: u32 = 46;
const BPF_TCX_EGRESS: u32 = 47;
const BPF_F_REPLACE: u32 = 1 << 2;
const BPF_F_BEFORE: u32 = 1 << 3;
const BPF_F_AFTER: u32 = 1 << 4;

/// The kernel is asked, because some distributions backport it.
static IS_SUPPORTED: LazyLock<bool> =
    LazyLock::new(|| SchedClassifier::query_tcx("lo", TcAttachType::Ingress).is_ok());

/// One direction of an interface, with the programs that it had when it was read.
pub struct Tcx {
    ifindex: u32,
    attach_type: u32,
    /// The kernel refuses a change unless the programs are still those of this revision.
    revision: u64,
    programs: Vec<ProgramInfo>,
}

#[repr(C)]
struct Attachment {
    ifindex: u32,
    program: i32,
    attach_type: u32,
    flags: u32,
    replaced: i32,
    /// The program that it goes beside.
    relative: i32,
    revision: u64,
}

/// Whether a change failed because the interface had changed since it was read.
pub fn has_changed(error: &anyhow::Error) -> bool {
    error.downcast_ref().and_then(io::Error::raw_os_error) == Some(libc::ESTALE)
}

impl Tcx {
    /// `None` on a kernel without tcx.
    pub fn read(ifname: &str, direction: TcAttachType) -> anyhow::Result<Option<Self>> {
        if !*IS_SUPPORTED {
            return Ok(None);
        }
        let (revision, programs) = SchedClassifier::query_tcx(ifname, direction)?;
        let is_ingress = direction == TcAttachType::Ingress;
        let attach_type = if is_ingress { BPF_TCX_INGRESS } else { BPF_TCX_EGRESS };
        Ok(Some(Self { ifindex: if_nametoindex(ifname)?, attach_type, revision, programs }))
    }

    pub fn index_of(&self, slot: &Slot) -> Option<usize> {
        self.programs.iter().position(|program| program.name() == slot.name.as_bytes())
    }

    pub fn is_in_position(&self, slot: &Slot) -> bool {
        self.index_of(slot).is_some_and(|index| match slot.position {
            Position::First => index == 0,
            Position::After(other) => index == self.index_of(other).map_or(0, |other| other + 1),
            Position::Last => index + 1 == self.programs.len(),
        })
    }

    pub fn insert(&self, slot: &Slot, program: &SchedClassifier) -> anyhow::Result<()> {
        let (flags, other) = match slot.position {
            Position::After(other) if let Some(other) = self.find(other) => {
                (BPF_F_AFTER, Some(other.fd()?))
            }
            Position::First | Position::After(_) => (BPF_F_BEFORE, None),
            Position::Last => (BPF_F_AFTER, None),
        };
        self.call(
            Command::ProgAttach,
            program.fd()?.as_fd(),
            flags,
            other.as_ref().map(AsFd::as_fd),
        )
    }

    pub fn replace(&self, slot: &Slot, new: &SchedClassifier) -> anyhow::Result<()> {
        let new_id = new.info()?.id();
        let Some(old) = self.find(slot).filter(|old| old.id() != new_id) else { return Ok(()) };
        self.call(Command::ProgAttach, new.fd()?.as_fd(), BPF_F_REPLACE, Some(old.fd()?.as_fd()))
    }

    /// Gives what is left.
    pub fn remove(mut self, slot: &Slot) -> anyhow::Result<Self> {
        if let Some(index) = self.index_of(slot) {
            let program = self.programs.remove(index);
            self.call(Command::ProgDetach, program.fd()?.as_fd(), 0, None)?;
            // Revision 0 is never checked. The kernel counts anew once the last program has gone.
            self.revision = 0;
        }
        Ok(self)
    }

    fn find(&self, slot: &Slot) -> Option<&ProgramInfo> {
        self.programs.get(self.index_of(slot)?)
    }

    fn call(
        &self,
        command: Command,
        program: BorrowedFd<'_>,
        flags: u32,
        other: Option<BorrowedFd<'_>>,
    ) -> anyhow::Result<()> {
        let Self { ifindex, attach_type, revision, .. } = *self;
        let (program, other) = (program.as_raw_fd(), other.map_or(0, |fd| fd.as_raw_fd()));
        let (replaced, relative) = if flags == BPF_F_REPLACE { (other, 0) } else { (0, other) };
        let attachment =
            Attachment { ifindex, program, attach_type, flags, replaced, relative, revision };
        // SAFETY: the attribute holds numbers and descriptors, and no pointer.
        unsafe { bpf(command, &attachment) }?;
        Ok(())
    }
}
