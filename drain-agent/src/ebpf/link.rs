//! The operations on a link that aya does not offer for our cgroup programs.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use super::syscall::{Command, bpf};

pub struct Link(OwnedFd);

impl Link {
    pub fn create(program: BorrowedFd<'_>, target: BorrowedFd<'_>, kind: u32) -> io::Result<Self> {
        let attribute = [program.as_raw_fd(), target.as_raw_fd(), kind.cast_signed()];
        // SAFETY: the attribute holds two descriptors and a number, and no pointer.
        let fd = unsafe { bpf(Command::LinkCreate, &attribute) }?;
        // SAFETY: the call made this descriptor, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the attribute is a pointer to a C string that outlives the call.
        let fd = unsafe { bpf(Command::ObjGet, &[path.as_ptr() as u64]) }?;
        // SAFETY: the call made this descriptor, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Swaps the program in one step: no callback is missed, and none is seen twice.
    pub fn replace_program(&self, program: BorrowedFd<'_>) -> io::Result<()> {
        // SAFETY: the attribute holds two descriptors and no pointer.
        unsafe { bpf(Command::LinkUpdate, &[self.0.as_raw_fd(), program.as_raw_fd()]) }.map(drop)
    }

    /// Detaches now. Removing the pin alone does so only some time later.
    pub fn detach(&self) -> io::Result<()> {
        // SAFETY: the attribute holds a descriptor and no pointer.
        unsafe { bpf(Command::LinkDetach, &[self.0.as_raw_fd()]) }.map(drop)
    }
}
