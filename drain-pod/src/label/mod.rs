//! The label by which a namespace or a pod asks for the gate, and what it does to a pod.

mod added;
mod exemption;
mod mode;
mod original;
mod reason;
mod rules;
mod settings;

pub use self::{
    mode::{KEY, Label, Mode},
    original::{CHANGES, undo},
    reason::Reason,
    rules::LabelRules,
    settings::{CONTAINERS, FOLLOW, LONGEST_QUERY, PARAMETERS, named_containers, typed_query},
};
