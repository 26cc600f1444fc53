//! Former names in [`crate::host`].

#[deprecated = "renamed to `UsageByPid`"]
pub type Charges = crate::host::UsageByPid;

#[deprecated = "moved to `model::GpuMemory`"]
pub type GpuMemory = crate::model::GpuMemory;

#[deprecated = "moved to `model::HostMemory`"]
pub type HostMemory = crate::model::HostMemory;

#[deprecated = "moved to `model::CounterSource`"]
pub type Source = crate::model::CounterSource;

#[deprecated = "moved to `model::HostInfo`"]
pub type System = crate::model::HostInfo;
