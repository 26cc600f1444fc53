//! A process's environment. Only the few variables that callers pick from it are ever stored.

use std::collections::BTreeMap;

use super::symbols;
use crate::host::{self, JobFiles, ProcessMemory, process};

const MAX_VARIABLES: u64 = 8192;
const MAX_VARIABLE_BYTES: usize = 2048;

pub type Variables = BTreeMap<String, String>;

/// As it was started. `None` if the process has gone.
pub fn initial(pid: u32) -> Option<Variables> {
    let bytes = process::read(pid, "environ", 8 << 20).filter(|bytes| !bytes.is_empty())?;
    Some(parse(bytes.split(|&byte| byte == 0)))
}

/// Scripts often set variables from Python, which `/proc/PID/environ` does not show.
pub fn current(pid: u32, files: Option<&JobFiles>) -> Option<Variables> {
    live_environment(pid, files)
        .map(|entries| parse(entries.iter().map(Vec::as_slice)))
        .or_else(|| initial(pid))
}

fn parse<'a>(entries: impl DoubleEndedIterator<Item = &'a [u8]>) -> Variables {
    let split = |entry| {
        String::from_utf8_lossy(entry)
            .split_once('=')
            .map(|(name, value)| (name.into(), value.into()))
    };
    // `getenv` takes the first.
    entries.rev().filter_map(split).collect()
}

fn live_environment(pid: u32, files: Option<&JobFiles>) -> Option<Vec<Vec<u8>>> {
    let memory = ProcessMemory::open(pid).ok()?;
    let table = memory.word(environ_address(pid, files)?)?;
    let entries = (0..MAX_VARIABLES).map(|index| memory.word(table.wrapping_add(index * 8)));
    entries
        .take_while(|&entry| entry != Some(0))
        .map(|entry| memory.text(entry?, MAX_VARIABLE_BYTES))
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
