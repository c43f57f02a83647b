//! Turns a panic, a crash or a hang into a silent exit with status 0.

use std::time::Duration;

use drain_core::{settings::Settings, time::Uptime};
use nix::{
    libc,
    sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction},
};

use crate::log;

/// How long a call may outlive its deadline. The promise is 1 s, and exiting takes time too.
const OVERRUN: Duration = Duration::from_millis(900);

const FATAL: [Signal; 5] =
    [Signal::SIGALRM, Signal::SIGABRT, Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL];

pub fn install() {
    std::panic::set_hook(Box::new(|panic| {
        log::line(format_args!("letting the pod go after a bug: {panic}"));
        leave(0);
    }));
    let action = SigAction::new(SigHandler::Handler(leave), SaFlags::SA_ONSTACK, SigSet::empty());
    for signal in FATAL {
        // SAFETY: the handler calls only `_exit`, which is async-signal-safe.
        let _ = unsafe { sigaction(signal, &action) };
    }
    // The signal mask is inherited from the runtime.
    let _ = SigSet::from_iter(FATAL).thread_unblock();
    watchdog(Uptime::now() + Settings::default().deadline);
}

/// Ends the process shortly after `deadline`, wherever it is stuck. A later call replaces this one.
pub fn watchdog(deadline: Uptime) {
    let left = deadline.remaining() + OVERRUN;
    let timer = libc::itimerval {
        it_interval: libc::timeval { tv_sec: 0, tv_usec: 0 },
        it_value: libc::timeval { tv_sec: left.as_secs() as _, tv_usec: left.subsec_micros() as _ },
    };
    // SAFETY: `timer` is valid, and the old value is not asked for.
    unsafe { libc::setitimer(libc::ITIMER_REAL, &timer, std::ptr::null_mut()) };
}

extern "C" fn leave(_signal: libc::c_int) {
    // SAFETY: `_exit` runs none of this process's code.
    unsafe { libc::_exit(0) }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    fn a_panic_exits_with_status_0_and_a_line() {
        if let Ok(mode) = std::env::var("PANIC_CHILD") {
            if mode == "guarded" {
                super::install();
            }
            panic!("on purpose");
        }
        let run = |mode| {
            let mut child = Command::new(std::env::current_exe().unwrap());
            child.args(["a_panic_exits", "--nocapture"]).env("PANIC_CHILD", mode).output().unwrap()
        };
        assert!(!run("bare").status.success());
        let guarded = run("guarded");
        assert!(guarded.status.success());
        assert!(
            String::from_utf8_lossy(&guarded.stderr).contains("letting the pod go after a bug")
        );
    }
}
