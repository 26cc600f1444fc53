//! Reads the node's forks, execs, exits and new libraries from a perf ring buffer on each CPU.

use std::os::fd::{AsRawFd as _, BorrowedFd};

use anyhow::{Result, anyhow};
use perf_event::data::Record;
use perf_event::events::Software;
use perf_event::{Builder, Clock, SampleFlag, Sampler};

use crate::capture::collector::process_event::{ProcessChange, ProcessEvent};
use crate::host::Mapping;

const RING_BYTES: usize = 128 << 10;
/// Marks a change of name that an exec caused (linux/perf_event.h).
const PERF_RECORD_MISC_COMM_EXEC: u16 = 1 << 13;

pub struct ProcessWatcher {
    rings: Vec<Sampler>,
    /// Events that were read, but are not due yet.
    pending: Vec<ProcessEvent>,
}

impl ProcessWatcher {
    pub(super) fn open() -> Result<Self> {
        let cpus =
            aya::util::online_cpus().map_err(|(path, error)| anyhow!(error).context(path))?;
        let open = |cpu: u32| {
            let mut builder = Builder::new(Software::DUMMY);
            builder.any_pid().one_cpu(cpu as usize).enabled(true).wakeup_watermark(1);
            builder.mmap(true).mmap2(true).comm(true).comm_exec(true).task(true);
            builder.sample(SampleFlag::TIME).sample_id_all(true).clockid(Clock::MONOTONIC);
            builder.build()?.sampled(RING_BYTES)
        };
        Ok(Self {
            rings: cpus.into_iter().map(open).collect::<Result<_, _>>()?,
            pending: Vec::new(),
        })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        // SAFETY: each ring's descriptor is open for as long as `self` is borrowed.
        self.rings.iter().map(|ring| unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) })
    }

    /// The events up to the time `limit`, in order.
    pub fn read_until(&mut self, limit: u64) -> Vec<ProcessEvent> {
        for ring in &mut self.rings {
            while let Some(record) = ring.next_record() {
                self.pending.extend(parse(&record));
            }
        }
        let mut due: Vec<_> = self.pending.extract_if(.., |event| event.time <= limit).collect();
        due.sort_by_key(|event| event.time);
        due
    }
}

fn parse(raw: &perf_event::Record) -> Option<ProcessEvent> {
    // The crate leaves the padding and the sample id at the end of a name.
    let text = |bytes: &[u8]| {
        let name = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        String::from_utf8_lossy(name).trim_end_matches(" (deleted)").to_owned()
    };
    let (pid, change) = match raw.parse_record().ok()? {
        Record::Fork(fork) if fork.pid == fork.tid => {
            (fork.pid, ProcessChange::Forked { parent: fork.ppid })
        }
        Record::Comm(comm) if raw.misc() & PERF_RECORD_MISC_COMM_EXEC != 0 => {
            (comm.pid, ProcessChange::Executed { name: text(&comm.comm) })
        }
        Record::Mmap2(mmap) => {
            let (pid, path, inode) =
                (mmap.pid, text(&mmap.filename), mmap.ino().filter(|&inode| inode != 0)?);
            let (start, end) = (mmap.addr, mmap.addr.saturating_add(mmap.len));
            (
                pid,
                ProcessChange::MappedCode(Mapping {
                    pid,
                    path,
                    inode,
                    start,
                    end,
                    offset: mmap.pgoff,
                    is_code: true,
                }),
            )
        }
        Record::Exit(exit) => (exit.pid, ProcessChange::ThreadExited { thread: exit.tid }),
        Record::Lost(_) => (0, ProcessChange::Missed),
        _ => return None,
    };
    // The time is the only part of the sample id that was asked for, so it ends each record.
    let time = u64::from_ne_bytes(*raw.to_contiguous().last_chunk()?);
    Some(ProcessEvent { time, pid, change })
}
