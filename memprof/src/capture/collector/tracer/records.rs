//! Merges the kernel's ring and the processes' rings by time, and hands each record to its process.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use anyhow::Result;

use super::state::{Sink, Tracer};
use crate::capture::collector::preload::SharedRing;
use crate::capture::collector::probes::{PROBES, Probe};
use crate::capture::collector::record::Record;
use crate::capture::provisional::provisional_id;
use crate::model::{Event, EventKind, Fact, Library, Nanos, ProcessId, WalkReason};

const MAX_BATCH_EVENTS: usize = 8192;

impl Tracer {
    /// Handles the records up to the time `limit`.
    pub(super) fn read_records(&mut self, limit: u64, sink: &mut Sink) -> Result<()> {
        let mut rings = std::mem::take(&mut self.rings.active);
        // `None` is the kernel's.
        let sources = rings.values_mut().map(Some).chain([None]).collect();
        let outcome = self.merge(sources, limit, sink);
        self.rings.active = rings;
        outcome
    }

    /// Reads the source with the oldest record up to the next oldest of any other, and so on.
    fn merge(
        &mut self,
        mut sources: Vec<Option<&mut SharedRing>>,
        limit: u64,
        sink: &mut Sink,
    ) -> Result<()> {
        let mut due: BinaryHeap<_> = (sources.iter_mut().enumerate())
            .filter_map(|(index, it)| Some(Reverse((self.next_time(it, limit)?, index))))
            .collect();
        while let Some(Reverse((_, index))) = due.pop() {
            let until = due.peek().map_or(limit, |&Reverse((time, _))| time);
            let source = &mut sources[index];
            self.read_source(source.as_deref_mut(), until, sink)?;
            due.extend(self.next_time(source, limit).map(|time| Reverse((time, index))));
        }
        Ok(())
    }

    fn next_time(&mut self, source: &mut Option<&mut SharedRing>, limit: u64) -> Option<u64> {
        let time = match source {
            Some(ring) => ring.next_time(limit),
            None => self.ebpf.as_mut()?.ring.next_time(),
        };
        time.filter(|&time| time <= limit)
    }

    fn read_source(
        &mut self,
        mut source: Option<&mut SharedRing>,
        limit: u64,
        sink: &mut Sink,
    ) -> Result<()> {
        while match &mut source {
            Some(ring) => self.read_hooked(ring, limit),
            None => self.read_probed(limit),
        } {
            if self.events.len() >= MAX_BATCH_EVENTS {
                self.rings.controls.beat();
                let batch =
                    std::mem::replace(&mut self.events, Vec::with_capacity(MAX_BATCH_EVENTS + 16));
                sink(batch, self.time)?;
            }
        }
        Ok(())
    }

    /// Reads what is left in the ring of a process that has exited or exec'd.
    pub(super) fn drain(&mut self, ring: &mut SharedRing) {
        loop {
            match ring.next_until(u64::MAX) {
                Some((_, record, probe)) => self.dispatch(ring.pid, self.time, &record, probe),
                None if ring.skip_unfinished() => {}
                None => break,
            }
        }
        self.events
            .extend(ring.take_losses().map(|it| Event::fact(self.time, ProcessId::NODE, it)));
    }

    #[inline]
    fn read_hooked(&mut self, ring: &mut SharedRing, limit: u64) -> bool {
        let Some((time, record, probe)) = ring.next_until(limit) else { return false };
        let time = self.advance_to(time);
        self.dispatch(ring.pid, time, &record, probe);
        true
    }

    fn read_probed(&mut self, limit: u64) -> bool {
        let Some(ebpf) = &mut self.ebpf else { return false };
        let Some(record) = ebpf.ring.next_until(limit) else { return false };
        let header = record.header();
        let (owner, row) =
            (ebpf.attachments.owner(header.cookie.attachment()), header.cookie.probe());
        let time = self.advance_to(record.time());
        self.last_probe_time = time;
        let Some((owner, probe)) = owner.zip(PROBES.get(usize::from(row))) else { return true };
        let pid = owner.unwrap_or(header.pid);
        if pid != 0
            && owner.is_none()
            && probe.library.allocates()
            && !self.processes.contains_key(&pid)
        {
            self.add_process(provisional_id(pid, header.time), None);
            self.scan(pid, time, true);
        }
        self.dispatch(pid, time, &record, probe);
        true
    }

    #[inline]
    fn dispatch(&mut self, pid: u32, time: Nanos, record: &Record, probe: &Probe) {
        let row = usize::from(record.header().cookie.probe());
        let Some(traced) = self.processes.get_mut(&pid) else { return };
        if matches!(record, Record::Return(_))
            && !std::mem::replace(&mut self.is_function_named[row], true)
        {
            self.events.push(Event::fact(
                time,
                ProcessId::NODE,
                Fact::Function { id: row as u16, name: probe.symbol.into() },
            ));
        }
        let start = self.events.len();
        traced.on_record(time, record, probe, &mut self.stacks, &mut self.events);
        for event in &self.events[start..] {
            if let Some(Fact::Visibility(visibility)) = event.as_fact() {
                traced.image.decoder.on_visibility(visibility);
            }
            let is_ending = matches!(event.as_fact(), Some(Fact::Ending(_)));
            if (is_ending || event.kind.is_out_of_memory())
                && !self.sample_requests.contains(&traced.id)
            {
                self.sample_requests.push(traced.id);
            }
            // A pool may yet recover from a driver call that fails.
            if is_ending || matches!(event.kind, EventKind::OutOfMemory { .. }) {
                self.heaps.noticed.push((
                    traced.id,
                    if is_ending { WalkReason::End } else { WalkReason::OutOfMemory },
                ));
            }
        }
        if probe.library == Library::CudaDriver
            && let Some(ebpf) = &mut self.ebpf
            && let Err(error) = ebpf.attachments.set_context_probe(
                record.header().cookie.attachment(),
                traced.image.decoder.needs_context_probe(),
            )
        {
            let text = format!(
                "Cannot probe cuCtxSetCurrent: {}. Allocations may be charged to the wrong context.",
                error.root_cause()
            );
            traced.info.emit(time, Fact::Note { text }, &mut self.events);
        }
    }
}
