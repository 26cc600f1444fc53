//! Reads one process's ring and its control words. The job can write anything to either.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use memprof_common::preload::{Control, Peek, Reader};
use memprof_common::{Cookie, Hit, PythonLineTable, Return, offsets};

use super::memory::SharedMemory;
use crate::capture::clock::monotonic;
use crate::capture::collector::probes::{HOOKED_PROBES, Probe, ReportedRows};
use crate::capture::collector::record::Record;
use crate::cpython::Build;
use crate::host::{ExitWatch, process};
use crate::model::{ExitStatus, Fact, LossReason, ProcessId};

const MAX_THREADS: usize = 4096;
const HIT_WORDS: usize = size_of::<Hit>() / 8;
/// A record that is this far in the future has the time of another clock, such as libfaketime's.
const MAX_CLOCK_ERROR_NANOS: u64 = 1_000_000_000;

pub struct SharedRing {
    pub pid: u32,
    reader: Reader,
    memory: Arc<SharedMemory>,
    /// How many more words may be read in this round.
    allowance: usize,
    /// For a process in a PID namespace of its own, our ids of its threads.
    threads: Option<BTreeMap<u32, u32>>,
    exit: Option<ExitWatch>,
    /// The control words, as they were last seen.
    loaded: u64,
    lost: u64,
    hold: u32,
    overdue_hold: u32,
    is_hold_pending: bool,
}

/// What the library says of its process.
#[derive(Clone, Debug)]
pub struct HookedImage {
    pub reported: ReportedRows,
    /// Its addresses are absolute.
    pub interpreter: Option<Build>,
    pub is_late: bool,
    /// The process went on before the collector had caught up.
    pub is_overdue: bool,
}

impl SharedRing {
    pub(super) fn new(pid: u32, memory: Arc<SharedMemory>) -> Self {
        let is_nested = memory.ring.control().pid.load(Relaxed) != pid;
        let (allowance, loaded, lost, hold, overdue_hold, is_hold_pending) = Default::default();
        Self {
            pid,
            reader: Reader::new(memory.ring),
            threads: is_nested.then(BTreeMap::new),
            exit: None,
            memory,
            allowance,
            loaded,
            lost,
            hold,
            overdue_hold,
            is_hold_pending,
        }
    }

    fn control(&self) -> &Control {
        self.memory.ring.control()
    }

    pub(super) fn opened(&self) -> u64 {
        trusted_time(self.control().opened.load(Relaxed), 0)
    }

    /// The process of which this one is a fork, if the library knows it by our PID.
    pub fn forked_from(&self) -> Option<u32> {
        Some(self.control().forked_from.load(Relaxed))
            .filter(|&pid| pid != 0 && self.threads.is_none())
    }

    pub fn image(&self) -> HookedImage {
        let control = self.control();
        let layout = u8::try_from(control.python.load(Acquire)).ok().and_then(offsets::layout);
        let interpreter = layout.map(|(layout, code_size)| Build {
            layout,
            code_size,
            code_type: control.code_type.load(Relaxed),
            runtime: control.runtime.load(Relaxed),
            code_dealloc: 0,
        });
        HookedImage {
            reported: ReportedRows::new(control.reporting.load(Relaxed)),
            interpreter,
            is_late: control.is_late.load(Relaxed) != 0,
            is_overdue: control.overdue_hold.load(Relaxed) != 0,
        }
    }

    /// When the process asked for its libraries to be looked at, if it has again by `limit`.
    pub(super) fn take_load(&mut self, limit: u64) -> Option<u64> {
        let loaded = self.control().loaded.load(Acquire);
        let time = Some(trusted_time(loaded, limit))
            .filter(|&time| loaded != self.loaded && time <= limit)?;
        self.loaded = loaded;
        Some(time)
    }

    /// The losses since the last call, if there are any.
    pub fn take_losses(&mut self) -> Option<Fact> {
        let lost = self.control().lost.load(Relaxed);
        let count = lost.saturating_sub(std::mem::replace(&mut self.lost, lost));
        (count > 0).then_some(Fact::Lost { reason: LossReason::RingFull, count })
    }

    pub(super) fn has_new_hold(&self) -> bool {
        self.control().holds_requested.load(Acquire) != self.hold
    }

    /// Notes the holds that [`Self::release`] is to end. Returns whether a new one is at the exit.
    pub(super) fn take_holds(&mut self) -> bool {
        let hold = self.control().holds_requested.load(Acquire);
        let is_new = std::mem::replace(&mut self.hold, hold) != hold;
        self.is_hold_pending |= is_new;
        is_new && self.is_exiting()
    }

    pub(super) fn release(&mut self) {
        if std::mem::take(&mut self.is_hold_pending) {
            self.memory.release(self.hold);
        }
    }

    /// Whether another hold has timed out.
    pub fn take_timeout(&mut self) -> bool {
        let overdue = self.control().overdue_hold.load(Relaxed);
        std::mem::replace(&mut self.overdue_hold, overdue) != overdue
    }

    pub fn is_exiting(&self) -> bool {
        self.control().is_exiting.load(Acquire) != 0
    }

    pub fn watch_exit(&mut self, id: ProcessId) {
        self.exit = Some(ExitWatch::new(id));
    }

    /// A process can still crash after it has given its code, so the kernel's word comes first.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        let code = self.control().exit_code.load(Acquire).checked_sub(1);
        self.exit.as_ref().and_then(ExitWatch::status).or(code.map(|it| ExitStatus::Code(it as u8)))
    }

    /// A job that keeps forging old records must not keep the collector from all else.
    pub(super) fn start_round(&mut self) {
        self.allowance = self.memory.ring.capacity() / 8;
    }

    #[inline]
    pub fn next_time(&mut self, limit: u64) -> Option<u64> {
        self.reader.peek().filter(|_| self.allowance > 0).map(|it| time_of(&it, limit))
    }

    /// The next record and its probe, unless it is later than `limit`.
    #[inline]
    pub fn next_until(&mut self, limit: u64) -> Option<(u64, Record, &'static Probe)> {
        loop {
            let next = self.reader.peek().filter(|_| self.allowance > 0)?;
            let time = Some(time_of(&next, limit)).filter(|&time| time <= limit)?;
            let (record, words) = (parse(&next), next.words.len());
            self.reader.advance(words);
            self.allowance = self.allowance.saturating_sub(words);
            let Some(mut record) = record else { continue };
            let header = record.header_mut();
            let Some(Some((row, probe))) = HOOKED_PROBES.get(usize::from(header.cookie.probe()))
            else {
                continue;
            };
            (header.cookie, header.pid) = (Cookie::for_probe(header.cookie, *row), self.pid);
            if let Some(threads) = &mut self.threads {
                if threads.len() == MAX_THREADS {
                    threads.clear();
                }
                let find = |own| process::threads(self.pid).get(&own).map_or(own, |&(id, _)| id);
                header.thread = *threads.entry(header.thread).or_insert_with_key(|&own| find(own));
            }
            return Some((time, record, probe));
        }
    }

    /// Once no thread can write any more, moves past a record that one was killed in. False at the end.
    pub fn skip_unfinished(&mut self) -> bool {
        let is_stuck =
            !self.reader.is_at_end() && (self.allowance == 0 || !self.reader.skip_unfinished());
        self.allowance = self.allowance.saturating_sub(1);
        if is_stuck {
            self.control().lost.fetch_add(1, Relaxed);
        }
        !is_stuck && !self.reader.is_at_end()
    }
}

#[inline]
fn time_of(record: &Peek, limit: u64) -> u64 {
    let index = if record.size == size_of::<Return>() { offset_of!(Return, time) / 8 } else { 0 };
    trusted_time(record.words.get(index).map_or(0, |time| time.load(Relaxed)), limit)
}

#[inline]
fn trusted_time(time: u64, limit: u64) -> u64 {
    if time > limit && time > monotonic() + MAX_CLOCK_ERROR_NANOS { 0 } else { time }
}

#[inline]
fn parse(record: &Peek) -> Option<Record> {
    if let Some(words) =
        record.words.as_array::<HIT_WORDS>().filter(|_| record.size == size_of::<Hit>())
    {
        return Some(Record::Hit(bytemuck::cast(words.each_ref().map(|word| word.load(Relaxed)))));
    }
    let mut words: Vec<_> = record.words.iter().map(|word| word.load(Relaxed)).collect();
    words.resize(record.size.min(size_of::<PythonLineTable>()) / 8, 0);
    Record::parse(bytemuck::cast_slice(&words))
}
