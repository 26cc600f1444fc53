//! `memprof info` as text.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use super::breakdown;
use super::format::{self, UNKNOWN, bytes, plain};
use crate::analysis::{DeviceInfo, NodeInfo};
use crate::model::Identity;

pub fn info(node: &NodeInfo, detailed: bool) -> impl Display {
    fmt::from_fn(move |out| {
        let host = &node.host;
        writeln!(out, "memprof {} on {}", node.memprof_version, text(&host.hostname))?;
        let cpus =
            host.cpus.map_or(UNKNOWN.into(), |cpus| format::counted(cpus as u64, "CPU", "CPUs"));
        writeln!(
            out,
            "{}, kernel {}, {}, {cpus}",
            text(&host.os),
            text(&host.kernel),
            host.architecture
        )?;

        writeln!(out, "\nDevices")?;
        write_devices(out, &node.devices, detailed)?;
        write_processes(out, &node.devices, detailed)?;
        for DeviceInfo { device, ledger, processes, .. } in &node.devices {
            let process_breakdown =
                |pid| processes.iter().flatten().find(|it| it.pid == pid)?.breakdown.as_ref();
            if let Some(gpu) = ledger.as_ref().filter(|gpu| !gpu.processes.is_empty()) {
                write!(out, "\n{}", breakdown::gpu_table(*device, gpu, process_breakdown))?;
            }
        }

        writeln!(out, "\nGPU counters")?;
        for source in &node.counters {
            writeln!(
                out,
                "  {:<9} {}",
                source.name,
                availability(source.reason.as_deref(), source.version.as_deref())
            )?;
        }
        writeln!(out, "\nLevels")?;
        for level in &node.levels {
            writeln!(out, "  {:<9} {}", level.level, availability(level.reason.as_deref(), None))?;
        }
        node.notes.iter().try_for_each(|note| writeln!(out, "\nNote: {}", plain(note)))
    })
}

fn text(text: &Option<String>) -> String {
    text.as_deref().map_or(UNKNOWN.into(), plain)
}

fn availability(reason: Option<&str>, detail: Option<&str>) -> String {
    match (reason, detail) {
        (Some(reason), _) => format!("no: {}", plain(reason)),
        (None, Some(detail)) => format!("yes: {}", plain(detail)),
        (None, None) => "yes".into(),
    }
}

fn write_devices(out: &mut Formatter, devices: &[DeviceInfo], detailed: bool) -> fmt::Result {
    let header =
        ["Device", "Used", "Free", "Total", "Name", "Driver reserved", "PCI address", "UUID"];
    let columns = if detailed { header.len() } else { 5 };
    let rows = devices.iter().map(|device| {
        let name = if device.vendor.is_some() { text(&device.name) } else { "host memory".into() };
        let (used, free, total) =
            (bytes(device.used_bytes), bytes(device.free_bytes), bytes(device.total_bytes));
        let mut row = vec![device.device.to_string(), used, free, total, name];
        row.extend([
            bytes(device.driver_reserved_bytes),
            text(&device.pci_address),
            text(&device.uuid),
        ]);
        row.truncate(columns);
        row
    });
    write!(out, "{}", format::table(&header[..columns], &[0, 4, 6, 7], rows))
}

fn write_processes(out: &mut Formatter, devices: &[DeviceInfo], detailed: bool) -> fmt::Result {
    let mut rows = Vec::new();
    for device in devices {
        for process in device.processes.iter().flatten() {
            let command = if detailed {
                let labels = Identity { user: None, ..process.identity.clone() }.labels();
                [text(&process.command)]
                    .into_iter()
                    .chain((!labels.is_empty()).then(|| plain(&labels.join(", "))))
                    .collect::<Vec<_>>()
                    .join("\n")
            } else {
                format::command(process.command.as_deref().unwrap_or(UNKNOWN), 60)
            };
            rows.push(vec![
                device.device.to_string(),
                process.pid.to_string(),
                text(&process.identity.user),
                bytes(process.allocated_bytes),
                bytes(process.reserved_bytes),
                bytes(process.used_bytes),
                command,
            ]);
        }
    }
    if !rows.is_empty() {
        write!(
            out,
            "\nProcesses\n{}",
            format::table(
                &["Device", "PID", "User", "Allocated", "Reserved", "Used", "Command"],
                &[0, 2, 6],
                rows
            )
        )?;
        let processes = devices.iter().flat_map(|device| device.processes.iter().flatten());
        let reasons: BTreeSet<_> = processes.filter_map(|process| process.unknown).collect();
        reasons.iter().try_for_each(|reason| writeln!(out, "  Unknown ({UNKNOWN}), as {reason}."))
    } else if devices.iter().any(|device| device.processes.is_some()) {
        writeln!(out, "\nNo process is on a GPU.")
    } else {
        Ok(())
    }
}
