//! Reads a process's environment. Only the few variables that callers pick from it are ever stored.

use std::collections::BTreeMap;

use super::symbols;
use crate::host::{self, JobFiles, ProcessMemory, process};

const MAX_VARIABLES: u64 = 8192;
const MAX_VARIABLE_BYTES: usize = 2048;

pub type Variables = BTreeMap<String, String>;

/// The environment that the process started with. `None` if it has exited.
pub fn initial(pid: u32) -> Option<Variables> {
    let bytes = process::read(pid, "environ", 8 << 20).filter(|bytes| !bytes.is_empty())?;
    Some(parse(bytes.split(|&byte| byte == 0)))
}

/// The environment as it is now. Scripts often set variables from Python, and `/proc/PID/environ`
/// does not show those.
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

/// The address of `__environ`. An executable that uses it has its own copy; otherwise libc's
/// counts.
fn environ_address(pid: u32, files: Option<&JobFiles>) -> Option<u64> {
    let executable = process::executable(pid)?;
    let is_libc =
        |path: &str| ["/libc.so", "/libc-2.", "/ld-musl"].iter().any(|name| path.contains(name));
    let mut mapped = host::mappings(pid, |path| path == executable || is_libc(path));
    host::keep_first_of_each_file(&mut mapped);
    mapped.sort_by_key(|file| file.path != executable);
    mapped.iter().find_map(|file| symbols::addresses(file, files, &["__environ"])?.pop())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_read_as_getenv_reads_them() {
        let entries = b"RANK=1\0CONF=a=b\0EMPTY=\0junk\0RANK=2\0".split(|&byte| byte == 0);
        let expected = [("RANK", "1"), ("CONF", "a=b"), ("EMPTY", "")];
        assert_eq!(
            parse(entries),
            expected.map(|(name, value)| (name.into(), value.into())).into()
        );
    }
}
