//! What loading any of our objects takes.

use std::thread;

use anyhow::Context;
use aya::{
    Ebpf, EbpfLoader,
    programs::{Program, ProgramError},
};
use nix::libc::{self, BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, sock_filter, sock_fprog};

/// A loader that has not parsed the kernel's BTF, which our objects have no use for, and which would
/// take more memory than the whole agent.
///
/// aya 0.14 always tries to, and goes on if it cannot open the file. So it is asked on a thread that
/// can open none. aya 0.15 does not try, but needs Rust 1.98.
pub fn loader() -> EbpfLoader<'static> {
    let made = thread::Builder::new().spawn(|| {
        forbid_opening_files();
        EbpfLoader::new()
    });
    made.ok().and_then(|thread| thread.join().ok()).unwrap_or_default()
}

/// Binds only this thread. Where the kernel refuses, the loader merely costs more memory.
fn forbid_opening_files() {
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        // The number of the system call comes first in `seccomp_data`.
        step(BPF_LD | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_openat as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOENT as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the filter, which outlives the call.
    unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const filter) };
}

pub fn program<'a, T>(ebpf: &'a mut Ebpf, name: &str) -> anyhow::Result<&'a mut T>
where
    &'a mut T: TryFrom<&'a mut Program, Error = ProgramError>,
{
    let found = ebpf.program_mut(name).with_context(|| format!("the object has no {name}"))?;
    Ok(found.try_into()?)
}
