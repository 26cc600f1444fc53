//! `memprof agent`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Args;

use super::options::{PipelineOptions, ProbeOptions, parse};
use crate::agent::{self, AgentConfig, InvestigationConfig, RetentionConfig};
use crate::session::HeapPolicy;

#[derive(Args)]
#[command(mut_arg("ring_size", |it| it.default_value("16MiB")))]
#[command(mut_arg("oom_flight_recorder", |it| it.help("Has no effect, as the agent always writes OOM bundles")))]
#[command(mut_arg("oom_dump_dir", |it| it.help("Directory for the OOM bundles, relative to --dir")))]
#[command(mut_arg("watchdog_signal", |it| it.hide(true)))]
pub struct Arguments {
    /// Address on which to serve /metrics, /healthz and /findings
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9477", value_parser = parse::address)]
    listen: SocketAddr,
    /// Directory for the recordings and OOM bundles
    #[arg(long, value_name = "DIR", default_value = "/var/lib/memprof")]
    dir: PathBuf,
    /// Time between samples of the memory counters, in seconds or with a unit
    #[arg(short, long, value_name = "TIME", default_value = "2", value_parser = parse::interval)]
    interval: Duration,
    /// Maximum number of processes with metrics of their own. The largest are chosen
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_processes: usize,
    #[command(flatten)]
    probes: ProbeOptions,
    #[command(flatten)]
    retention: RetentionOptions,
    #[command(flatten)]
    investigation: InvestigationOptions,
    #[command(flatten)]
    pipeline: PipelineOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Rolling recording")]
struct RetentionOptions {
    /// Maximum total size of the recordings. The oldest are deleted first
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = parse::size)]
    max_size: u64,
    /// Delete recordings that are older than this
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = parse::duration)]
    max_age: Duration,
}

#[derive(Args)]
#[command(next_help_heading = "Investigation")]
struct InvestigationOptions {
    /// When a process's memory keeps growing, trace it briefly at level tensor to find the line. This adds overhead to its job meanwhile
    #[arg(long)]
    investigate: bool,
    /// How long each investigation traces the process
    #[arg(long, value_name = "TIME", default_value = "10", value_parser = parse::duration)]
    investigate_duration: Duration,
    /// Minimum time between two investigations of the same process, by a trace or by reading its heap
    #[arg(long, value_name = "TIME", alias = "investigate-rest", default_value = "1h", value_parser = parse::duration)]
    investigate_cooldown: Duration,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { retention, investigation, pipeline, .. } = arguments;
    agent::run(AgentConfig {
        listen: arguments.listen,
        directory: arguments.dir,
        interval: arguments.interval,
        max_processes: arguments.max_processes,
        probes: arguments.probes.config(),
        alerts: pipeline.alerts.config()?,
        flight_recorder: pipeline.flight_recorder.config(),
        heap: pipeline
            .heap_policy(HeapPolicy::Agent { cooldown: investigation.investigate_cooldown }),
        retention: RetentionConfig { max_bytes: retention.max_size, max_age: retention.max_age },
        investigation: investigation.investigate.then_some(InvestigationConfig {
            duration: investigation.investigate_duration,
            cooldown: investigation.investigate_cooldown,
        }),
    })
}
