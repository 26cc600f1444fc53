use std::time::Duration;

use nix::time::ClockId;
use serde::{Deserialize, Serialize};

use crate::model::Nanos;

/// The one clock of probes, perf records and samples: `CLOCK_MONOTONIC`, from a common origin.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Clock {
    origin: u64,
}

impl Clock {
    pub fn start() -> Self {
        Self { origin: monotonic() }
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
