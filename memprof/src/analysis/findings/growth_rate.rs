//! How fast memory grows, and when that fills the device.

use super::finding::{Finding, Severity};
use super::growth::Growth;
use crate::analysis::device_view::DeviceView;
use crate::ledger::TimeSeries;
use crate::model::words::{counted, duration, size};

/// Growth that fills the device within a long training run, or within a day, is a warning.
const MAX_TURNS_LEFT: f64 = 200_000.0;
const MAX_SECONDS_LEFT: f64 = 86_400.0;
/// Growth that has already taken this much is a warning at any rate, on a card of any size.
pub const MIN_WARNING_BYTES: u64 = 32 << 20;

/// Samples fall anywhere in a step, so a rate by steps needs this many.
const MIN_COUNTER_STEPS: u32 = 10;

/// What one turn of the job's loop is. Its name is the JSON's `step_unit`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum TurnUnit {
    Step,
    /// Many steps, and an evaluation.
    Epoch,
    /// A turn that calls a model once.
    Pass,
    /// A turn that does nothing but allocate on one line.
    Allocation,
    Turn,
}

impl TurnUnit {
    /// The word with its article, alone, and in the plural.
    fn words(self) -> [&'static str; 3] {
        match self {
            Self::Step => ["a step", "step", "steps"],
            Self::Epoch => ["an epoch", "epoch", "epochs"],
            Self::Pass | Self::Allocation | Self::Turn => ["a turn", "turn", "turns"],
        }
    }

    pub fn noun(self) -> &'static str {
        self.words()[1]
    }
}

#[derive(Clone, Copy)]
pub struct GrowthRate {
    pub per_turn: Option<(f64, TurnUnit)>,
    pub per_second: f64,
}

impl GrowthRate {
    pub fn of_counter(growth: &Growth) -> Self {
        let steps = Some(growth.steps()).filter(|&it| it >= MIN_COUNTER_STEPS);
        let per_turn = steps.map(|it| (growth.fitted_bytes / f64::from(it), TurnUnit::Step));
        Self { per_turn, per_second: growth.bytes_per_second() }
    }

    /// The rate as text, such as `2.0 MiB a step`.
    pub fn describe(&self, view: &DeviceView) -> String {
        match self.per_turn {
            Some((bytes, unit)) => format!("{} {}", size(bytes.round() as u64), unit.words()[0]),
            None if !view.ledger.has_times() => {
                format!("{} a sample", size(self.per_second as u64))
            }
            None => format!("{} a minute", size((self.per_second * 60.0) as u64)),
        }
    }

    /// Adds the rate to `finding`, with when the device is full and the severity that follows.
    /// `scale` is the growth of all the device's leaks as a multiple of this one's.
    pub fn forecast(&self, mut finding: Finding, view: &DeviceView, scale: f64) -> Finding {
        let headroom =
            view.headroom().map(|it| it.saturating_sub(temporary_bytes(view)) as f64 / scale);
        let per_second = Some(self.per_second).filter(|_| view.ledger.has_times());
        let seconds_left = headroom.zip(per_second).map(|(headroom, rate)| headroom / rate);
        let turns_left =
            headroom.zip(self.per_turn).map(|(headroom, (bytes, it))| (headroom / bytes, it));
        let grown = (finding.wasted_bytes as f64 * scale) as u64;
        let fills_soon = match turns_left {
            Some((left, _)) => left <= MAX_TURNS_LEFT,
            None => seconds_left.is_some_and(|left| left <= MAX_SECONDS_LEFT),
        };
        finding.severity = match view.headroom() {
            Some(headroom) if headroom < grown => Severity::Critical,
            _ => Severity::warning_if(fills_soon || grown >= MIN_WARNING_BYTES),
        };
        if let Some(time) = seconds_left.map(duration).filter(|_| !view.has_run_out()) {
            let when = turns_left.map_or(time.clone(), |(left, unit)| {
                let [_, one, many] = unit.words();
                format!("{} ({time})", counted(left as u64, one, many))
            });
            finding.summary += &format!(" At that rate {} is full in about {when}.", view.name);
        }
        finding
            .with_evidence("bytes_per_step", self.per_turn.map(|it| it.0.round() as u64))
            .with_evidence("step_unit", self.per_turn.map(|it| <&str>::from(it.1)))
            .with_evidence("bytes_per_minute", per_second.map(|it| (it * 60.0).round() as u64))
            .with_evidence("steps_until_full", turns_left.map(|(left, _)| left as u64))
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
