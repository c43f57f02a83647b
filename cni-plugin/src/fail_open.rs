//! Turns a panic, a crash, a hang or a signal into an exit with status 0.
//!
//! A signal handler can do next to nothing safely, but it may `execve`. So a DEL that has a report
//! to leave starts this program afresh, in the same process, to file it.

use std::{
    ffi::{CStr, CString},
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
    time::Duration,
};

use drain_api::{settings::Settings, time::Uptime};
use nix::{
    libc,
    sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction},
};

use crate::log;

/// How long a call may outlive its deadline. The promise is 1 s, and exiting takes time too.
const OVERRUN: Duration = Duration::from_millis(900);

/// For filing a report, which can get stuck too.
const FILING_TIME: Duration = Duration::from_millis(500);

const CRASHES: [Signal; 4] = [Signal::SIGABRT, Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL];
const REQUESTS: [Signal; 4] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT];
const WATCHDOG: Signal = Signal::SIGALRM;

/// The first argument of the fresh program. The cause and the draft follow it.
const FILE_REPORT: &CStr = c"--file-report";

/// From `CString::into_raw`, or null.
static DRAFT: AtomicPtr<libc::c_char> = AtomicPtr::new(ptr::null_mut());

pub fn install() {
    std::panic::set_hook(Box::new(|panic| {
        log::line(format_args!("letting the pod go after a bug: {panic}"));
        leave(0);
    }));
    let all = SigSet::from_iter(CRASHES.into_iter().chain(REQUESTS).chain([WATCHDOG]));
    let action = SigAction::new(SigHandler::Handler(leave), SaFlags::SA_ONSTACK, all);
    for signal in &all {
        // SAFETY: the handler calls only functions that are async-signal-safe.
        let _ = unsafe { sigaction(signal, &action) };
    }
    watchdog(Uptime::now() + Settings::default().deadline);
    // The signal mask is inherited from the runtime, or from the handler.
    let _ = all.thread_unblock();
}

/// Ends the process shortly after `deadline`, wherever it is stuck. A later call replaces this one.
pub fn watchdog(deadline: Uptime) {
    set_timer(deadline.remaining() + OVERRUN);
}

/// What [`interrupted_draft`] gives, if the process is ended from now on.
pub fn keep_draft(draft: Option<CString>) {
    let old = DRAFT.swap(draft.map_or(ptr::null_mut(), CString::into_raw), Ordering::SeqCst);
    if !old.is_null() {
        // SAFETY: it came from `into_raw`. A handler that had read it would not have returned.
        drop(unsafe { CString::from_raw(old) });
    }
}

/// From here only a filing that is stuck ends the process, and it then files nothing more.
pub fn begin_filing() {
    let _ = SigSet::from_iter(REQUESTS).thread_block();
    set_timer(FILING_TIME);
    keep_draft(None);
}

/// The cause and the draft, if this program was started to file them.
pub fn interrupted_draft() -> Option<(String, String)> {
    let mut args = std::env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned());
    args.next().filter(|first| first.as_bytes() == FILE_REPORT.to_bytes())?;
    args.next().zip(args.next())
}

fn set_timer(left: Duration) {
    let timer = libc::itimerval {
        it_interval: libc::timeval { tv_sec: 0, tv_usec: 0 },
        it_value: libc::timeval { tv_sec: left.as_secs() as _, tv_usec: left.subsec_micros() as _ },
    };
    // SAFETY: `timer` is valid, and the old value is not asked for.
    unsafe { libc::setitimer(libc::ITIMER_REAL, &timer, ptr::null_mut()) };
}

extern "C" fn leave(signal: libc::c_int) {
    let cause = match Signal::try_from(signal) {
        Ok(WATCHDOG) => c"DEL ran out of time",
        Ok(signal) if REQUESTS.contains(&signal) => c"DEL was told to stop by a signal",
        _ => c"DEL crashed",
    };
    let draft = DRAFT.load(Ordering::SeqCst).cast_const();
    let args = [c"cni-drain".as_ptr(), FILE_REPORT.as_ptr(), cause.as_ptr(), draft, ptr::null()];
    // SAFETY: each pointer is to a C string, and both lists end with null. These calls are
    // async-signal-safe.
    unsafe {
        if !draft.is_null() {
            // After a panic no handler has blocked them, and they would kill the fresh program.
            libc::sigprocmask(libc::SIG_BLOCK, SigSet::all().as_ref(), ptr::null_mut());
            libc::execve(c"/proc/self/exe".as_ptr(), args.as_ptr(), [ptr::null()].as_ptr());
        }
        libc::_exit(0)
    }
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
        let log = String::from_utf8_lossy(&guarded.stderr);
        assert!(log.contains("letting the pod go after a bug"));
    }
}
