//! Their `info`: memprof's, with the Python and the frameworks that are installed beside it.

use std::process::{Command, Stdio};

use anyhow::Result;

use crate::analysis::{Detail, Summary};
use crate::cli::{info, output};
use crate::host::process;
use crate::ledger::Ledger;
use crate::model::Vendor;
use crate::view::format::plain;
use crate::{capture, view};

pub fn run(device: Option<&str>, detailed: bool, pids: &[u32]) -> Result<()> {
    let (processes, mut node) = (process::find_all(pids)?, info::gather(false));
    let backend = match node.devices.first().and_then(|device| device.vendor) {
        Some(Vendor::Nvidia) => "cuda",
        Some(Vendor::Amd) => "rocm",
        None => "cpu",
    };
    device.map(|wanted| info::select(&mut node, wanted)).transpose()?;
    let rocm = std::fs::read_to_string("/opt/rocm/.info/version")
        .map(|version| format!("ROCm Version: {}\n", plain(version.trim())));
    output::print(format_args!(
        "{}\nPlatform: Linux\nDetected Backend: {backend}\n{}{}",
        view::info(&node, detailed),
        rocm.unwrap_or_default(),
        frameworks()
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

/// Those of the environment that this command is installed in, or else of the first Python on PATH.
pub fn frameworks() -> String {
    let beside = std::env::current_exe().map(|path| path.with_file_name("python3"));
    let ask = |python| {
        let answer = Command::new(python)
            .args(["-c", include_str!("frameworks.py")])
            .current_dir("/")
            .stderr(Stdio::null())
            .output()
            .ok()?;
        answer.status.success().then(|| {
            String::from_utf8_lossy(&answer.stdout).lines().map(|line| plain(line) + "\n").collect()
        })
    };
    beside
        .into_iter()
        .chain(["python3".into()])
        .find_map(ask)
        .unwrap_or("Python Version: not found\n".into())
}
