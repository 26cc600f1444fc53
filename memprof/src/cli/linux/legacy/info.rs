//! `info` of both programs: memprof's, with the installed versions of Python and the frameworks.

use anyhow::Result;

use crate::analysis::{Detail, DeviceInfo, NodeInfo, Summary};
use crate::export::legacy;
use crate::files::output;
use crate::host::{Multiprocessors, process};
use crate::ledger::Ledger;
use crate::model::Vendor;
use crate::session::{frameworks, node};
use crate::view::format::plain;
use crate::{capture, view};

pub fn run(device: Option<&str>, detailed: bool, pids: &[u32]) -> Result<()> {
    let (processes, mut node) = (process::find_all(pids)?, node::describe(false));
    let backend = legacy::backend_of(node.devices.first().and_then(|device| device.vendor));
    device.map(|wanted| node::select_device(&mut node, wanted)).transpose()?;
    let rocm = std::fs::read_to_string("/opt/rocm/.info/version")
        .map(|version| format!("ROCm Version: {}\n", plain(version.trim())));
    let versions = frameworks::installed_versions().to_string();
    let versions: String = versions.lines().map(|line| plain(line) + "\n").collect();
    output::print(format_args!(
        "{}\nPlatform: Linux\nDetected Backend: {backend}\n{}{}{}",
        view::info(&node, detailed),
        rocm.unwrap_or_default(),
        versions,
        multiprocessors(&node)
    ))?;
    if processes.is_empty() {
        return Ok(());
    }
    let summary = Summary::of(
        None,
        &Ledger::from_iter(&capture::snapshot(&processes, true).0),
        Detail::default(),
    );
    output::print(format_args!("\n{}", view::dump(&summary)))
}

fn multiprocessors(node: &NodeInfo) -> String {
    let gpus: Vec<_> = node.devices.iter().filter(|it| it.vendor == Some(Vendor::Nvidia)).collect();
    let counts = (!gpus.is_empty()).then(Multiprocessors::read);
    let line = |gpu: &DeviceInfo| {
        let count = counts.as_ref().zip(gpu.uuid.as_deref()).and_then(|(all, uuid)| all.of(uuid));
        let count = count.map_or("unknown, as CUDA does not show it".into(), |it| it.to_string());
        format!("{} Multiprocessors: {count}\n", gpu.device)
    };
    gpus.into_iter().map(line).collect()
}
