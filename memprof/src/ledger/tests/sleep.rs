//! Segments of a pluggable allocator, which are unmapped and mapped again under live blocks.

use super::*;
use crate::model::DriverChange::{Created, Mapped, RangeFreed, RangeReserved, Released, Unmapped};

const SLOT: u64 = 1000;

/// A server with up to four segments of one block each, and what it has told the tracer.
#[derive(Default)]
struct Server {
    /// Each segment's size, and whether it is mapped.
    segments: BTreeMap<u64, (u64, bool)>,
    peak_mapped: u64,
    events: Vec<Event>,
}

impl Server {
    fn emit(&mut self, kind: EventKind) {
        self.events.push(Event::new(self.events.len() as Nanos, ProcessId::new(7, 1), kind));
    }

    fn bytes(&self, is_wanted: fn(bool) -> bool) -> u64 {
        self.segments.values().filter(|it| is_wanted(it.1)).map(|it| it.0).sum()
    }

    fn set_mapped(&mut self, address: u64, size: u64, is_mapped: bool) {
        let handle = address;
        let calls = match is_mapped {
            true => [Created { device: GPU, handle, size }, Mapped { handle, address, size }],
            false => [Unmapped { address, size }, Released { handle }],
        };
        calls.into_iter().for_each(|call| self.emit(EventKind::Driver(call)));
        self.segments.insert(address, (size, is_mapped));
        self.peak_mapped = self.peak_mapped.max(self.bytes(|it| it));
    }

    fn step(&mut self, address: u64, size: u64, frees: bool) {
        let all = self.bytes(|_| true);
        match self.segments.get(&address).copied() {
            None => {
                self.emit(EventKind::Driver(RangeReserved { address, size }));
                self.set_mapped(address, size, true);
                self.emit(reported_alloc(address, size, [all + size; 2]));
            }
            Some((size, is_mapped)) if frees => {
                let totals = Some(PoolTotals { allocated: all - size, reserved: all });
                self.emit(EventKind::Free { device: GPU, address, size, totals });
                if is_mapped {
                    self.set_mapped(address, size, false);
                }
                self.emit(EventKind::Driver(RangeFreed { address }));
                self.segments.remove(&address);
            }
            Some((size, is_mapped)) => self.set_mapped(address, size, !is_mapped),
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn a_pool_counts_once_however_it_sleeps_and_wherever_a_checkpoint_falls(
        steps in prop::collection::vec((1..5_u64, 1..SLOT, prop::bool::weighted(0.2)), 1..40),
        cut in any::<prop::sample::Index>(),
    ) {
        let (mut server, mut ends) = (Server::default(), Vec::new());
        for (slot, size, frees) in steps {
            server.step(slot * SLOT, size, frees);
            ends.push(server.events.len());
        }
        let (before, rest) = server.events.split_at(*cut.get(&ends));
        let checkpoint = Ledger::from_iter(before).checkpoint(before.len() as Nanos);
        let whole = Ledger::from_iter(&server.events);
        let mapped = Some(server.bytes(|it| it));
        for ledger in [&whole, &Ledger::from_iter(checkpoint.iter().chain(rest))] {
            prop_assert_eq!(account(ledger).pool.reserved.current(), Some(server.bytes(|_| true)));
            prop_assert_eq!(process(ledger).mapped_totals(GPU), (mapped, mapped));
            prop_assert_eq!(account(ledger).library_calls.live(), 0);
        }
        if let Some(sleep) = process(&whole).sleep(GPU) {
            prop_assert_eq!(sleep.peak_reserved(&account(&whole).pool), server.peak_mapped);
        }
    }
}
