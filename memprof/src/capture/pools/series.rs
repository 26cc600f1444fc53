//! Turns one device's readings into events. An allocator's peaks and counts start before the
//! trace, and the job can reset them at any time.

use crate::allocator::Totals;
use crate::model::{Counts, EventKind, Fact, PeakStat, Polled};

#[derive(Debug)]
pub struct PoolSeries {
    last: Totals,
    counts: Counts,
    /// The allocated and reserved bytes that were last emitted.
    sent_bytes: Option<(u64, Option<u64>)>,
    sent_counts: Option<Counts>,
    /// The peaks of allocated and reserved since bytes were last emitted.
    peaks: (u64, u64),
}

/// Whether the activity before a pool's first reading is part of the trace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PriorActivity {
    Traced,
    Untraced,
    /// It was not traced, but its counts are wanted, as in a snapshot.
    UntracedWithCounts,
}

impl PoolSeries {
    pub fn new(first: Totals, prior: PriorActivity, events: &mut Vec<EventKind>) -> Self {
        let mut last = first;
        if prior == PriorActivity::Traced {
            (last.allocated, last.reserved) = Default::default();
        } else {
            let (allocated, reserved) = (first.allocated.peak, first.reserved.map(|it| it.peak));
            events.push(Fact::EarlierPeaks { device: first.device, allocated, reserved }.into());
        }
        if prior != PriorActivity::Untraced {
            last.counts = Counts::default();
        }
        Self { last, counts: Counts::default(), sent_bytes: None, sent_counts: None, peaks: (0, 0) }
    }

    pub fn last(&self) -> Totals {
        self.last
    }

    pub fn advance(&mut self, now: Totals) {
        self.advance_peaks(now);
        let (old, new) = (self.last.counts, now.counts);
        let was_reset = new.allocations < old.allocations || new.frees < old.frees;
        let add = |sum: Option<u64>, old: Option<u64>, new: Option<u64>| {
            let old = old.filter(|&old| !was_reset && Some(old) <= new).unwrap_or(0);
            new.map(|new| sum.unwrap_or(0).saturating_add(new - old)).or(sum)
        };
        let sum = self.counts;
        self.counts = Counts {
            allocations: add(Some(sum.allocations), Some(old.allocations), Some(new.allocations))
                .unwrap_or(0),
            frees: add(sum.frees, old.frees, new.frees),
            out_of_memory: add(sum.out_of_memory, old.out_of_memory, new.out_of_memory),
            retries: add(sum.retries, old.retries, new.retries),
        };
        self.last = now;
    }

    /// Takes the peaks and the failures, but none of the frees.
    pub fn advance_in_teardown(&mut self, now: Totals) {
        let last = self.last;
        let Counts { out_of_memory, retries, .. } = now.counts;
        self.advance_peaks(now);
        self.advance(Totals {
            counts: Counts { out_of_memory, retries, ..last.counts },
            ..self.last
        });
    }

    /// A peak that has changed was reached since the last reading, whether or not it was reset.
    fn advance_peaks(&mut self, now: Totals) {
        let follow = |highest: &mut u64, old: &mut PeakStat, new: PeakStat| {
            if std::mem::replace(&mut old.peak, new.peak) != new.peak {
                *highest = new.peak.max(*highest);
            }
        };
        follow(&mut self.peaks.0, &mut self.last.allocated, now.allocated);
        if let Some(reserved) = now.reserved {
            follow(&mut self.peaks.1, self.last.reserved.get_or_insert_default(), reserved);
        }
    }

    pub fn emit_bytes(&mut self, is_forced: bool, events: &mut Vec<EventKind>) {
        let Totals { device, allocated, reserved, .. } = self.last;
        let bytes = Some((allocated.current, reserved.map(|reserved| reserved.current)));
        let peaks = std::mem::take(&mut self.peaks);
        if std::mem::replace(&mut self.sent_bytes, bytes) != bytes || peaks != (0, 0) || is_forced {
            let with =
                |PeakStat { current, .. }, peak: u64| PeakStat { current, peak: peak.max(current) };
            let (allocated, reserved) =
                (with(allocated, peaks.0), reserved.map(|it| with(it, peaks.1)));
            events.push(EventKind::Polled(Polled::Bytes { device, allocated, reserved }));
        }
    }

    pub fn emit_counts(&mut self, events: &mut Vec<EventKind>) {
        let (device, counts) = (self.last.device, self.counts);
        if self.sent_counts.replace(counts) != Some(counts) {
            events.push(EventKind::Polled(Polled::Counts { device, counts }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Device;

    #[test]
    fn what_came_before_the_first_reading_counts_only_if_it_was_traced() {
        let (device, counts) = (Device::Gpu(0), Counts { allocations: 100, ..Counts::default() });
        let first =
            Totals { device, allocated: PeakStat { current: 5, peak: 90 }, reserved: None, counts };
        let earlier = Fact::EarlierPeaks { device, allocated: 90, reserved: None };
        for (prior, earlier, peak, allocations) in [
            (PriorActivity::Traced, None, 90, 100),
            (PriorActivity::Untraced, Some(earlier.clone()), 5, 0),
            (PriorActivity::UntracedWithCounts, Some(earlier), 5, 100),
        ] {
            let mut events = Vec::new();
            let mut series = PoolSeries::new(first, prior, &mut events);
            series.advance(first);
            series.emit_bytes(false, &mut events);
            series.emit_counts(&mut events);
            let polled = [
                Polled::Bytes { device, allocated: PeakStat { current: 5, peak }, reserved: None },
                Polled::Counts { device, counts: Counts { allocations, ..counts } },
            ];
            let expected = earlier.map(EventKind::from).into_iter();
            assert_eq!(events, Vec::from_iter(expected.chain(polled.map(EventKind::Polled))));
        }
    }

    #[test]
    fn resets_by_the_job_lose_no_peak_and_no_count() {
        let reading = |(current, peak, allocations)| Totals {
            device: Device::Gpu(0),
            allocated: PeakStat { current, peak },
            reserved: None,
            counts: Counts { allocations, ..Counts::default() },
        };
        let readings = [(5, 90, 100), (6, 90, 110), (7, 40, 3), (7, 40, 4)].map(reading);
        let mut events = Vec::new();
        let mut series = PoolSeries::new(readings[0], PriorActivity::Untraced, &mut events);
        for reading in readings {
            series.advance(reading);
            series.emit_bytes(false, &mut events);
        }
        let peaks = events.iter().filter_map(|event| match event {
            EventKind::Polled(Polled::Bytes { allocated, .. }) => Some(allocated.peak),
            _ => None,
        });
        assert_eq!((peaks.collect::<Vec<_>>(), series.counts.allocations), (vec![5, 6, 40], 14));
    }
}
