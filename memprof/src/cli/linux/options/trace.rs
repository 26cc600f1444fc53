//! What to trace, with which probes, and where to record it.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::parse;
use crate::files::output::RecordingDestination;
use crate::model::Level;
use crate::session::{ProbeConfig, ProcessFilter, TargetQuery};

#[derive(Args)]
pub struct TargetOptions {
    /// Trace this process and its descendants; may be repeated [default: the whole node]
    #[arg(short, long, value_name = "PID", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Do not trace the descendants of --pid
    #[arg(long, requires = "pid")]
    no_children: bool,
    /// Trace only this job, by its Slurm job ID or torchrun run ID
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Trace only this container or pod, by a prefix of its ID or by the pod's name
    #[arg(long, value_name = "ID")]
    container: Option<String>,
    /// Trace only this user's processes, by name or UID
    #[arg(long, value_name = "USER")]
    user: Option<String>,
}

impl TargetOptions {
    pub fn query(self) -> TargetQuery {
        let Self { pid, no_children, job, container, user } = self;
        TargetQuery { pids: pid, no_children, filter: ProcessFilter { job, container, user } }
    }
}

#[derive(Args)]
pub struct ProbeOptions {
    /// How much to trace [default: tensor, or driver for the whole node and for diagnose]
    #[arg(short, long, value_parser = parse::level())]
    level: Option<Level>,
    /// Run only the eBPF collector as root, through sudo. The job and the output files stay yours
    #[arg(long)]
    sudo: bool,
    /// Size of each ring buffer for unread events. Raise it if events are lost
    #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = parse::ring_size)]
    ring_size: u32,
}

impl ProbeOptions {
    pub fn config(&self) -> ProbeConfig {
        ProbeConfig { level: self.level, sudo: self.sudo, ring_buffer_bytes: self.ring_size }
    }
}

#[derive(Args)]
pub struct RecordingOptions {
    /// Write the recording to this file [default: memprof-NAME-TIME.memprof]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Overwrite the output file if it exists
    #[arg(short, long)]
    force: bool,
    /// Time between samples of the memory counters, in seconds or with a unit
    #[arg(short, long, value_name = "TIME", default_value = "0.2", value_parser = parse::interval)]
    pub interval: Duration,
    /// Do not show the status line or the final report
    #[arg(short, long)]
    pub quiet: bool,
}

impl RecordingOptions {
    pub fn destination(&self) -> RecordingDestination<'_> {
        RecordingDestination { path: self.output.as_deref(), overwrite: self.force }
    }
}
