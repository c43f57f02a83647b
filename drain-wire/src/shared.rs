//! The cells of a map value. Programs on several CPUs use one value at once, so none may have a
//! `&mut` to it.

use core::cell::UnsafeCell;
#[cfg(target_arch = "bpf")]
use core::intrinsics::{AtomicOrdering, atomic_cxchg, atomic_xadd, atomic_xchg};

use zerocopy::{FromBytes, IntoBytes};

/// An integer that is loaded and stored in one instruction each time, as by the kernel's
/// `READ_ONCE` and `WRITE_ONCE`. The BPF target has no atomic type of under 64 bits.
#[repr(transparent)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Shared<T>(UnsafeCell<T>);

impl<T: Copy> Shared<T> {
    #[inline(always)]
    pub fn get(&self) -> T {
        // SAFETY: no reference to the inside is ever made, and the cell is not `Sync`.
        unsafe { self.0.get().read_volatile() }
    }

    #[inline(always)]
    pub fn set(&self, value: T) {
        // SAFETY: as in `get`.
        unsafe { self.0.get().write_volatile(value) }
    }
}

/// The same value, of which the compiler no longer knows anything.
#[inline(always)]
pub fn opaque<T: Copy>(value: T) -> T {
    Shared(UnsafeCell::new(value)).get()
}

impl Shared<u32> {
    /// For a cell that only one CPU changes at a time. It wraps.
    #[inline(always)]
    pub fn advance(&self, amount: u32) {
        self.set(self.get().wrapping_add(amount));
    }

    /// Sets it to `new` unless another CPU has changed it from `old`, and says whether it did.
    #[inline(always)]
    pub fn replace(&self, old: u32, new: u32) -> bool {
        #[cfg(not(target_arch = "bpf"))]
        return (self.get() == old).then(|| self.set(new)).is_some();
        #[cfg(target_arch = "bpf")]
        // SAFETY: the pointer is a cell's own.
        unsafe {
            atomic_cxchg::<u32, { AtomicOrdering::AcqRel }, { AtomicOrdering::Acquire }>(
                self.0.get(),
                old,
                new,
            )
            .1
        }
    }
}

#[repr(transparent)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Flag(Shared<u8>);

impl Flag {
    #[inline(always)]
    pub fn get(&self) -> bool {
        self.0.get() != 0
    }

    #[inline(always)]
    pub fn set(&self, value: bool) {
        self.0.set(value.into());
    }
}

/// A count that loses nothing when two CPUs add to it at once.
#[repr(transparent)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct Counter(Shared<u64>);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.get()
    }

    #[inline(always)]
    pub fn reset(&self) {
        self.0.set(0);
    }

    #[inline(always)]
    pub fn increment(&self) {
        self.add(1);
    }

    #[inline(always)]
    pub fn add(&self, amount: u64) {
        #[cfg(not(target_arch = "bpf"))]
        self.0.set(self.get().wrapping_add(amount));
        #[cfg(target_arch = "bpf")]
        // SAFETY: the pointer is a cell's own.
        unsafe {
            atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(self.0.0.get(), amount)
        };
    }
}

/// A lock that nobody waits for, as a program may not.
#[repr(transparent)]
#[derive(Debug, Default, FromBytes, IntoBytes)]
pub struct TryLock(Shared<u32>);

impl TryLock {
    /// `None` if another CPU has the lock.
    #[inline(always)]
    pub fn with<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        if self.swap(1) != 0 {
            return None;
        }
        let result = work();
        self.swap(0);
        Some(result)
    }

    #[cfg(not(target_arch = "bpf"))]
    fn swap(&self, value: u32) -> u32 {
        let old = self.0.get();
        self.0.set(value);
        old
    }

    #[cfg(target_arch = "bpf")]
    #[inline(always)]
    fn swap(&self, value: u32) -> u32 {
        // SAFETY: the pointer is a cell's own.
        unsafe { atomic_xchg::<u32, { AtomicOrdering::AcqRel }>(self.0.0.get(), value) }
    }
}
