//! `memprof info`.

use anyhow::{Result, bail};
use clap::Args;

use super::options::Format;
use super::output;
use crate::analysis::{DeviceInfo, DeviceName, NodeInfo};
use crate::ledger::Ledger;
use crate::model::Event;
use crate::{capture, view};

#[derive(Args)]
pub struct Arguments {
    /// Show one device: 0, gpu:0, a UUID or cpu
    #[arg(long, value_name = "D")]
    device: Option<String>,
    /// Add UUIDs, PCI addresses and whole commands
    #[arg(long)]
    detailed: bool,
    #[arg(long, default_value = "txt")]
    format: Format,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut node = gather(false);
    if let Some(wanted) = &arguments.device {
        select(&mut node, wanted)?;
    }
    output::print(arguments.format.render(&node, view::info(&node, arguments.detailed))?)
}

/// If `is_redacted`, commands are given without their arguments.
pub fn gather(is_redacted: bool) -> NodeInfo {
    let probes = capture::check_probes();
    let lacks_return_probes = probes.is_ok() && !capture::return_probes_are_safe();
    let (mut events, gpus) = capture::snapshot(&[], true);
    if is_redacted {
        events = events.into_iter().map(Event::redacted).collect();
    }
    let mut node = NodeInfo::gather(gpus, &Ledger::from_iter(&events), &probes);
    if lacks_return_probes {
        node.notes.push(
            "This kernel's return probes can kill a process under seccomp, so memprof does without them and may skip \
             some CUDA or HIP functions. Linux 6.12.14, 6.13.3 and later have the fix."
                .into(),
        );
    }
    node
}

/// Leaves only the device that the user named.
pub fn select(node: &mut NodeInfo, wanted: &str) -> Result<DeviceName> {
    let names: Vec<_> = node.devices.iter().map(|device| device.device.to_string()).collect();
    node.devices.retain(|device| is_called(device, wanted));
    match node.devices.first() {
        Some(device) => Ok(device.device),
        None => bail!("there is no device '{wanted}'. This node has {}", names.join(", ")),
    }
}

fn is_called(device: &DeviceInfo, wanted: &str) -> bool {
    let (name, wanted) = (device.device.to_string(), wanted.to_ascii_lowercase());
    let uuid = device.uuid.as_deref().unwrap_or_default().to_ascii_lowercase();
    // PyTorch and TensorFlow have spellings of their own.
    let wanted = wanted
        .trim_start_matches('/')
        .trim_start_matches("device:")
        .replace("cuda:", "gpu:")
        .replace("cpu:0", "cpu");
    name == wanted
        || name.strip_prefix("gpu:") == Some(wanted.as_str())
        || (wanted.starts_with("gpu-") && uuid.starts_with(&wanted))
}
