//! Asks Python which frameworks are installed, for `gpumemprof` and `tfmemprof`.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::export::legacy::InstalledVersions;

/// Asks the environment that this command is installed in, or else the first Python on PATH.
pub fn installed_versions() -> InstalledVersions {
    let beside = std::env::current_exe().map(|path| path.with_file_name("python3"));
    beside.into_iter().chain(["python3".into()]).find_map(query).unwrap_or_default()
}

fn query(python: PathBuf) -> Option<InstalledVersions> {
    let output = Command::new(python)
        .args(["-c", include_str!("frameworks.py")])
        .current_dir("/")
        .stderr(Stdio::null())
        .output()
        .ok()?;
    // A `sitecustomize` module may print lines of its own.
    output.stdout.split(|&byte| byte == b'\n').rev().find_map(|it| serde_json::from_slice(it).ok())
}
