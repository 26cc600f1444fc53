use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt as _;

use memprof_common::python::Memory;

/// Another process's memory, for reading only. The process is never paused.
pub struct ProcessMemory(Option<File>);

impl ProcessMemory {
    /// It needs the permission to ptrace the process.
    pub fn open(pid: u32) -> io::Result<Self> {
        File::open(format!("/proc/{pid}/mem")).map(|file| Self(Some(file)))
    }

    /// If that fails, so does every read.
    pub fn open_or_empty(pid: u32) -> Self {
        Self::open(pid).unwrap_or(Self(None))
    }

    pub fn bytes(&self, address: u64, size: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; size];
        (self.read(address, &mut bytes) == 0).then_some(bytes)
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        (self.read(address, &mut bytes) == 0).then(|| u64::from_le_bytes(bytes))
    }

    /// Up to `longest` bytes of a C string.
    pub fn text(&self, address: u64, longest: usize) -> Option<Vec<u8>> {
        let mut text = vec![0; longest];
        let length = self.0.as_ref()?.read_at(&mut text, address).ok()?;
        text.truncate(text[..length].iter().position(|&byte| byte == 0).unwrap_or(length));
        Some(text)
    }
}

impl Memory for ProcessMemory {
    fn read(&self, address: u64, into: &mut [u8]) -> i64 {
        if self.0.as_ref().is_some_and(|file| file.read_exact_at(into, address).is_ok()) {
            return 0;
        }
        into.fill(0);
        -i64::from(libc::EFAULT)
    }
}
