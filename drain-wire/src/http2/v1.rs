//! A connection's state as version 0.3.0 stored it. Each part's `take_over` converts it.

use zerocopy::{FromBytes, IntoBytes};

use crate::{
    payload::Window,
    shared::{Flag, Shared},
};

#[repr(C)]
#[derive(FromBytes, IntoBytes)]
pub struct Http2StateV1 {
    pub(super) client: ReaderV1,
    pub(super) server: ReaderV1,
    pub(super) netns_cookie: Shared<u64>,
    pub(super) source: Shared<u64>,
    pub(super) began_ns: Shared<u64>,
    pub(super) turn_ns: Shared<u64>,
    pub(super) told_ns: Shared<u64>,
    pub(super) responses_end: Shared<u64>,
    pub(super) streams: StreamsV1,
    pub(super) newest_missed: Shared<u32>,
    pub(super) has_preface: Flag,
    pub(super) has_ignored_goaway: Flag,
    pub(super) fails_calls_at_goaway: Flag,
    unused: [Shared<u8>; 9],
}

const _: () = assert!(size_of::<Http2StateV1>() == 1280);

#[repr(C)]
#[derive(FromBytes, IntoBytes)]
pub struct ReaderV1 {
    pub window: Window<8>,
    pub position: Shared<u64>,
    pub first: Shared<u32>,
    pub left: Shared<u32>,
    lock: Shared<u32>,
    pub phase: Shared<u8>,
    pub taken: Shared<u8>,
    padding: [Shared<u8>; 2],
}

#[repr(C)]
#[derive(FromBytes, IntoBytes)]
pub struct StreamsV1 {
    /// A stream or 0; and twice the stream whose response has begun, plus one if that has ended.
    pub slots: [[Shared<u32>; 2]; 128],
    pub newest: Shared<u32>,
    pub farthest: Shared<u32>,
    pub refused_from: Shared<u32>,
    pub is_lost: Flag,
    padding: [Shared<u8>; 3],
}
