//! Reads another process's memory, through `/proc/PID/mem` and `process_vm_readv`.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt as _;
use std::sync::atomic::{AtomicBool, Ordering};

use memprof_common::python::Memory;
use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

/// The most spans that one call takes (glibc's `bits/uio_lim.h`).
const IOV_MAX: usize = 1024;
/// In an entry of `/proc/PID/pagemap`, the page is in RAM (`fs/proc/task_mmu.c`).
const PM_PRESENT: u64 = 1 << 63;
const PAGEMAP_ENTRY_BYTES: u64 = 8;

/// Another process's memory, for reading only. The process is never paused.
pub struct ProcessMemory {
    pid: u32,
    /// The file stays bound to the address space that it was opened on, even after an `exec`.
    file: Option<File>,
    /// A seccomp filter or an old gVisor refuses `process_vm_readv`, but lets the file be read.
    lacks_readv: AtomicBool,
}

impl ProcessMemory {
    /// The caller needs the permission to ptrace the process.
    pub fn open(pid: u32) -> io::Result<Self> {
        File::open(format!("/proc/{pid}/mem")).map(|file| Self::new(pid, Some(file)))
    }

    /// Like [`Self::open`], but on an error every later read fails.
    pub fn open_or_empty(pid: u32) -> Self {
        Self::open(pid).unwrap_or(Self::new(pid, None))
    }

    fn new(pid: u32, file: Option<File>) -> Self {
        Self { pid, file, lacks_readv: AtomicBool::new(false) }
    }

    /// False once the process has exited or called `exec`.
    pub fn is_current(&self) -> bool {
        // Where nothing is mapped a read fails, but an address space that is gone is an empty file.
        self.file.as_ref().is_some_and(|file| !matches!(file.read_at(&mut [0], 0), Ok(0)))
    }

    pub fn bytes(&self, address: u64, size: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; size];
        (self.read(address, &mut bytes) == 0).then_some(bytes)
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        (self.read(address, &mut bytes) == 0).then(|| u64::from_le_bytes(bytes))
    }

    /// Up to `max_bytes` bytes of a C string.
    pub fn text(&self, address: u64, max_bytes: usize) -> Option<Vec<u8>> {
        let mut text = vec![0; max_bytes];
        let length = self.file.as_ref()?.read_at(&mut text, address).ok()?;
        text.truncate(text[..length].iter().position(|&byte| byte == 0).unwrap_or(length));
        Some(text)
    }

    /// Reads spans, each an address and a size, end to end into `into`, in as few calls as possible.
    /// From where a span stops being mapped, its part is left as it was.
    pub fn read_spans(&self, spans: impl Iterator<Item = (u64, usize)>, mut into: &mut [u8]) {
        let Some(file) = &self.file else { return };
        let spans: Vec<_> = spans.map(|(at, len)| RemoteIoVec { base: at as usize, len }).collect();
        let mut rest = spans.as_slice();
        while let Some(first) = rest.first() {
            let batch = &rest[..rest.len().min(IOV_MAX)];
            let pid = Pid::from_raw(self.pid as i32);
            let read = (!self.lacks_readv.load(Ordering::Relaxed))
                .then(|| process_vm_readv(pid, &mut [IoSliceMut::new(into)], batch));
            let mut count = match read {
                Some(Ok(count)) => count,
                Some(Err(Errno::EFAULT | Errno::ESRCH)) => 0,
                _ => {
                    if matches!(read, Some(Err(Errno::ENOSYS | Errno::EPERM))) {
                        self.lacks_readv.store(true, Ordering::Relaxed);
                    }
                    file.read_at(&mut into[..first.len], first.base as u64).unwrap_or(0)
                }
            };
            // The call stops at the first fault, and the rest of that span is skipped.
            for span in batch {
                (rest, into) = (&rest[1..], &mut into[span.len..]);
                match count.checked_sub(span.len) {
                    Some(left @ 1..) => count = left,
                    _ => break,
                }
            }
        }
    }

    /// The parts of `range` that are in RAM. Reading the rest would fault it in.
    pub fn resident(&self, range: Range<u64>) -> Vec<Range<u64>> {
        // gVisor has no `pagemap`. There `heaps` gives only ranges that are nearly all in RAM.
        if super::confinement::is_in_gvisor() {
            return vec![range];
        }
        let page_bytes = procfs::page_size();
        let mut entries = vec![0_u64; ((range.end - range.start) / page_bytes) as usize];
        let _ = File::open(format!("/proc/{}/pagemap", self.pid)).and_then(|pagemap| {
            pagemap.read_exact_at(
                bytemuck::cast_slice_mut(&mut entries),
                range.start / page_bytes * PAGEMAP_ENTRY_BYTES,
            )
        });
        let mut parts: Vec<Range<u64>> = Vec::new();
        let pages = range.step_by(page_bytes as usize).zip(entries);
        for (page, _) in pages.filter(|(_, entry)| entry & PM_PRESENT != 0) {
            match parts.last_mut() {
                Some(part) if part.end == page => part.end += page_bytes,
                _ => parts.push(page..page + page_bytes),
            }
        }
        parts
    }
}

impl Memory for ProcessMemory {
    fn read(&self, address: u64, into: &mut [u8]) -> i64 {
        if self.file.as_ref().is_some_and(|file| file.read_exact_at(into, address).is_ok()) {
            return 0;
        }
        into.fill(0);
        -i64::from(libc::EFAULT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unmapped_span_does_not_affect_the_others() {
        let (first, second) = (*b"abc", *b"de");
        let memory = ProcessMemory::open(std::process::id()).unwrap();
        let spans = [(8, 1), (first.as_ptr() as u64, 3), (16, 2), (second.as_ptr() as u64, 2)];
        let mut bytes = *b"........";
        memory.read_spans(spans.into_iter(), &mut bytes);
        assert_eq!((&bytes, memory.is_current()), (b".abc..de", true));
    }
}
