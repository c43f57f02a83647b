//! Reads the fields of a socket or a task that no helper exposes.

use core::ffi::c_void;

use aya_ebpf::{
    Global,
    helpers::{bpf_get_current_task_btf, bpf_jiffies64, bpf_skc_to_tcp_sock},
};

// See `drain_ebpf::KERNEL_FIELDS`. All stay 0 on a kernel without BTF.
#[unsafe(no_mangle)]
static SK_SHUTDOWN: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static SK_CGROUP: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static SK_NET: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static SK_ERROR: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static TCP_LAST_SEGMENT: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static TCP_WRITE_SEQ: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static TCP_LAST_SENT: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static NET_COOKIE: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static CGROUP_NODE: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static NODE_ID: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static TASK_FLAGS: Global<u32> = Global::new(0);

const BOTH_DIRECTIONS: u8 = 3;
const PF_EXITING: u32 = 4;

/// A pointer to a kernel struct whose type the verifier knows.
#[derive(Clone, Copy)]
struct Typed(*const u8);

impl Typed {
    #[inline(always)]
    fn read<T>(self, offset: &Global<u32>) -> T {
        // SAFETY: the verifier checks the offset and size against the kernel's BTF, and a load
        // that faults gives zero.
        unsafe { self.0.add(offset.load() as usize).cast::<T>().read_volatile() }
    }

    #[inline(always)]
    fn follow(self, offset: &Global<u32>) -> Self {
        Self(self.read(offset))
    }
}

/// A `struct tcp_sock`.
#[derive(Clone, Copy)]
pub struct TcpSock(Typed);

impl TcpSock {
    /// Without offsets this gives `None`, and the verifier drops the caller's reads as dead code.
    #[inline(always)]
    pub fn new(socket: *mut c_void) -> Option<Self> {
        if SK_SHUTDOWN.load() == 0 || socket.is_null() {
            return None;
        }
        // SAFETY: the verifier checks that the argument is a socket.
        let tcp = unsafe { bpf_skc_to_tcp_sock(socket) };
        (!tcp.is_null()).then_some(Self(Typed(tcp.cast())))
    }

    /// Whether it is shut down for both reading and writing, as `close` leaves it.
    #[inline(always)]
    pub fn is_closed(self) -> bool {
        self.0.read::<u8>(&SK_SHUTDOWN) & BOTH_DIRECTIONS == BOTH_DIRECTIONS
    }

    /// While it is being closed: whether that is because its process has exited.
    #[inline(always)]
    pub fn is_closed_by_exit(self) -> bool {
        // SAFETY: the helper takes no arguments.
        let task = Typed(unsafe { bpf_get_current_task_btf() }.cast());
        task.read::<u32>(&TASK_FLAGS) & PF_EXITING != 0
    }

    /// Whether it was reset or has timed out.
    #[inline(always)]
    pub fn has_error(self) -> bool {
        self.0.read::<i32>(&SK_ERROR) != 0
    }

    /// The sequence number at which the peer's last segment began.
    #[inline(always)]
    pub fn last_segment_seq(self) -> u32 {
        self.0.read(&TCP_LAST_SEGMENT)
    }

    /// The sequence number after all that was written, the FIN included.
    #[inline(always)]
    pub fn write_seq(self) -> u32 {
        self.0.read(&TCP_WRITE_SEQ)
    }

    #[inline(always)]
    pub fn jiffies_since_data_sent(self) -> u32 {
        // SAFETY: the helper takes no arguments.
        (unsafe { bpf_jiffies64() } as u32).wrapping_sub(self.0.read(&TCP_LAST_SENT))
    }

    #[inline(always)]
    pub fn netns_cookie(self) -> u64 {
        self.0.follow(&SK_NET).read(&NET_COOKIE)
    }

    /// `sock_ops` has no helper for this on Linux 6.1.
    #[inline(always)]
    pub fn cgroup_id(self) -> u64 {
        self.0.follow(&SK_CGROUP).follow(&CGROUP_NODE).read(&NODE_ID)
    }
}
