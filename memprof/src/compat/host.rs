//! Former names in [`crate::host`].

#[deprecated = "renamed to `UsageByPid`"]
pub type Charges = crate::host::UsageByPid;
