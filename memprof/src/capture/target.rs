//! Which processes a capture covers.

use serde::{Deserialize, Serialize};

use crate::model::ProcessId;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Target {
    Node,
    Processes {
        roots: Vec<ProcessId>,
        children: bool,
    },
    /// A child of memprof that has yet to exec, and all its descendants.
    Command {
        process: ProcessId,
        hold: bool,
    },
}

impl Target {
    /// The processes that the user named.
    pub fn roots(&self) -> &[ProcessId] {
        match self {
            Self::Node => &[],
            Self::Processes { roots, .. } => roots,
            Self::Command { process, .. } => std::slice::from_ref(process),
        }
    }

    pub(super) fn includes_children(&self) -> bool {
        !matches!(self, Self::Processes { children: false, .. })
    }
}
