//! tcx, from Linux 6.6: programs on an interface that need no qdisc, and so are in nobody's way.
//!
//! They are attached with no link. They need no pin then, and stay until the interface goes.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType};
use nix::net::if_::if_nametoindex;

use super::syscall::{Command, bpf};

const BPF_TCX_INGRESS: u32 = 46;
const BPF_TCX_EGRESS: u32 = 47;
const BPF_F_REPLACE: u32 = 1 << 2;
const BPF_F_BEFORE: u32 = 1 << 3;
const BPF_F_AFTER: u32 = 1 << 4;

/// One direction of an interface in this thread's netns, with the programs that it had when it was read.
pub struct Tcx {
    ifindex: u32,
    attach_type: u32,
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
}

impl Tcx {
    /// Whether the kernel has it. Some distributions backport it.
    pub fn is_supported() -> bool {
        Self::read("lo", TcAttachType::Ingress).is_ok()
    }

    pub fn read(ifname: &str, direction: TcAttachType) -> anyhow::Result<Self> {
        let is_ingress = direction == TcAttachType::Ingress;
        Ok(Self {
            ifindex: if_nametoindex(ifname)?,
            attach_type: if is_ingress { BPF_TCX_INGRESS } else { BPF_TCX_EGRESS },
            programs: SchedClassifier::query_tcx(ifname, direction)?.1,
        })
    }

    /// The program of this name, whichever agent loaded it.
    pub fn find(&self, name: &str) -> Option<&ProgramInfo> {
        self.programs.iter().find(|program| program.name() == name.as_bytes())
    }

    pub fn is_first(&self, name: &str) -> bool {
        self.programs.first().is_some_and(|program| program.name() == name.as_bytes())
    }

    /// Whether the second of these comes straight after the first.
    pub fn are_adjacent(&self, names: [&str; 2]) -> bool {
        let pairs = self.programs.array_windows();
        pairs
            .map(|pair| pair.each_ref().map(ProgramInfo::name))
            .any(|pair| pair == names.map(str::as_bytes))
    }

    pub fn attach_after(
        &self,
        other: &ProgramInfo,
        program: &SchedClassifier,
    ) -> anyhow::Result<()> {
        self.call(
            Command::ProgAttach,
            program.fd()?.as_fd(),
            BPF_F_AFTER,
            Some(other.fd()?.as_fd()),
        )
    }

    /// First, because a program that accepts a packet hides it from those behind it.
    pub fn attach_first(&self, program: &SchedClassifier) -> anyhow::Result<()> {
        self.call(Command::ProgAttach, program.fd()?.as_fd(), BPF_F_BEFORE, None)
    }

    /// In one step: no packet is missed, and none is seen twice.
    pub fn replace(&self, old: &ProgramInfo, new: &SchedClassifier) -> anyhow::Result<()> {
        if old.id() == new.info()?.id() {
            return Ok(());
        }
        self.call(Command::ProgAttach, new.fd()?.as_fd(), BPF_F_REPLACE, Some(old.fd()?.as_fd()))
    }

    pub fn detach(&self, program: &ProgramInfo) -> anyhow::Result<()> {
        self.call(Command::ProgDetach, program.fd()?.as_fd(), 0, None)
    }

    fn call(
        &self,
        command: Command,
        program: BorrowedFd<'_>,
        flags: u32,
        other: Option<BorrowedFd<'_>>,
    ) -> anyhow::Result<()> {
        let Self { ifindex, attach_type, .. } = *self;
        let (program, other) = (program.as_raw_fd(), other.map_or(0, |fd| fd.as_raw_fd()));
        let (replaced, relative) = if flags == BPF_F_REPLACE { (other, 0) } else { (0, other) };
        let attachment = Attachment { ifindex, program, attach_type, flags, replaced, relative };
        // SAFETY: the attribute holds numbers and descriptors, and no pointer.
        unsafe { bpf(command, &attachment) }?;
        Ok(())
    }
}
