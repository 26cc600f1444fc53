//! `memprof info`.

use anyhow::{Result, bail};
use clap::Args;

use super::options::Format;
use super::output;
use crate::analysis::{DeviceInfo, NodeInfo};
use crate::ledger::Ledger;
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
    let probes = capture::check_probes();
    let lacks_return_probes = probes.is_ok() && !capture::return_probes_are_safe();
    let (events, gpus) = capture::snapshot(&[]);
    let mut node = NodeInfo::gather(gpus, &Ledger::from_iter(&events), &probes);
    if lacks_return_probes {
        node.notes.push(
            "This kernel's return probes can kill a process under seccomp, so memprof does without them and may skip \
             some CUDA or HIP functions. Linux 6.12.14, 6.13.3 and later have the fix."
                .into(),
        );
    }
    if let Some(wanted) = &arguments.device {
        let names: Vec<_> = node.devices.iter().map(|device| device.device.to_string()).collect();
        node.devices.retain(|device| is_called(device, wanted));
        if node.devices.is_empty() {
            bail!("there is no device '{wanted}'. This node has {}", names.join(", "));
        }
    }
    match arguments.format {
        Format::Txt => output::print(view::info(&node, arguments.detailed)),
        Format::Json => output::print(output::json(&node)?),
    }
}

fn is_called(device: &DeviceInfo, wanted: &str) -> bool {
    let (name, wanted) = (device.device.to_string(), wanted.to_ascii_lowercase());
    let uuid = device.uuid.as_deref().unwrap_or_default().to_ascii_lowercase();
    name == wanted
        || name.strip_prefix("gpu:") == Some(&wanted)
        || (wanted.starts_with("gpu-") && uuid.starts_with(&wanted))
}
