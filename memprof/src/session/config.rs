//! The settings of a live trace, as plain data.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use nix::sys::signal::Signal;

use super::selection::TargetSelection;
use crate::capture::{self, Features, Target};
use crate::host::process;
use crate::model::{Level, Thresholds};

#[derive(Clone, Debug)]
pub struct SessionConfig {
    pub target: Target,
    /// The command line of each of the target's roots.
    pub commands: Vec<Vec<String>>,
    /// The level if `probes` names none. Where it cannot be had, the session records counters.
    pub default_level: Level,
    pub probes: ProbeConfig,
    /// `None` for processes that will not load the preloaded library.
    pub capture: Option<CaptureMethod>,
    pub pipeline: PipelineConfig,
    /// The time between samples of the counters.
    pub interval: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureMethod {
    /// The preloaded library for PyTorch's hooks, and eBPF for all else if it can be had.
    Auto,
    Ebpf,
    Preload,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProbeConfig {
    /// A level that is named here is required: the session fails without it.
    pub level: Option<Level>,
    /// Whether to start the collector through sudo.
    pub sudo: bool,
    pub ring_buffer_bytes: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PipelineConfig {
    pub alerts: AlertConfig,
    /// `None` turns the flight recorder off.
    pub flight_recorder: Option<FlightRecorderConfig>,
    /// Whether to record commands without their arguments, and paths without their dict keys.
    pub redact_commands: bool,
    pub heap: HeapPolicy,
}

/// When a process's heap is walked. All but the first walk it at an OOM and when it grows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HeapPolicy {
    Never,
    /// Also at the start, once the job's loop has begun, and at the end.
    #[default]
    Trace,
    /// Also when the handler asks.
    OnDemand,
    /// Walks are smaller, and a process's growth is looked into once in `cooldown`.
    Agent {
        cooldown: Duration,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AlertConfig {
    pub thresholds: Thresholds,
    /// A shell command to run at each alert.
    pub on_alert: Option<String>,
    pub watchdog: bool,
    pub watchdog_signal: Option<Signal>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FlightRecorderConfig {
    pub directory: PathBuf,
    /// How many recent events a bundle holds.
    pub max_events: usize,
    pub max_bundles: u32,
    /// The limit on all bundles together. The newest is kept even if it is larger.
    pub max_total_bytes: u64,
}

impl SessionConfig {
    /// For processes that are already running, or the whole node.
    pub fn attach_to(
        selection: &TargetSelection,
        probes: ProbeConfig,
        pipeline: PipelineConfig,
        interval: Duration,
    ) -> Result<Self> {
        let roots = selection.target.roots();
        ensure!(
            pipeline.alerts.watchdog_signal.is_none() || !roots.is_empty(),
            "--watchdog-signal would reach any process on the node. Name the job with --pid"
        );
        Ok(Self {
            target: selection.target.clone(),
            commands: roots.iter().map(|root| process::command(root.pid())).collect(),
            default_level: match selection.target {
                Target::Node => Level::Driver,
                _ => Level::Tensor,
            },
            probes,
            capture: None,
            pipeline,
            interval,
        })
    }
}

impl PipelineConfig {
    /// For a session that writes no recording or report, so that only a bundle can show holders.
    pub fn with_walks_for_bundles(self) -> Self {
        let is_wanted = self.heap != HeapPolicy::Never && self.flight_recorder.is_some();
        Self { heap: if is_wanted { HeapPolicy::OnDemand } else { HeapPolicy::Never }, ..self }
    }
}

impl Default for ProbeConfig {
    fn default() -> Self {
        Self { level: None, sudo: false, ring_buffer_bytes: 32 << 20 }
    }
}

impl ProbeConfig {
    pub fn at(level: Level) -> Self {
        Self { level: Some(level), ..Self::default() }
    }

    /// `level` if this process may attach probes, or else `counters`, with no warning.
    pub fn at_most(level: Level) -> Self {
        let is_available = level == Level::Counters || capture::check_probes().is_ok();
        Self::at(if is_available { level } else { Level::Counters })
    }
}

impl Default for FlightRecorderConfig {
    fn default() -> Self {
        Self {
            directory: "oom_dumps".into(),
            max_events: 10_000,
            max_bundles: 5,
            max_total_bytes: 256 << 20,
        }
    }
}

/// `MEMPROF_DISABLE` turns kernel features off, so that memprof acts as on an older kernel.
pub(super) fn kernel_features() -> Result<Features> {
    features_without(&std::env::var("MEMPROF_DISABLE").unwrap_or_default())
}

fn features_without(names: &str) -> Result<Features> {
    let mut features = Features { multi_links: true, return_probes: true };
    for name in names.split(',').map(str::trim) {
        match name {
            "uprobe_multi" => features.multi_links = false,
            "uretprobe" => features.return_probes = false,
            "" => {}
            _ => bail!(
                "MEMPROF_DISABLE names '{name}'. It takes uprobe_multi, uretprobe, or both with a comma"
            ),
        }
    }
    Ok(features)
}

#[cfg(test)]
mod tests {
    use super::super::selection::TargetQuery;
    use super::*;

    #[test]
    fn each_kernel_feature_can_be_turned_off_by_name() {
        let flags = |names| features_without(names).map(|it| [it.multi_links, it.return_probes]);
        assert_eq!(flags("").unwrap(), [true, true]);
        assert_eq!(flags("uretprobe").unwrap(), [true, false]);
        assert_eq!(flags("uprobe_multi, uretprobe").unwrap(), [false, false]);
        assert!(flags("kprobe").unwrap_err().to_string().contains("'kprobe'"));
    }

    #[test]
    fn the_watchdog_may_signal_only_named_processes() {
        let alerts = AlertConfig { watchdog_signal: Some(Signal::SIGUSR1), ..<_>::default() };
        let attach_to = |query: TargetQuery| {
            let pipeline = PipelineConfig { alerts: alerts.clone(), ..<_>::default() };
            SessionConfig::attach_to(&query.resolve()?, <_>::default(), pipeline, Duration::MAX)
        };
        assert!(attach_to(TargetQuery::default()).unwrap_err().to_string().contains("--pid"));
        let config = attach_to(TargetQuery::single(std::process::id())).unwrap();
        assert_eq!(config.default_level, Level::Tensor);
    }
}
