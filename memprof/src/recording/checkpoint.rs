//! The events that are still in force, which a part of a trace begins with so that it opens alone.

use std::collections::BTreeMap;
use std::mem::{Discriminant, discriminant};

use rustc_hash::FxHashMap;

use crate::model::{
    BEFORE_TRACING, BlockState, Device, DriverChange, Event, EventKind, Fact, Nanos, Polled,
    PoolTotals, ProcessId, Sample, TableReason,
};

#[derive(Default)]
pub struct Checkpoint {
    processes: FxHashMap<ProcessId, ProcessState>,
    count: u64,
}

/// One process's events that are still in force, each with its position in the trace.
#[derive(Default)]
struct ProcessState {
    events: FxHashMap<Key, (u64, Event)>,
    totals: BTreeMap<Device, PoolTotals>,
}

/// An event replaces the one before it that has the same key.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Block(u64),
    Allocation(u64),
    Handle(u64),
    Mapping(u64),
    Range(u64),
    Context(Device),
    Sample(Option<u16>),
    Polled(Discriminant<Polled>, Device),
    Fact(Discriminant<Fact>, Option<Device>, u64),
}

impl Checkpoint {
    pub fn apply(&mut self, event: &Event) {
        self.count += 1;
        let state = self.processes.entry(event.process).or_default();
        if let EventKind::Alloc { device, totals: Some(totals), .. }
        | EventKind::Free { device, totals: Some(totals), .. } = event.kind
        {
            state.totals.insert(device, totals);
        }
        let key = match &event.kind {
            EventKind::Alloc { address, .. } => Key::Block(*address),
            EventKind::Free { address, .. } => {
                return drop(state.events.remove(&Key::Block(*address)));
            }
            EventKind::Driver(change) => match state.apply_driver_change(*change) {
                Some(key) => key,
                None => return,
            },
            EventKind::Sample(Sample::Gpu { gpu, .. }) => Key::Sample(Some(*gpu)),
            EventKind::Sample(Sample::Host { .. }) => Key::Sample(None),
            EventKind::Polled(polled) => Key::Polled(discriminant(polled), polled.device()),
            EventKind::OutOfMemory { .. } | EventKind::Call { .. } | EventKind::Mark(_) => return,
            EventKind::Fact(fact) => match **fact {
                Fact::Exited | Fact::Exec => return drop(self.processes.remove(&event.process)),
                Fact::Alert(_)
                | Fact::Closed
                | Fact::Lost { .. }
                | Fact::Resumed
                | Fact::OomKilled { .. } => return,
                _ => state.apply_fact(self.count, event, fact),
            },
        };
        state.events.insert(key, (self.count, event.clone()));
    }

    /// Drops all other processes: a sample that arrives after an exit would keep its process
    /// forever.
    pub fn retain_processes(&mut self, is_known: impl Fn(ProcessId) -> bool) {
        self.processes.retain(|&id, _| id == ProcessId::NODE || is_known(id));
    }

    /// The checkpoint's events, all stamped `time` and followed by [`Fact::Resumed`].
    pub fn events(&self, time: Nanos) -> Vec<Event> {
        let mut events: Vec<_> =
            self.processes.values().flat_map(ProcessState::to_replay).collect();
        // GPU snapshots are matched with the processes' own samples, so they come after those.
        events.sort_by_key(|(position, event)| {
            (matches!(event.as_fact(), Some(Fact::Card(_))), *position)
        });
        let events = events.into_iter().map(|(_, event)| Event { time, ..event });
        events.chain([Event::fact(time, ProcessId::NODE, Fact::Resumed)]).collect()
    }
}

impl ProcessState {
    /// Returns the key to store the change under, or `None` if it only ends earlier changes.
    fn apply_driver_change(&mut self, change: DriverChange) -> Option<Key> {
        let ended = match change {
            DriverChange::Allocated { address, .. } => return Some(Key::Allocation(address)),
            DriverChange::Created { handle, .. } => return Some(Key::Handle(handle)),
            DriverChange::Mapped { address, .. } => return Some(Key::Mapping(address)),
            DriverChange::RangeReserved { address, .. } => return Some(Key::Range(address)),
            DriverChange::ContextOpened { device } => return Some(Key::Context(device)),
            DriverChange::Retained { .. } => return None,
            DriverChange::Freed { address, .. } => Key::Allocation(address),
            DriverChange::Released { handle } => Key::Handle(handle),
            DriverChange::RangeFreed { address } => Key::Range(address),
            DriverChange::Unmapped { address, size } => {
                self.events.retain(
                    |key, _| !matches!(key, Key::Mapping(at) if at.wrapping_sub(address) < size),
                );
                return None;
            }
            DriverChange::ContextClosed { device, context } => {
                self.events.retain(|_, (_, event)| {
                    !matches!(event.kind, EventKind::Driver(DriverChange::Allocated { device: on, context: of, .. }) if (on, of) == (device, context))
                });
                return None;
            }
        };
        self.events.remove(&ended);
        None
    }

    fn apply_fact(&mut self, position: u64, event: &Event, fact: &Fact) -> Key {
        let text_key =
            |text: &str| std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, text);
        let (device, id) = match fact {
            Fact::Frame { id, .. } | Fact::Stack { id, .. } | Fact::Range { id, .. } => {
                (None, (*id).into())
            }
            Fact::Function { id, .. } => (None, (*id).into()),
            Fact::Card(snapshot) => (None, snapshot.gpu.into()),
            Fact::Library { path: text, .. } | Fact::Note { text } => (None, text_key(text)),
            Fact::EarlierPeaks { device, .. } => (Some(*device), 0),
            Fact::Blocks { device, purpose, table } => {
                if *purpose != TableReason::Look {
                    let live = table
                        .blocks()
                        .filter(|(.., block)| block.state == BlockState::ActiveAllocated);
                    let mut old: FxHashMap<_, _> = self.events.extract_if(|_, (_, it)| matches!(it.kind, EventKind::Alloc { device: on, .. } if on == *device)).collect();
                    let totals = PoolTotals {
                        allocated: table.bytes_in(BlockState::ActiveAllocated),
                        reserved: table.reserved(),
                    };
                    self.totals.insert(*device, totals);
                    for (_, address, block) in live {
                        let kind = EventKind::Alloc {
                            device: *device,
                            address,
                            size: block.size,
                            totals: Some(totals),
                        };
                        let inherited = || {
                            (
                                position,
                                Event {
                                    stack: BEFORE_TRACING,
                                    ..Event::new(event.time, event.process, kind)
                                },
                            )
                        };
                        self.events.insert(
                            Key::Block(address),
                            old.remove(&Key::Block(address)).unwrap_or_else(inherited),
                        );
                    }
                }
                (Some(*device), 0)
            }
            _ => (None, 0),
        };
        Key::Fact(discriminant(fact), device, id)
    }

    /// The events to replay. Their totals count up to the current ones, so that no old peak
    /// returns.
    fn to_replay(&self) -> Vec<(u64, Event)> {
        let mut events: Vec<_> = self.events.values().cloned().collect();
        events.sort_by_key(|&(position, _)| std::cmp::Reverse(position));
        let mut remaining = self.totals.clone();
        events.retain_mut(|(_, event)| {
            match &mut event.kind {
                EventKind::Alloc { device, size, totals: Some(totals), .. } => {
                    let remaining = remaining.entry(*device).or_insert(*totals);
                    *totals = *remaining;
                    remaining.allocated = remaining.allocated.saturating_sub(*size);
                }
                EventKind::Polled(Polled::Bytes { device, allocated, reserved }) => {
                    reserved.iter_mut().chain([allocated]).for_each(|it| it.peak = it.current);
                    return !self.totals.contains_key(device);
                }
                EventKind::Fact(fact) => {
                    if let Fact::Blocks { purpose, .. } = &mut **fact {
                        *purpose = TableReason::Look;
                    }
                }
                _ => {}
            }
            true
        });
        events.reverse();
        events
    }
}
