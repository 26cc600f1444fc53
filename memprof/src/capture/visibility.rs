//! Reads what decides a process's device numbering.

use super::environment;
use crate::host::JobFiles;
use crate::model::{DEVICE_ORDER, FASTEST_FIRST, VISIBILITY_VARIABLES, Vendor, Visibility};

/// `None` if the process has exited.
pub fn read(pid: u32, files: Option<&JobFiles>, vendor: Vendor) -> Option<Visibility> {
    let mut variables = environment::current(pid, files)?;
    let order = variables.remove(DEVICE_ORDER).unwrap_or_else(|| FASTEST_FIRST.into());
    variables.retain(|name, _| VISIBILITY_VARIABLES.contains(&name.as_str()));
    variables.insert(DEVICE_ORDER.into(), order);
    Some(Visibility { vendor, variables, device_files: device_files(files, vendor) })
}

/// A container numbers only the GPUs whose files it was given.
fn device_files(files: Option<&JobFiles>, vendor: Vendor) -> Option<Vec<u32>> {
    let (dir, prefix) = match vendor {
        Vendor::Nvidia => ("/dev", "nvidia"),
        Vendor::Amd => ("/dev/dri", "renderD"),
    };
    let names = files?.list(dir).ok()?;
    let mut minors: Vec<u32> =
        names.iter().filter_map(|name| name.strip_prefix(prefix)?.parse().ok()).collect();
    minors.sort_unstable();
    Some(minors).filter(|minors| !minors.is_empty())
}
