//! A number over time: its value, its exact peak, and a bounded history that never drops a peak.

use crate::model::Nanos;

/// More spans than any plot has columns.
const MAX_SPANS: usize = 1024;
/// Spans start about a millisecond wide.
const FINEST_SHIFT: u32 = 20;

#[derive(Clone, Debug, Default)]
pub struct TimeSeries {
    current: Option<u64>,
    peak: Option<(u64, Nanos)>,
    /// A peak from before the trace.
    earlier_peak: Option<u64>,
    /// The sum of value times time, for how long a time, and up to when.
    area: (u128, Nanos, Nanos),
    /// Only those in which the value was set.
    spans: Vec<Span>,
    /// How often the spans' width has doubled.
    doublings: u32,
}

#[derive(Clone, Copy, Debug)]
struct Span {
    index: u64,
    highest: Option<u64>,
    last: Option<u64>,
}

impl TimeSeries {
    pub fn current(&self) -> Option<u64> {
        self.current
    }

    pub fn peak(&self) -> Option<u64> {
        self.traced_peak().max(self.earlier_peak)
    }

    pub fn traced_peak(&self) -> Option<u64> {
        self.peak.map(|(value, _)| value)
    }

    pub fn record_earlier_peak(&mut self, peak: Option<u64>) {
        self.earlier_peak = self.earlier_peak.max(peak);
    }

    /// When the peak was first reached, unless that was before the trace.
    pub fn peak_time(&self) -> Option<Nanos> {
        self.peak.filter(|&(value, _)| Some(value) >= self.earlier_peak).map(|(_, time)| time)
    }

    /// `None` says that the value is unknown from now on.
    pub fn set(&mut self, time: Nanos, value: Option<u64>) {
        self.area = self.area_until(time);
        self.current = value;
        if value > self.traced_peak() {
            self.peak = value.map(|value| (value, time));
        }
        push(
            &mut self.spans,
            Span { index: time >> (FINEST_SHIFT + self.doublings), highest: value, last: value },
        );
        while self.spans.len() > MAX_SPANS {
            self.doublings += 1;
            for span in std::mem::take(&mut self.spans) {
                push(&mut self.spans, Span { index: span.index / 2, ..span });
            }
        }
    }

    /// Weighted by time, over the part up to `end` in which it was known.
    pub fn average(&self, end: Nanos) -> Option<u64> {
        let (area, length, _) = self.area_until(end);
        area.checked_div(length.into()).map(|average| average as u64).or(self.current)
    }

    fn area_until(&self, time: Nanos) -> (u128, Nanos, Nanos) {
        let (area, length, last) = self.area;
        let more = self.current.map_or(0, |_| time.saturating_sub(last));
        (
            area + u128::from(self.current.unwrap_or(0)) * u128::from(more),
            length + more,
            last.max(time),
        )
    }

    /// In a long run, it may look somewhat further back.
    pub fn highest_since(&self, time: Nanos) -> Option<u64> {
        let first =
            self.spans.partition_point(|span| span.index < time >> (FINEST_SHIFT + self.doublings));
        let carried = self.spans[..first].last().and_then(|span| span.last);
        self.spans[first..].iter().map(|span| span.highest).fold(carried, Option::max)
    }

    pub fn add(&mut self, time: Nanos, amount: u64) {
        self.set(time, Some(self.current.unwrap_or(0).saturating_add(amount)));
    }

    pub fn subtract(&mut self, time: Nanos, amount: u64) {
        self.set(time, self.current.map(|current| current.saturating_sub(amount)));
    }

    /// The highest value in each of `count` equal parts of `start..=end`.
    pub fn history(&self, start: Nanos, end: Nanos, count: usize) -> Vec<Option<u64>> {
        let length = u128::from(end.saturating_sub(start)) + 1;
        let part_of = |span: &Span| {
            let time = (span.index << (FINEST_SHIFT + self.doublings)).clamp(start, end.max(start));
            (u128::from(time - start) * count as u128 / length) as usize
        };
        let mut spans = self.spans.iter().peekable();
        let mut carried = None;
        (0..count)
            .map(|part| {
                let mut highest = carried;
                while let Some(span) = spans.next_if(|span| part_of(span) <= part) {
                    highest = highest.max(span.highest);
                    carried = span.last;
                }
                highest
            })
            .collect()
    }
}

/// A time that runs backwards, as between CPUs, joins the latest span.
fn push(spans: &mut Vec<Span>, span: Span) {
    match spans.last_mut() {
        Some(latest) if latest.index >= span.index => {
            latest.highest = latest.highest.max(span.highest);
            latest.last = span.last;
        }
        _ => spans.push(span),
    }
}

/// Bytes held, and the allocations and frees that made them so.
#[derive(Clone, Debug, Default)]
pub struct AllocationCounter {
    pub bytes: TimeSeries,
    pub allocations: u64,
    pub frees: u64,
}

impl AllocationCounter {
    pub fn allocate(&mut self, time: Nanos, size: u64) {
        self.allocations += 1;
        self.bytes.add(time, size);
    }

    pub fn free(&mut self, time: Nanos, size: u64) {
        self.frees += 1;
        self.bytes.subtract(time, size);
    }

    pub fn is_used(&self) -> bool {
        self.allocations > 0 || self.frees > 0
    }
}
