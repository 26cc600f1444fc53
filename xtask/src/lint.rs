use std::process::Command;

use anyhow::Result;

use crate::machine::CommandExt as _;
use crate::{ebpf, workspace};

pub fn run() -> Result<()> {
    workspace::cargo().args(["fmt", "--all", "--check"]).run()?;
    let everything_else = [
        "--workspace",
        "--exclude",
        "memprof-ebpf",
        "--exclude",
        "memprof-preload",
        "--all-targets",
    ];
    workspace::cargo()
        .args(["clippy", "--locked"])
        .args(everything_else)
        .args(["--", "-D", "warnings"])
        .run()?;
    // A library without `std` builds only where a panic aborts.
    workspace::cargo()
        .args([
            "clippy",
            "--locked",
            "--package",
            "memprof-preload",
            "--profile",
            "preload",
            "--",
            "-D",
            "warnings",
        ])
        .run()?;
    ebpf::cargo("clippy")?.args(["--", "-D", "warnings"]).run()?;

    let python = workspace::tools_python()?;
    for tool in [&["ruff", "format", "--check"][..], &["ruff", "check"], &["mypy"]] {
        Command::new(&python).arg("-m").args(tool).current_dir(workspace::root()).run()?;
    }
    Ok(())
}
