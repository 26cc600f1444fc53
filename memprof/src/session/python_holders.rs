//! The holders of one process's memory now, as the Python package shows and returns them.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use crate::analysis::{Detail, DeviceName, DeviceSummary, Report};
use crate::host::process;
use crate::ledger::Ledger;
use crate::{capture, view};

/// Returns the `text` of a dump, and each device's holders.
pub fn read(pid: u32) -> Result<Value> {
    let (mut events, _) = capture::snapshot(&process::find_all(&[pid])?, false);
    capture::read_heaps(&mut events);
    let mut report = Report::of(None, &Ledger::from_iter(&events), Detail::default());
    // The thread that asks is in memprof's own code.
    report.processes.iter_mut().for_each(|it| it.threads.clear());
    let Some(process) = report.processes.first() else { bail!("process {pid} has ended") };
    let describe = |it: &DeviceSummary| {
        let holders = report.heaps.device(process, it.device)?;
        Some((name(it.device, it.ordinal), json!(holders.last)))
    };
    Ok(json!({
        "text": view::full_dump(&report).to_string(),
        "failure": report.heaps.failure(process).map(|it| it.reason()),
        "devices": Value::from_iter(process.devices.iter().filter_map(describe)),
    }))
}

/// The process's own name for a device.
pub(super) fn name(device: DeviceName, ordinal: Option<u8>) -> String {
    match device {
        DeviceName::Cpu => "cpu".into(),
        _ => format!("cuda:{}", ordinal.unwrap_or(0)),
    }
}
