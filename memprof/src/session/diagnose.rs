//! Traces briefly, judges the memory risk, and writes a bundle that can be shared.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde_json::json;
use strum::VariantArray as _;

use super::bundle::{self, Bundle, BundleKind};
use super::config::{PipelineConfig, ProbeConfig, SessionConfig};
use super::handler::UntilExit;
use super::lifecycle::Session;
use super::selection::{TargetQuery, TargetSelection};
use super::{frameworks, node};
use crate::analysis::{self, Detail, DeviceName, DeviceTotals, Kind, Report};
use crate::export::legacy;
use crate::files::{input, output, plots};
use crate::ledger::Ledger;
use crate::model::{Event, Level};
use crate::{capture, view};

const TIMELINE_POINTS: usize = 200;

pub struct DiagnoseConfig {
    pub tool: Tool,
    pub target: TargetQuery,
    /// The only device to judge.
    pub device: Option<String>,
    /// Zero takes one snapshot.
    pub duration: Duration,
    pub interval: Duration,
    /// The bundle's path, or a directory to put it in.
    pub output: Option<PathBuf>,
    pub probes: ProbeConfig,
}

/// The command that was run, which names the bundle.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Tool {
    Memprof,
    Gpumemprof,
    Tfmemprof,
}

/// Each value is an exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Status {
    Ok = 0,
    Failed = 1,
    MemoryRisk = 2,
}

pub struct Diagnosis {
    pub bundle: PathBuf,
    pub status: Status,
    pub risks: Vec<Kind>,
    /// Why the trace lacks events, if it does.
    pub missing_events: Option<&'static str>,
}

impl Status {
    pub fn from_exit_code(code: i32) -> Option<Self> {
        Self::VARIANTS.iter().copied().find(|&status| status as i32 == code)
    }

    pub fn line(self) -> String {
        format!("Status: {self} (exit_code={})", self as u8)
    }
}

pub fn run(config: &DiagnoseConfig) -> Result<Diagnosis> {
    let (selection, started) = (config.target.resolve()?, SystemTime::now());
    let mut node = node::describe(true);
    let device = config
        .device
        .as_deref()
        .map(|wanted| node::select_device(&mut node, wanted))
        .transpose()?;
    let name = bundle_name(config.tool, node.host.hostname.as_deref(), started);
    let target = bundle_path(config.output.as_deref(), &name);
    let bundle = Bundle::begin(output::parent_directory(&target))?;
    let ledger = trace(config, &selection, &bundle)?;

    let detail = Detail { timeline_points: Some(TIMELINE_POINTS), ..Detail::default() };
    let mut summary = Report::of(Some(bundle::RECORDING.as_ref()), &ledger, detail);
    summary.findings.retain(|finding| device.is_none_or(|device| finding.device == device));
    input::replay_into(&mut summary, &bundle.path(bundle::RECORDING), &ledger, true);
    summary.optimize();
    let has_gpu =
        node.devices.iter().any(|it| it.device != DeviceName::Cpu && it.used_bytes.is_some());
    let has_process = summary
        .main_devices()
        .any(|(_, it)| device.is_none_or(|device| it.device == device) && it.peak().is_some());
    let is_measured = has_gpu
        || device == Some(DeviceName::Cpu)
        || (has_process && !selection.target.roots().is_empty());
    let mut risks: Vec<_> =
        summary.findings.iter().filter(|it| it.is_risk()).map(|it| it.kind).collect();
    risks.dedup();
    let missing_events = analysis::missing_events(&summary.recordings[0].caveats);
    let status = match risks.is_empty() {
        false => Status::MemoryRisk,
        true if is_measured && missing_events.is_none() => Status::Ok,
        true => Status::Failed,
    };

    let totals = DeviceTotals::new(&ledger, device, !selection.target.roots().is_empty());
    let versions = (config.tool != Tool::Memprof).then(frameworks::installed_versions);
    let environment = legacy::environment_file(&node, &totals, versions.as_ref());
    bundle.add_json("environment.json", &environment)?;
    bundle.add_json(
        "telemetry_timeline.json",
        &legacy::timeline(&totals, config.duration, config.interval),
    )?;
    bundle.add_json("diagnostic_summary.json", &legacy::diagnostic_summary(&totals, &summary))?;
    let recorded = [input::Trace::recording(&bundle.path(bundle::RECORDING))];
    let mut data = plots::read_dashboard(&recorded, &[bundle::RECORDING.into()])?;
    data.summary.recordings[0].path = Some(bundle::RECORDING.into());
    bundle.add("dashboard.html", view::plot::dashboard_with(&data, &data.details)?)?;
    bundle.add_json("summary.json", &summary)?;
    bundle.add(
        "report.txt",
        format!("{}\n{}", view::info(&node, true), view::full_report(&summary)),
    )?;
    let manifest = json!({
        "version": 1,
        "created_iso": humantime::format_rfc3339_seconds(started).to_string(),
        "command_line": format!("{} diagnose", config.tool),
        "hostname": node.host.hostname,
        "exit_code": status as u8,
        "risk_detected": status == Status::MemoryRisk,
    });
    let bundle = bundle.finish(&target, BundleKind::Diagnose, manifest)?;
    Ok(Diagnosis { bundle, status, risks, missing_events })
}

/// memprof's name has the host in it, so that many nodes can write to one directory.
pub(super) fn bundle_name(tool: Tool, hostname: Option<&str>, time: SystemTime) -> String {
    let host: String = output::file_name_chars(hostname.unwrap_or_default()).collect();
    let time = output::compact_time(time).replace('T', "-").replace('Z', "");
    match tool {
        Tool::Memprof => format!("{tool}-diagnose-{host}-{time}"),
        Tool::Gpumemprof | Tool::Tfmemprof => format!("{tool}-diagnose-{time}"),
    }
}

fn bundle_path(output: Option<&Path>, name: &str) -> PathBuf {
    match output {
        Some(path) if !path.exists() && !output::names_directory(path) => path.into(),
        Some(directory) => directory.join(name),
        None => name.into(),
    }
}

fn trace(config: &DiagnoseConfig, selection: &TargetSelection, bundle: &Bundle) -> Result<Ledger> {
    if config.duration.is_zero() {
        let (mut events, _) =
            capture::snapshot(selection.target.roots(), !config.target.no_children);
        capture::read_heaps(&mut events);
        let events: Vec<_> = events.into_iter().map(Event::redacted).collect();
        bundle.add_recording(&events)?;
        return Ok(Ledger::from_iter(&events));
    }
    let pipeline = PipelineConfig { redact_commands: true, ..PipelineConfig::default() };
    let mut session = Session::attach(SessionConfig {
        default_level: Level::Driver,
        ..SessionConfig::attach_to(selection, config.probes, pipeline, config.interval)?
    })?;
    session.record_to(output::create_recording(&bundle.path(bundle::RECORDING))?)?;
    session.shows_status = true;
    let mut stopped =
        session.run(&mut UntilExit::new(&selection.target, None), Some(config.duration))?;
    let ledger = std::mem::take(&mut stopped.ledger);
    stopped.finish().map(|()| ledger)
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn each_exit_code_has_its_status_line() {
        let lines = [0, 1, 2].map(|code| Status::from_exit_code(code).unwrap().line());
        let expected = ["OK (exit_code=0)", "FAILED (exit_code=1)", "MEMORY_RISK (exit_code=2)"];
        assert_eq!(lines, expected.map(|it| format!("Status: {it}")));
        assert_eq!(Status::from_exit_code(101), None);
    }

    #[test]
    fn only_memprofs_bundle_is_named_by_host() {
        let name = |tool| bundle_name(tool, Some("gpu/7"), UNIX_EPOCH + Duration::from_secs(61));
        assert_eq!(name(Tool::Memprof), "memprof-diagnose-gpu7-19700101-000101");
        assert_eq!(name(Tool::Tfmemprof), "tfmemprof-diagnose-19700101-000101");
    }

    #[test]
    fn a_new_path_is_the_bundle_and_a_directory_holds_it() {
        let root = tempfile::tempdir().unwrap();
        let path = |output| bundle_path(Some(&root.path().join(output)), "name");
        assert_eq!(path("new"), root.path().join("new"));
        assert_eq!(path("new/"), root.path().join("new/name"));
        assert_eq!(path("."), root.path().join("name"));
    }
}
