//! Reads the records that the eBPF programs write to their ring buffer.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::{AsFd as _, OwnedFd};
use std::rc::Rc;

use anyhow::{Context as _, Result};
use aya::Ebpf;
use aya::maps::{Array, MapData, RingBuf};
use aya_log::EbpfLogger;
use memprof_common::{
    Header, Hit, Loss, ModuleStack, Name, NativePage, PythonCode, PythonLineTable, Return,
    StringArgument,
};

use crate::model::LossReason;

#[derive(Clone, Debug)]
pub enum Record {
    Hit(Hit),
    Return(Return),
    Name(Box<Name>),
    String(Box<StringArgument>),
    PythonStack(Box<ModuleStack>),
    PythonCode(Box<PythonCode>),
    PythonLineTable { header: Header, code: u64, bytes: Vec<u8> },
    NativePage(Box<NativePage>),
}

impl Record {
    fn parse(bytes: &[u8]) -> Option<Self> {
        fn view<T: bytemuck::Pod>(bytes: &[u8]) -> Option<&T> {
            bytemuck::try_from_bytes(bytes).ok()
        }
        None.or_else(|| view(bytes).copied().map(Self::Hit))
            .or_else(|| view(bytes).copied().map(Self::Return))
            .or_else(|| view(bytes).map(|&name| Self::Name(Box::new(name))))
            .or_else(|| view(bytes).map(|&string| Self::String(Box::new(string))))
            .or_else(|| view(bytes).map(|&stack| Self::PythonStack(Box::new(stack))))
            .or_else(|| view(bytes).map(|&code| Self::PythonCode(Box::new(code))))
            .or_else(|| view(bytes).map(|&page| Self::NativePage(Box::new(page))))
            .or_else(|| {
                let table: &PythonLineTable = view(bytes)?;
                Some(Self::PythonLineTable {
                    header: table.header,
                    code: table.code,
                    bytes: table.bytes.get(..table.size as usize)?.to_vec(),
                })
            })
    }

    /// For a return, the header of the call's entry.
    pub fn header(&self) -> &Header {
        match self {
            Self::Hit(hit) | Self::Return(Return { entry: hit, .. }) => &hit.header,
            Self::Name(name) => &name.header,
            Self::String(string) => &string.header,
            Self::PythonStack(record) => &record.stack.header,
            Self::PythonCode(code) => &code.header,
            Self::PythonLineTable { header, .. } => header,
            Self::NativePage(page) => &page.header,
        }
    }

    pub fn time(&self) -> u64 {
        if let Self::Return(record) = self { record.time } else { self.header().time }
    }
}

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

    /// The next record, unless it is later than `limit`.
    pub fn next_until(&mut self, limit: u64) -> Option<Record> {
        while self.next.is_none() {
            self.next = self.source.borrow_mut().next()?;
        }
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

#[cfg(test)]
mod tests {
    use bytemuck::{Zeroable as _, bytes_of};

    use super::*;

    #[test]
    fn a_records_size_gives_its_kind() {
        let parse = Record::parse;
        assert!(matches!(parse(bytes_of(&Hit::zeroed())), Some(Record::Hit(_))));
        assert!(matches!(parse(bytes_of(&Return::zeroed())), Some(Record::Return(_))));
        assert!(matches!(parse(bytes_of(&Name::zeroed())), Some(Record::Name(_))));
        assert!(matches!(parse(bytes_of(&StringArgument::zeroed())), Some(Record::String(_))));
        assert!(matches!(parse(bytes_of(&ModuleStack::zeroed())), Some(Record::PythonStack(_))));
        assert!(matches!(parse(bytes_of(&PythonCode::zeroed())), Some(Record::PythonCode(_))));
        assert!(matches!(parse(bytes_of(&NativePage::zeroed())), Some(Record::NativePage(_))));
        assert!(parse(bytes_of(&Header::zeroed())).is_none());
    }

    #[test]
    fn a_line_table_is_cut_to_its_size_and_dropped_if_that_overruns_the_record() {
        let mut table = PythonLineTable { size: 2, ..PythonLineTable::zeroed() };
        table.bytes[..3].copy_from_slice(&[7, 8, 9]);
        let record = Record::parse(bytes_of(&table));
        assert!(matches!(record, Some(Record::PythonLineTable { bytes, .. }) if bytes == [7, 8]));
        table.size = table.bytes.len() as u64 + 1;
        assert!(Record::parse(bytes_of(&table)).is_none());
    }
}
