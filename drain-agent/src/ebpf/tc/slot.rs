//! The place of each of our tc programs on a pod's interface.

use aya::programs::TcAttachType::{self, Egress, Ingress};

pub struct Slot {
    /// The program's name, by which any later agent finds it.
    pub name: &'static str,
    pub direction: TcAttachType,
    pub position: Position,
    /// On a qdisc, the priority stands in for the position.
    pub priority: u16,
    pub handle: u16,
}

/// Most go at the front, because a program that accepts a packet hides it from those behind it.
#[derive(Clone, Copy)]
pub enum Position {
    First,
    /// Straight after that program, and first if there is none.
    After(&'static Slot),
    Last,
}

const fn slot(
    name: &'static str,
    direction: TcAttachType,
    position: Position,
    priority: u16,
    handle: u16,
) -> Slot {
    Slot { name, direction, position, priority, handle }
}

// The shifter is next to the wire, so that the others see the socket's own sequence numbers.
pub const SHIFT_IN: Slot = slot("drain_shift_in", Ingress, Position::First, 6, 9756);
pub const GATE_IN: Slot = slot("drain_gate_in", Ingress, Position::After(&SHIFT_IN), 7, 9754);
pub const SHIELD: Slot = slot("drain_shield", Ingress, Position::After(&SHIFT_IN), 8, 9758);

pub const GATE_OUT: Slot = slot("drain_gate_out", Egress, Position::First, 7, 9755);
pub const SHIFT_OUT: Slot = slot("drain_shift_out", Egress, Position::After(&GATE_OUT), 8, 9757);
// Last, so that it never comes between the two above.
pub const REFUSALS: Slot = slot("drain_refusals", Egress, Position::Last, 9, 9759);
