//! The agent's settings, as plain data.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::session::{AlertConfig, FlightRecorderConfig, HeapPolicy, ProbeConfig};

pub struct AgentConfig {
    pub listen: SocketAddr,
    /// Where the recordings and bundles go.
    pub directory: PathBuf,
    pub interval: Duration,
    /// How many processes get metrics of their own, largest first.
    pub max_processes: usize,
    pub probes: ProbeConfig,
    pub alerts: AlertConfig,
    /// A relative directory is under the agent's.
    pub flight_recorder: FlightRecorderConfig,
    pub heap: HeapPolicy,
    pub retention: RetentionConfig,
    /// `None` turns investigations off.
    pub investigation: Option<InvestigationConfig>,
}

/// The limits on all the agent's recordings together.
#[derive(Clone, Copy)]
pub struct RetentionConfig {
    pub max_bytes: u64,
    pub max_age: Duration,
}

#[derive(Clone, Copy)]
pub struct InvestigationConfig {
    pub duration: Duration,
    /// The minimum time between two investigations of one process.
    pub cooldown: Duration,
}
