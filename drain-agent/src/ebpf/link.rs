//! The two operations on a pinned link that aya does not offer for `sock_ops`.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use nix::{errno::Errno, libc};

const BPF_OBJ_GET: libc::c_int = 7;
const BPF_LINK_UPDATE: libc::c_int = 29;
const BPF_LINK_DETACH: libc::c_int = 34;

pub struct PinnedLink(OwnedFd);

impl PinnedLink {
    pub fn open(path: &Path) -> io::Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the attribute is a pointer to a C string that outlives the call.
        let fd = unsafe { bpf(BPF_OBJ_GET, &[path.as_ptr() as u64]) }?;
        // SAFETY: the call made this descriptor, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Swaps the program in one step: no callback is missed, and none is seen twice.
    pub fn replace_program(&self, program: BorrowedFd<'_>) -> io::Result<()> {
        // SAFETY: the attribute holds two descriptors and no pointer.
        unsafe { bpf(BPF_LINK_UPDATE, &[self.0.as_raw_fd(), program.as_raw_fd()]) }.map(drop)
    }

    /// Detaches now. Removing the pin alone does so only some time later.
    pub fn detach(&self) -> io::Result<()> {
        // SAFETY: the attribute holds a descriptor and no pointer.
        unsafe { bpf(BPF_LINK_DETACH, &[self.0.as_raw_fd()]) }.map(drop)
    }
}

/// # Safety
///
/// `attribute` must be the start of `bpf_attr` for `command`, and its pointers must be valid.
unsafe fn bpf<T>(command: libc::c_int, attribute: &T) -> io::Result<libc::c_int> {
    // SAFETY: the caller's promise. The kernel takes the rest of `bpf_attr` as zero.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(attribute), size_of::<T>())
    };
    Ok(Errno::result(result)? as libc::c_int)
}
