//! Former names in [`crate::analysis`].

#[deprecated = "renamed to `GpuBreakdown`"]
pub type CardLedger = crate::analysis::GpuBreakdown;

#[deprecated = "renamed to `HighWaterMarks`"]
pub type Highs = crate::analysis::HighWaterMarks;

#[deprecated = "renamed to `DeviceTotals`"]
pub type Outline<'a> = crate::analysis::DeviceTotals<'a>;

#[deprecated = "renamed to `Distribution`"]
pub type Spread = crate::analysis::Distribution;

#[deprecated = "renamed to `PlotData`"]
pub type Story = crate::analysis::PlotData;

#[deprecated = "renamed to `AllocationStats`"]
pub type Turnover = crate::analysis::AllocationStats;

impl crate::analysis::Summary {
    #[doc(hidden)]
    #[deprecated = "renamed to `finish`"]
    pub fn conclude(&mut self) {
        self.finish();
    }
}

impl crate::analysis::PlotData {
    #[doc(hidden)]
    #[deprecated = "renamed to `finish`"]
    pub fn conclude(&mut self) {
        self.finish();
    }
}

impl crate::analysis::DeviceTotals<'_> {
    #[doc(hidden)]
    #[deprecated = "renamed to `oom_count`"]
    pub fn failures(&self) -> u64 {
        self.oom_count()
    }
}
