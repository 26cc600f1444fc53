//! `diagnose`, of all three programs.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Args;

use super::options::{ProbeOptions, TargetOptions, parse};
use crate::capture;
use crate::files::output;
use crate::model::Level;
use crate::session::diagnose::{self, DiagnoseConfig, Diagnosis, Status, Tool};
use crate::session::node;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    target: TargetOptions,
    /// Check only this device: 0, gpu:0, a UUID or cpu
    #[arg(long, value_name = "DEVICE")]
    device: Option<String>,
    /// How long to trace, in seconds or with a unit; 0 takes one snapshot
    #[arg(short, long, value_name = "TIME", default_value = "5", value_parser = parse::duration_or_zero)]
    duration: Duration,
    /// Time between samples of the memory counters, in seconds or with a unit
    #[arg(short, long, value_name = "TIME", default_value = "0.5", value_parser = parse::interval)]
    interval: Duration,
    /// Path of the new bundle, or an existing directory to create it in [default: .]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    #[command(flatten)]
    probes: ProbeOptions,
}

pub fn run(arguments: Arguments, tool: Tool) -> Result<ExitCode> {
    let Arguments { target, mut device, duration, interval, output, probes } = arguments;
    let mut probes = probes.config();
    if tool != Tool::Memprof {
        device = node::device_or_host(device.as_deref()).map(str::to_owned);
        // gpu-memory-profiler needed no root, so its commands fall back to counters silently.
        if probes.level.is_none() && !probes.sudo && capture::check_probes().is_err() {
            probes.level = Some(Level::Counters);
        }
    }
    let target = target.query();
    let config = DiagnoseConfig { tool, target, device, duration, interval, output, probes };
    let Diagnosis { bundle, status, risks, missing_events } = diagnose::run(&config)
        .inspect_err(|_| drop(output::print(Status::Failed.line() + "\n")))?;

    let findings = match status {
        Status::Ok => "no memory risk detected".into(),
        Status::Failed if let Some(cause) = missing_events => format!("a risk cannot be ruled out, as {cause}"),
        Status::Failed => "nothing could be measured. This node has no GPU counters (`memprof info` says why); give --pid or --device cpu".into(),
        Status::MemoryRisk => risks.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(", "),
    };
    output::print(format_args!(
        "Artifact: {}\n{}\nFindings: {findings}\n",
        bundle.display(),
        status.line()
    ))?;
    Ok(ExitCode::from(status as u8))
}
