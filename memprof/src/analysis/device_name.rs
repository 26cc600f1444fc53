//! How reports name a device: `gpu:0`, `gpu:?` or `cpu`.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::model::GpuIndex;

/// A device in the node's numbering.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceName {
    Gpu(GpuIndex),
    UnknownGpu,
    Cpu,
}

impl fmt::Display for DeviceName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gpu(index) => formatter.pad(&format!("gpu:{index}")),
            Self::UnknownGpu => formatter.pad("gpu:?"),
            Self::Cpu => formatter.pad("cpu"),
        }
    }
}

impl Serialize for DeviceName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
