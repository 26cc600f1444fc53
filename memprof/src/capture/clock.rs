//! The clock that timestamps every event.

use std::time::Duration;

use nix::time::ClockId;
use serde::{Deserialize, Serialize};

use crate::model::{Nanos, ProcessId};

/// The one clock of probes, perf records and samples: `CLOCK_MONOTONIC`, from a common origin.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Clock {
    origin: u64,
    /// The origin in clock ticks since boot, the unit of a process's start time.
    ticks: u64,
}

impl Clock {
    pub fn start() -> Self {
        let origin = monotonic();
        Self { origin, ticks: ticks_since_boot(origin) }
    }

    /// Whether `process` started before this clock did.
    pub fn is_younger_than(self, process: ProcessId) -> bool {
        process.start() <= self.ticks
    }

    pub fn now(self) -> Nanos {
        self.since_origin(monotonic())
    }

    pub fn since_origin(self, monotonic: u64) -> Nanos {
        monotonic.saturating_sub(self.origin)
    }
}

pub fn monotonic() -> u64 {
    let now = ClockId::CLOCK_MONOTONIC.now().expect("Linux has a monotonic clock");
    Duration::from(now).as_nanos() as u64
}

/// A recent monotonic time on the clock of processes' start times, which also counts a suspend.
pub fn ticks_since_boot(time: u64) -> u64 {
    let age = Duration::from_nanos(monotonic().saturating_sub(time));
    let since_boot = ClockId::CLOCK_BOOTTIME.now().map(Duration::from).unwrap_or_default();
    since_boot.saturating_sub(age).as_millis() as u64 * procfs::ticks_per_second() / 1000
}

/// The wall clock's maximum error, in nanoseconds. `None` if the clock is not synchronized.
pub fn wall_clock_error() -> Option<u64> {
    // SAFETY: zeros are a valid `timex`, with which the call only reads.
    let (state, timex) = unsafe {
        let mut timex: libc::timex = std::mem::zeroed();
        (libc::adjtimex(&raw mut timex), timex)
    };
    (state >= 0 && state != libc::TIME_ERROR)
        .then(|| timex.maxerror.unsigned_abs().saturating_mul(1000))
}
