//! Reads what decides a process's device numbering.

use std::collections::BTreeMap;
use std::fs;

use super::symbols;
use crate::host::{self, JobFiles, ProcessMemory, process};
use crate::model::{VISIBILITY_VARIABLES, Vendor, Visibility};

const MOST_VARIABLES: u64 = 8192;
const LONGEST_VARIABLE: usize = 2048;

/// `None` if the process has gone.
pub fn read(pid: u32, files: Option<&JobFiles>, vendor: Vendor) -> Option<Visibility> {
    let entries = live_environment(pid, files).or_else(|| initial_environment(pid))?;
    let mut variables = BTreeMap::new();
    for entry in &entries {
        if let Some((name, value)) = String::from_utf8_lossy(entry).split_once('=')
            && VISIBILITY_VARIABLES.contains(&name)
        {
            // `getenv` takes the first.
            variables.entry(name.to_owned()).or_insert_with(|| value.to_owned());
        }
    }
    Some(Visibility { vendor, variables, device_files: device_files(pid, vendor) })
}

fn initial_environment(pid: u32) -> Option<Vec<Vec<u8>>> {
    let bytes = process::read(pid, "environ", 8 << 20).filter(|bytes| !bytes.is_empty())?;
    Some(bytes.split(|&byte| byte == 0).map(<[u8]>::to_vec).collect())
}

/// Scripts often set the variables from Python, which `/proc/PID/environ` does not show.
fn live_environment(pid: u32, files: Option<&JobFiles>) -> Option<Vec<Vec<u8>>> {
    let memory = ProcessMemory::open(pid).ok()?;
    let table = memory.word(environ_address(pid, files)?)?;
    let entries = (0..MOST_VARIABLES).map(|index| memory.word(table.wrapping_add(index * 8)));
    entries
        .take_while(|&entry| entry != Some(0))
        .map(|entry| memory.text(entry?, LONGEST_VARIABLE))
        .collect()
}

/// An executable that names the variable holds it; otherwise the C library does.
fn environ_address(pid: u32, files: Option<&JobFiles>) -> Option<u64> {
    let executable = process::executable(pid)?;
    let is_libc =
        |path: &str| ["/libc.so", "/libc-2.", "/ld-musl"].iter().any(|name| path.contains(name));
    let mut mapped = host::mappings(pid, |path| path == executable || is_libc(path));
    host::keep_first_of_each_file(&mut mapped);
    mapped.sort_by_key(|file| file.path != executable);
    mapped.iter().find_map(|file| symbols::addresses(file, files, &["__environ"]).pop())
}

/// A container numbers only the GPUs whose files it was given.
fn device_files(pid: u32, vendor: Vendor) -> Option<Vec<u32>> {
    let (folder, prefix) = match vendor {
        Vendor::Nvidia => ("dev", "nvidia"),
        Vendor::Amd => ("dev/dri", "renderD"),
    };
    let entries = fs::read_dir(format!("/proc/{pid}/root/{folder}")).ok()?.flatten().take(1 << 16);
    let mut minors: Vec<u32> = entries
        .filter_map(|entry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok())
        .collect();
    minors.sort_unstable();
    Some(minors).filter(|minors| !minors.is_empty())
}
