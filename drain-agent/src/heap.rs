//! Keeps glibc from holding on to memory that the agent needed only for a moment.

/// To be called before any thread starts. Each would otherwise keep a heap of its own.
pub fn share_between_threads() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a limit.
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1);
    }
}

pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only gives free pages back.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
