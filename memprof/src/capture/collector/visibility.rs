//! Reads what decides a process's device numbering.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt as _;

use crate::binary::Elf;
use crate::host::{self, process};
use crate::model::{VISIBILITY_VARIABLES, Vendor, Visibility};

const MOST_VARIABLES: u64 = 8192;
const LONGEST_VARIABLE: usize = 2048;

/// `None` if the process has gone.
pub fn read(pid: u32, vendor: Vendor) -> Option<Visibility> {
    let entries = live_environment(pid).or_else(|| initial_environment(pid))?;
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
fn live_environment(pid: u32) -> Option<Vec<Vec<u8>>> {
    let memory = File::open(format!("/proc/{pid}/mem")).ok()?;
    let word = |address: u64| {
        let mut bytes = [0; 8];
        memory.read_exact_at(&mut bytes, address).ok().map(|()| u64::from_le_bytes(bytes))
    };
    let table = word(environ_address(pid)?)?;
    let mut entries = Vec::new();
    for index in 0..MOST_VARIABLES {
        let entry = word(table.checked_add(index * 8)?)?;
        if entry == 0 {
            break;
        }
        let mut text = vec![0; LONGEST_VARIABLE];
        let length = memory.read_at(&mut text, entry).ok()?;
        text.truncate(text[..length].iter().position(|&byte| byte == 0).unwrap_or(length));
        entries.push(text);
    }
    Some(entries)
}

/// An executable that names the variable holds it; otherwise the C library does.
fn environ_address(pid: u32) -> Option<u64> {
    let executable = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    let executable = executable.to_string_lossy();
    let executable = executable.trim_end_matches(" (deleted)");
    let is_libc =
        |path: &str| ["/libc.so", "/libc-2.", "/ld-musl"].iter().any(|name| path.contains(name));
    let mut files = host::mapped_files(pid, |path| path == executable || is_libc(path));
    files.sort_by_key(|file| file.path != executable);
    files.iter().find_map(|mapped| {
        let file = mapped.open().ok()?;
        let elf = Elf::read(&file).ok()?;
        let symbol = elf.symbols(|name| name.starts_with(b"__environ\0")).pop()?;
        Some(mapped.load_address().wrapping_sub(elf.base_address()?).wrapping_add(symbol.address))
    })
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
