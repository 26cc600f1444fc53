//! Packs `tests/gpu_check` and the release binary as a zip file that Python runs.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::machine::CommandExt as _;
use crate::workspace;

const MAX_SCRIPT_BYTES: u64 = 60_000_000;

pub fn pack() -> Result<PathBuf> {
    let (memprof, script) =
        (workspace::build_memprof()?, workspace::target().join("gpu-check.pyz"));
    let staging = tempfile::tempdir()?;
    fs::copy(memprof, staging.path().join("memprof"))?;
    for file in fs::read_dir(workspace::root().join("tests/gpu_check"))? {
        let file = file?;
        if file.path().extension().is_some_and(|extension| extension == "py") {
            fs::copy(file.path(), staging.path().join(file.file_name()))?;
        }
    }
    Command::new("python3")
        .args(["-m", "zipapp", "--compress", "--python", "/usr/bin/env python3", "--output"])
        .args([&script, staging.path()])
        .run()?;
    ensure!(script.metadata()?.len() < MAX_SCRIPT_BYTES, "{} is over 60 MB", script.display());
    eprintln!(
        "On a machine with a GPU and PyTorch, run: sudo $(which python3) {} --output DIR",
        script.display()
    );
    Ok(script)
}
