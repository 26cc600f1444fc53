//! Detects that a process has lost its parent, and whether it is idle.

use std::time::{Duration, Instant};

use crate::model::Fact;

/// A process is idle if it ran for under a twentieth of a window at least this long.
const IDLE_WINDOW: Duration = Duration::from_millis(300);
const IDLE_CPU_DIVISOR: u32 = 20;

#[derive(Clone, Copy)]
pub struct CpuActivity {
    /// The CPU time that the process has used since it started.
    pub time: Duration,
    pub is_on_cpu: bool,
}

#[derive(Default)]
pub struct OrphanDetector {
    last_parent: Option<u32>,
    is_orphan: bool,
    is_idle: bool,
    /// When the current window began, and the CPU time by then.
    window: Option<(Instant, Duration)>,
    reported_idle: Option<bool>,
}

impl OrphanDetector {
    /// The next update reports the process, whatever its parent.
    pub fn mark_orphan(&mut self) {
        self.is_orphan = true;
    }

    /// Returns a fact when the process is orphaned, and each time that an orphan starts or stops
    /// working. `was_adopted` decides at the first call, when no earlier parent is known.
    pub fn update(
        &mut self,
        parent: u32,
        was_adopted: impl FnOnce() -> bool,
        cpu: CpuActivity,
        now: Instant,
    ) -> Option<Fact> {
        self.is_orphan |=
            self.last_parent.replace(parent).map_or_else(was_adopted, |last| last != parent);
        if self.window.is_none_or(|(start, _)| now - start >= IDLE_WINDOW) {
            self.is_idle = self.window.map_or(!cpu.is_on_cpu, |(start, before)| {
                cpu.time.saturating_sub(before) * IDLE_CPU_DIVISOR < now - start
            });
            self.window = Some((now, cpu.time));
        }
        let is_idle = self.is_idle;
        (self.is_orphan && self.reported_idle.replace(is_idle) != Some(is_idle))
            .then_some(Fact::Orphan { is_idle })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Option<Fact> = Some(Fact::Orphan { is_idle: true });
    const BUSY: Option<Fact> = Some(Fact::Orphan { is_idle: false });

    /// The fact for each reading: its time, the parent's PID, and the CPU time, in milliseconds.
    fn facts<const N: usize>(
        was_adopted: bool,
        readings: [(u64, u32, u64); N],
    ) -> [Option<Fact>; N] {
        let (mut detector, start) = (OrphanDetector::default(), Instant::now());
        readings.map(|(millis, parent, cpu_millis)| {
            let cpu = CpuActivity { time: Duration::from_millis(cpu_millis), is_on_cpu: false };
            detector.update(parent, || was_adopted, cpu, start + Duration::from_millis(millis))
        })
    }

    #[test]
    fn a_change_of_parent_is_reported_once() {
        let readings = [(0, 40, 0), (1000, 40, 900), (2000, 1, 1800), (3000, 1, 2700)];
        assert_eq!(facts(false, readings), [None, None, BUSY, None]);
    }

    #[test]
    fn an_orphan_is_idle_below_five_percent_of_a_cpu() {
        let readings = [(0, 1, 0), (1000, 1, 50), (2000, 1, 99)];
        assert_eq!(facts(true, readings), [IDLE, BUSY, IDLE]);
    }

    #[test]
    fn a_window_that_is_too_short_changes_nothing() {
        let readings = [(0, 1, 0), (299, 1, 299), (300, 1, 300)];
        assert_eq!(facts(true, readings), [IDLE, None, BUSY]);
    }
}
