//! The flags that say how full a GPU may get.

use anyhow::{Result, bail};
use clap::Args;

use super::parse;
use crate::model::Thresholds;

#[derive(Args)]
pub struct ThresholdOptions {
    /// Percent of a GPU, not counting idle caches, at which to warn [default: 80]
    #[arg(long, value_name = "PERCENT", value_parser = parse::thousandths)]
    warning_threshold: Option<u16>,
    /// Percent of a GPU, not counting idle caches, at which a warning is critical [default: 95]
    #[arg(long, value_name = "PERCENT", value_parser = parse::thousandths)]
    critical_threshold: Option<u16>,
    /// Alert when one process holds more than this on one device, in MiB or with a unit
    #[arg(long, value_name = "MIB", value_parser = parse::mebibytes)]
    pub threshold: Option<u64>,
}

impl ThresholdOptions {
    pub fn if_given(&self) -> Result<Option<Thresholds>> {
        let default = Thresholds::default();
        let (warning, critical) = match (self.warning_threshold, self.critical_threshold) {
            (None, None) if self.threshold.is_none() => return Ok(None),
            (Some(warning), Some(critical)) if warning > critical => {
                bail!("--warning-threshold is above --critical-threshold. Swap them")
            }
            (Some(warning), critical) => {
                (warning, critical.unwrap_or(default.critical.max(warning)))
            }
            (None, critical) => (
                default.warning.min(critical.unwrap_or(default.critical)),
                critical.unwrap_or(default.critical),
            ),
        };
        if warning < 10 {
            log::warn!(
                "the thresholds are percentages, so {} is not {}%",
                f64::from(warning) / 10.0,
                warning * 10
            );
        }
        Ok(Some(Thresholds { warning, critical, bytes: self.threshold }))
    }
}
