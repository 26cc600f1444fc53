//! Reads the records that the eBPF programs write to their ring buffer.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::{AsFd as _, OwnedFd};
use std::rc::Rc;

use anyhow::{Context as _, Result};
use aya::Ebpf;
use aya::maps::{Array, MapData, RingBuf};
use aya_log::EbpfLogger;
use memprof_common::Loss;

use crate::capture::collector::record::Record;
use crate::model::LossReason;

/// The kernel's ring, and the records that were taken from it while the collector waited.
struct Source {
    ring: RingBuf<MapData>,
    /// Each record, after the memory that it takes.
    backlog: VecDeque<(usize, Option<Record>)>,
    backlog_bytes: usize,
}

impl Source {
    /// The outer `None` means that there are no records, and the inner one that this is unknown.
    fn next(&mut self) -> Option<Option<Record>> {
        let Some((bytes, record)) = self.backlog.pop_front() else {
            return Some(Record::parse(&self.ring.next()?));
        };
        self.backlog_bytes -= bytes;
        if self.backlog.is_empty() {
            self.backlog.shrink_to_fit();
        }
        Some(record)
    }
}

pub struct RingBuffer {
    source: Rc<RefCell<Source>>,
    /// A record that was read but is not due yet.
    next: Option<Record>,
    losses: Array<MapData, u64>,
    reported_losses: [u64; Loss::ALL.len()],
    logger: EbpfLogger<&'static dyn log::Log>,
}

impl RingBuffer {
    pub(super) fn take(ebpf: &mut Ebpf) -> Result<Self> {
        let ring = ebpf.take_map("RING").context("no map")?.try_into()?;
        Ok(Self {
            source: Rc::new(Source { ring, backlog: VecDeque::new(), backlog_bytes: 0 }.into()),
            next: None,
            losses: ebpf.take_map("LOSSES").context("no map")?.try_into()?,
            reported_losses: Default::default(),
            logger: EbpfLogger::init(ebpf)?,
        })
    }

    pub fn descriptor(&self) -> std::io::Result<OwnedFd> {
        self.source.borrow().ring.as_fd().try_clone_to_owned()
    }

    /// A function that moves the kernel's records into memory, until that holds `max_bytes`.
    pub fn drainer(&self, max_bytes: usize) -> impl FnMut() + use<> {
        let source = Rc::downgrade(&self.source);
        move || {
            let Some(source) = source.upgrade() else { return };
            let Source { ring, backlog, backlog_bytes } = &mut *source.borrow_mut();
            while *backlog_bytes < max_bytes
                && let Some(record) = ring.next()
            {
                let bytes = record.len().max(size_of::<Record>());
                *backlog_bytes += bytes;
                backlog.push_back((bytes, Record::parse(&record)));
            }
        }
    }

    pub fn next_time(&mut self) -> Option<u64> {
        while self.next.is_none() {
            self.next = self.source.borrow_mut().next()?;
        }
        self.next.as_ref().map(Record::time)
    }

    /// The next record, unless it is later than `limit`.
    pub fn next_until(&mut self, limit: u64) -> Option<Record> {
        self.next_time()?;
        self.next.take_if(|record| record.time() <= limit)
    }

    /// The losses since the last call. It also flushes the programs' log messages about them.
    pub fn new_losses(&mut self) -> Vec<(LossReason, u64)> {
        self.logger.flush();
        let mut losses = Vec::new();
        for (loss, reported) in Loss::ALL.into_iter().zip(&mut self.reported_losses) {
            let total = self.losses.get(&(loss as u32), 0).unwrap_or(*reported);
            let reason = match loss {
                Loss::RingFull => LossReason::RingFull,
                Loss::CallTableFull => LossReason::CallTableFull,
                Loss::Unreadable => LossReason::Unreadable,
            };
            if total > *reported {
                losses.push((reason, total - std::mem::replace(reported, total)));
            }
        }
        losses
    }
}
