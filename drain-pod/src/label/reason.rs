//! Why the label leaves a pod alone.

use std::fmt;

use super::{
    mode::{KEY, Label},
    settings::CONTAINERS,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    NoLabel,
    /// It is `off`, or mistyped.
    NotOn(Label),
    HostNetwork,
    Windows,
    Static,
    OptedOut,
    DeclaresGatePort,
    RuntimeClass,
    Mesh,
    ConfiguresItsNetwork,
    VirtualNode,
    SecurityGroup,
    OurOwn,
    NoGracePeriod,
    Applied,
    NoSuchContainer(String),
    /// With the kind of its owner.
    ReplacementWaits(String),
    OwnHooks,
    HooksDiffer,
    SleepIsKept,
    MayHaveNoAgent,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoLabel => return write!(f, "neither it nor its namespace has the label {KEY}"),
            Self::NotOn(label) => return f.write_str(&label.mistake(true).unwrap_or_else(|| format!("{label} is off"))),
            Self::NoSuchContainer(name) => return write!(f, "{CONTAINERS} names {name:?}, which is not one of its containers"),
            Self::ReplacementWaits(kind) => return write!(f, "its {kind} may start the next pod only when this one has gone; to add a wait all the same, give the pod itself the label {KEY}"),
            Self::HooksDiffer => return write!(f, "its containers' hooks differ, which sets the order in which they stop; if that does not matter, name those to gate in {CONTAINERS}"),
            Self::HostNetwork => "it is on the host's network",
            Self::Windows => "it is a Windows pod",
            Self::Static => "it is a static pod",
            Self::OptedOut => "it has opted out",
            Self::DeclaresGatePort => "it declares the gate's port",
            Self::RuntimeClass => "its runtime class is not in gate.runtimeClasses",
            Self::Mesh => "it has or asks for a mesh sidecar",
            Self::ConfiguresItsNetwork => "an init container has NET_ADMIN or is privileged, and may redirect the hook",
            Self::VirtualNode => "it may run on Fargate or a virtual node, which has no agent",
            Self::SecurityGroup => "it has a security group, which may drop the hook",
            Self::OurOwn => "it is one of cni-drain's own",
            Self::NoGracePeriod => "its grace period is 0, so no hook runs",
            Self::Applied => "the pod itself is applied from a manifest, and the next apply would be refused",
            Self::OwnHooks => "each container has a hook of its own that is more than a sleep",
            Self::SleepIsKept => "it has a sleep, which only replace-sleep replaces",
            Self::MayHaveNoAgent => "it does not select the chart's nodes, so its sleep may be all that it has",
        })
    }
}
