//! `memprof diagnose`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::bundle::{self, Bundle};
use super::options::{self, ProbeOptions};
use super::session::{Plan, Session};
use super::track::{self, UntilExit};
use super::whom::{Whom, WhomOptions};
use super::{budget, info, output};
use crate::analysis::{
    self, Detail, DeviceName, DeviceTotals, Finding, NodeInfo, PlotData, Summary,
};
use crate::capture;
use crate::export::legacy;
use crate::ledger::Ledger;
use crate::model::{Event, Level};
use crate::recording::Writer;
use crate::view;

const TIMELINE_POINTS: usize = 200;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    pub whom: WhomOptions,
    /// Judge one device: 0, gpu:0, a UUID or cpu
    #[arg(long, value_name = "D")]
    pub device: Option<String>,
    /// How long to watch, in seconds or with a unit; 0 takes one look
    #[arg(short, long, value_name = "S", default_value = "5", value_parser = options::duration_or_zero)]
    duration: Duration,
    #[arg(short, long, value_name = "S", default_value = "0.5", value_parser = options::interval)]
    interval: Duration,
    /// The bundle or, if it is a folder already, where to put it [default: .]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    #[command(flatten)]
    pub probes: ProbeOptions,
}

impl Arguments {
    /// Where there can be no probes, it takes counters without a warning.
    pub fn without_need_of_root(mut self) -> Self {
        if self.probes.level.is_none() && !self.probes.sudo && capture::check_probes().is_err() {
            self.probes.level = Some(Level::Counters);
        }
        self
    }
}

/// `tool` starts the bundle's name.
pub fn run(arguments: &Arguments, tool: &str) -> Result<ExitCode> {
    diagnose(arguments, tool).inspect_err(|_| drop(output::print("Status: FAILED (exit_code=1)\n")))
}

fn diagnose(arguments: &Arguments, tool: &str) -> Result<ExitCode> {
    let (whom, started) = (arguments.whom.find()?, SystemTime::now());
    let mut node = info::gather(true);
    let device =
        arguments.device.as_deref().map(|wanted| info::select(&mut node, wanted)).transpose()?;
    let target = bundle_path(arguments, tool, &node, started);
    let bundle = Bundle::begin(output::folder_of(&target))?;
    let ledger = watch(arguments, &whom, &bundle)?;

    let detail = Detail { timeline_points: Some(TIMELINE_POINTS), ..Detail::default() };
    let mut summary = Summary::of(Some(bundle::RECORDING.as_ref()), &ledger, detail);
    summary.findings.retain(|finding| device.is_none_or(|device| finding.device == device));
    summary.optimization = Some(analysis::optimize(&summary));
    let has_gpu =
        node.devices.iter().any(|it| it.device != DeviceName::Cpu && it.used_bytes.is_some());
    let has_process = summary
        .main_devices()
        .any(|(_, it)| device.is_none_or(|device| it.device == device) && it.peak().is_some());
    let is_measured = has_gpu
        || device == Some(DeviceName::Cpu)
        || (has_process && !whom.target.roots().is_empty());
    let (status, code) = match summary.findings.iter().any(Finding::is_risk) {
        true => ("MEMORY_RISK", budget::RISK),
        false if is_measured => ("OK", 0),
        false => ("FAILED", 1),
    };

    let outline = DeviceTotals::new(&ledger, device, !whom.target.roots().is_empty());
    let versions = if tool == "memprof" { String::new() } else { super::legacy::frameworks() };
    bundle.add_json("environment.json", &legacy::environment(&node, &outline, &versions))?;
    bundle.add_json(
        "telemetry_timeline.json",
        &legacy::timeline(&outline, arguments.duration, arguments.interval),
    )?;
    bundle.add_json("diagnostic_summary.json", &legacy::diagnostic_summary(&outline, &summary))?;
    bundle.add(
        "dashboard.html",
        view::plot::dashboard(&PlotData::of(Some(bundle::RECORDING.as_ref()), &ledger))?,
    )?;
    bundle.add_json("summary.json", &summary)?;
    bundle.add("report.txt", format!("{}\n{}", view::info(&node, true), view::report(&summary)))?;
    let manifest = json!({
        "version": 1,
        "created_iso": humantime::format_rfc3339_seconds(started).to_string(),
        "command_line": format!("{tool} diagnose"),
        "hostname": node.host.hostname,
        "exit_code": code,
        "risk_detected": code == budget::RISK,
    });
    let path = bundle.finish(&target, "diagnose", manifest)?;

    let mut kinds: Vec<_> =
        summary.findings.iter().filter(|it| it.is_risk()).map(|it| it.kind.name()).collect();
    kinds.dedup();
    let findings = match code {
        0 => "no memory risk detected".into(),
        1 => "nothing could be measured. This node has no GPU counters (`memprof info` says why); give --pid or --device cpu".into(),
        _ => kinds.join(", "),
    };
    output::print(format_args!(
        "Artifact: {}\nStatus: {status} (exit_code={code})\nFindings: {findings}\n",
        path.display()
    ))?;
    Ok(ExitCode::from(code))
}

/// Named by host, so that many nodes can write to one folder.
fn bundle_path(arguments: &Arguments, tool: &str, node: &NodeInfo, time: SystemTime) -> PathBuf {
    let host: String = node
        .host
        .hostname
        .iter()
        .flat_map(|it| it.chars())
        .filter(|&c| c.is_alphanumeric() || "-_.".contains(c))
        .collect();
    let time = bundle::compact_time(time).replace('T', "-").replace('Z', "");
    let name = if tool == "memprof" {
        format!("{tool}-diagnose-{host}-{time}")
    } else {
        format!("{tool}-diagnose-{time}")
    };
    match &arguments.output {
        Some(path) if !path.exists() && !path.as_os_str().as_encoded_bytes().ends_with(b"/") => {
            path.clone()
        }
        Some(folder) => folder.join(name),
        None => name.into(),
    }
}

fn watch(arguments: &Arguments, whom: &Whom, bundle: &Bundle) -> Result<Ledger> {
    if arguments.duration.is_zero() {
        let events: Vec<_> = capture::snapshot(whom.target.roots(), !arguments.whom.no_children)
            .0
            .into_iter()
            .map(Event::redacted)
            .collect();
        bundle.add_recording(&events)?;
        return Ok(Ledger::from_iter(&events));
    }
    let watch = options::defaults();
    let plan = track::plan(whom, &arguments.probes, &watch, arguments.interval)?;
    let mut session = Session::attach(Plan { default_level: Level::Driver, ..plan })?;
    session.book.is_redacted = true;
    let writer = Writer::create(&bundle.path(bundle::RECORDING))?;
    output::give_to_sudo_user(writer.file());
    session.record_to(writer)?;
    session.shows_status = true;
    let mut ended = session.follow(&mut UntilExit::new(whom, None), Some(arguments.duration))?;
    let ledger = std::mem::take(&mut ended.ledger);
    ended.finish().map(|()| ledger)
}
