//! Former names in [`crate::model`].

#[deprecated = "renamed to `GpuSnapshot`"]
pub type Card = crate::model::GpuSnapshot;

#[deprecated = "renamed to `PoolReadError`"]
pub use crate::model::PoolReadError as Obstacle;

#[deprecated = "renamed to `PeakStat`"]
pub type Peaked = crate::model::PeakStat;

#[deprecated = "renamed to `TableReason`"]
pub use crate::model::TableReason as Purpose;

#[deprecated = "renamed to `SessionInfo`"]
pub type Session = crate::model::SessionInfo;

#[deprecated = "renamed to `GpuProcess`"]
pub type Tenant = crate::model::GpuProcess;

impl crate::model::Frame {
    #[deprecated = "renamed to `location`"]
    pub fn place(&self) -> String {
        self.location()
    }
}
