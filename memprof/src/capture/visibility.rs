//! Reads what decides a process's device numbering.

use std::fs;

use super::environment;
use crate::host::JobFiles;
use crate::model::{VISIBILITY_VARIABLES, Vendor, Visibility};

/// `None` if the process has exited.
pub fn read(pid: u32, files: Option<&JobFiles>, vendor: Vendor) -> Option<Visibility> {
    let mut variables = environment::current(pid, files)?;
    variables.retain(|name, _| VISIBILITY_VARIABLES.contains(&name.as_str()));
    Some(Visibility { vendor, variables, device_files: device_files(pid, vendor) })
}

/// A container numbers only the GPUs whose files it was given.
fn device_files(pid: u32, vendor: Vendor) -> Option<Vec<u32>> {
    let (dir, prefix) = match vendor {
        Vendor::Nvidia => ("dev", "nvidia"),
        Vendor::Amd => ("dev/dri", "renderD"),
    };
    let entries = fs::read_dir(format!("/proc/{pid}/root/{dir}")).ok()?.flatten().take(1 << 16);
    let mut minors: Vec<u32> = entries
        .filter_map(|entry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok())
        .collect();
    minors.sort_unstable();
    Some(minors).filter(|minors| !minors.is_empty())
}
