//! The `bpf` system call, for the few commands that aya does not offer.

use std::io;

use nix::{errno::Errno, libc};

#[derive(Clone, Copy)]
pub enum Command {
    ObjGet = 7,
    ProgAttach = 8,
    ProgDetach = 9,
    LinkCreate = 28,
    LinkUpdate = 29,
    LinkDetach = 34,
}

/// # Safety
///
/// `attribute` must be the start of `bpf_attr` for `command`, and its pointers must be valid.
pub unsafe fn bpf<T>(command: Command, attribute: &T) -> io::Result<libc::c_int> {
    let (command, attribute) = (command as libc::c_int, std::ptr::from_ref(attribute));
    // SAFETY: the caller's promise. The kernel takes the rest of `bpf_attr` as zero.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attribute, size_of::<T>()) };
    Ok(Errno::result(result)? as libc::c_int)
}
