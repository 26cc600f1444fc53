//! How fast memory grows, and when that fills the device.

use super::finding::{Finding, Severity};
use super::growth::{Growth, MIN_RISES};
use crate::analysis::device_view::DeviceView;
use crate::analysis::units::seconds;
use crate::ledger::TimeSeries;
use crate::model::words::{counted, duration, size};

/// Growth that fills the device within this many iterations is a warning.
const MAX_ITERATIONS_LEFT: f64 = 200_000.0;
/// Where iterations are not counted, the limit is a time, and applies from a minimum growth.
const MAX_SECONDS_LEFT: f64 = 86_400.0;
const MIN_TIMED_GROWTH_BYTES: u64 = 16 << 20;
/// Growth that has already taken this share of the device is a warning at any rate.
const MIN_GROWN_SHARE: f64 = 0.01;

/// What counts as one iteration of the job's loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IterationUnit {
    Step,
    Pass,
    /// One allocation by the growing call site.
    Allocation,
}

impl IterationUnit {
    /// The singular is also the JSON's `step_unit`.
    fn singular_and_plural(self) -> (&'static str, &'static str) {
        match self {
            Self::Step => ("step", "steps"),
            Self::Pass => ("pass", "passes"),
            Self::Allocation => ("allocation", "allocations"),
        }
    }

    /// `None` if too few iterations passed to give a rate.
    fn bytes_per_iteration(self, growth: &Growth) -> Option<f64> {
        let (count, measured) = match self {
            Self::Step => (growth.steps().into(), growth.per_step),
            Self::Pass => (growth.passes().into(), None),
            Self::Allocation => (growth.values(), None),
        };
        (count >= MIN_RISES as u64)
            .then(|| measured.unwrap_or(growth.bytes() as f64 / count as f64))
    }
}

#[derive(Clone, Copy)]
pub struct GrowthRate {
    per_iteration: Option<(f64, IterationUnit)>,
    per_second: f64,
}

impl GrowthRate {
    /// The rate of a counter, whose trend does not count allocations.
    pub fn of_counter(growth: &Growth) -> Self {
        Self::new(growth, &[IterationUnit::Step, IterationUnit::Pass])
    }

    /// The rate of a call site. One outside the model is better measured by its own allocations
    /// than by passes, because equal layers in a row count as several passes.
    pub fn of_site(growth: &Growth, is_in_pass: bool) -> Self {
        use IterationUnit::{Allocation, Pass, Step};
        Self::new(growth, if is_in_pass { &[Step, Pass, Allocation] } else { &[Step, Allocation] })
    }

    /// Takes the first of `units` that gives a rate.
    fn new(growth: &Growth, units: &[IterationUnit]) -> Self {
        let elapsed = growth.to.at.time.saturating_sub(growth.from.at.time).max(1);
        Self {
            per_iteration: units.iter().find_map(|&it| Some((it.bytes_per_iteration(growth)?, it))),
            per_second: growth.bytes() as f64 / seconds(elapsed),
        }
    }

    /// The rate as text, such as `2.0 MiB a step`.
    pub fn describe(&self) -> String {
        let (bytes, period) = match self.per_iteration {
            Some((bytes, IterationUnit::Step)) => (bytes, "a step"),
            Some((bytes, IterationUnit::Pass)) => (bytes, "a pass"),
            Some((bytes, IterationUnit::Allocation)) => (bytes, "each time it runs"),
            None => (self.per_second * 60.0, "a minute"),
        };
        format!("{} {period}", size(bytes as u64))
    }

    /// Adds the rate to `finding`, with when the device is full and the severity that follows.
    /// `scale` is the growth of all the leaking sites as a multiple of this one's.
    pub fn forecast(&self, mut finding: Finding, view: &DeviceView, scale: f64) -> Finding {
        let headroom =
            view.headroom().map(|it| it.saturating_sub(temporary_bytes(view)) as f64 / scale);
        let seconds_left = headroom.map(|headroom| headroom / self.per_second);
        let iterations_left =
            headroom.zip(self.per_iteration).map(|(headroom, (bytes, it))| (headroom / bytes, it));
        let grown = (finding.wasted_bytes as f64 * scale) as u64;
        let fills_soon = match iterations_left {
            Some((left, _)) => left <= MAX_ITERATIONS_LEFT,
            None => {
                grown >= MIN_TIMED_GROWTH_BYTES
                    && seconds_left.is_some_and(|left| left <= MAX_SECONDS_LEFT)
            }
        };
        finding.severity = match view.headroom() {
            Some(headroom) if headroom < grown => Severity::Critical,
            _ => Severity::warning_if(fills_soon || view.share(grown) >= MIN_GROWN_SHARE),
        };
        if let Some(time) = seconds_left.map(duration) {
            let when = iterations_left.map_or(time.clone(), |(left, unit)| {
                let (one, many) = unit.singular_and_plural();
                format!("{} ({time})", counted(left as u64, one, many))
            });
            finding.summary += &format!(" At that rate {} is full in about {when}.", view.name);
        }
        finding
            .with_evidence("bytes_per_step", self.per_iteration.map(|(bytes, _)| bytes as u64))
            .with_evidence("step_unit", self.per_iteration.map(|it| it.1.singular_and_plural().0))
            .with_evidence("bytes_per_minute", (self.per_second * 60.0) as u64)
            .with_evidence("steps_until_full", iterations_left.map(|(left, _)| left as u64))
            .with_evidence("seconds_until_full", seconds_left)
    }
}

/// What a step needs for a moment, above where the job ended. It fails when that no longer fits.
fn temporary_bytes(view: &DeviceView) -> u64 {
    let end = view.ledger.end_of(view.process);
    let last_tenth = end - (end - view.process.first_seen) / 10;
    let above_end = |it: &TimeSeries| it.highest_since(last_tenth)?.checked_sub(it.current()?);
    view.allocated_bytes().series().and_then(above_end).unwrap_or(0)
}
