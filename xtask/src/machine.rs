//! Running commands, as this user or as root, and installing system packages.

use std::env;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt as _;
use std::process::{Command, Stdio};

use anyhow::{Context as _, Result, ensure};

pub trait CommandExt {
    fn run(&mut self) -> Result<()>;
    /// Runs the command and returns its standard output, trimmed.
    fn read(&mut self) -> Result<String>;
    fn succeeds(&mut self) -> bool;
}

impl CommandExt for Command {
    fn run(&mut self) -> Result<()> {
        let status = self
            .status()
            .with_context(|| format!("cannot run {}", self.get_program().display()))?;
        let argv: Vec<_> = [self.get_program()]
            .into_iter()
            .chain(self.get_args())
            .map(OsStr::to_string_lossy)
            .collect();
        ensure!(status.success(), "`{}` failed ({status})", argv.join(" "));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let program = self.get_program().display().to_string();
        let output = self
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| format!("cannot run {program}"))?;
        ensure!(output.status.success(), "{program} failed ({})", output.status);
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    }

    fn succeeds(&mut self) -> bool {
        self.stdout(Stdio::null())
            .stderr(Stdio::null())
            .status()
            .is_ok_and(|status| status.success())
    }
}

pub fn is_root() -> bool {
    std::fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

pub fn has_program(name: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(name).is_file())
}

/// Returns an `env` command, through sudo if needed. Add `NAME=value` arguments, then the program.
pub fn as_root() -> Command {
    let mut command = Command::new(if is_root() { "env" } else { "sudo" });
    command.args((!is_root()).then_some("env"));
    command
}

/// Installs the missing Debian packages among `packages`.
pub fn install(packages: &[&str]) -> Result<()> {
    if !has_program("apt-get") {
        eprintln!(
            "apt-get was not found. Install the equivalents of these Debian packages: {}",
            packages.join(" ")
        );
        return Ok(());
    }
    let is_installed = |package: &&str| {
        let query = Command::new("dpkg-query")
            .args(["--show", "--showformat=${db:Status-Status}", package])
            .output();
        query.is_ok_and(|output| output.stdout == b"installed")
    };
    let missing: Vec<_> =
        packages.iter().copied().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("Installing {}", missing.join(" "));
    // The other apt sources may be enough if one is unreachable.
    let _ = as_root().args(["apt-get", "-qq", "update"]).run();
    as_root()
        .args([
            "DEBIAN_FRONTEND=noninteractive",
            "apt-get",
            "-qq",
            "install",
            "--no-install-recommends",
        ])
        .args(missing)
        .stdout(Stdio::null())
        .run()
}
