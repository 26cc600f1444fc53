//! A number over time: its value, its exact peak, and a bounded history that never drops a peak.

use super::downsampler::{Downsampler, Mergeable};
use crate::model::Nanos;

/// Spans start at 2^20 ns, about a millisecond.
const MIN_SPAN_LOG2: u32 = 20;

#[derive(Clone, Debug, Default)]
pub struct TimeSeries {
    current: Option<u64>,
    peak: Option<(u64, Nanos)>,
    /// A peak from before the trace.
    earlier_peak: Option<u64>,
    last_rise: Option<Nanos>,
    /// The time of the last value, and the highest that was set at that time.
    last_instant: (Nanos, Option<u64>),
    /// The integral of the value over time, the time that it covers, and the time that it ends at.
    area: (u128, Nanos, Nanos),
    /// A span in which the value was not set is left out.
    spans: Downsampler<Span>,
}

#[derive(Clone, Copy, Debug)]
struct Span {
    /// When the value was first set in the span.
    time: Nanos,
    highest: Option<u64>,
    last: Option<u64>,
}

impl Mergeable for Span {
    /// A plot has fewer columns than this.
    const MAX_POINTS: usize = 1024;

    fn bucket(&self, level: u32) -> u64 {
        self.time >> (MIN_SPAN_LOG2 + level)
    }

    #[inline]
    fn merge(&mut self, later: Self) {
        self.highest = self.highest.max(later.highest);
        self.last = later.last;
    }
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

    pub(crate) fn last_set(&self) -> Option<Nanos> {
        self.current.map(|_| self.area.2)
    }

    /// A poll gives the peak since the last one, and then the current value at the same time.
    pub(crate) fn highest_at_last_set(&self) -> Option<u64> {
        self.last_instant.1
    }

    pub(crate) fn last_rise(&self) -> Option<Nanos> {
        self.last_rise
    }

    pub(super) fn earlier_peak(&self) -> Option<u64> {
        self.earlier_peak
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
        if value > self.current {
            self.last_rise = Some(time);
        }
        self.current = value;
        let (last_time, highest) = self.last_instant;
        self.last_instant = (time, if time == last_time { highest.max(value) } else { value });
        if value > self.traced_peak() {
            self.peak = value.map(|value| (value, time));
        }
        self.spans.push(Span { time, highest: value, last: value });
    }

    /// The time-weighted mean, over the time up to `end` in which the value was known.
    pub fn average(&self, end: Nanos) -> Option<u64> {
        let (area, length, _) = self.area_until(end);
        area.checked_div(length.into()).map(|average| average as u64).or(self.current)
    }

    /// For how long the value was known, up to `end`.
    pub(crate) fn known_duration(&self, end: Nanos) -> Nanos {
        self.area_until(end).1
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

    /// The highest value since `time`. In a long run, the spans are wide and it looks further back.
    pub fn highest_since(&self, time: Nanos) -> Option<u64> {
        let (spans, level) = (self.spans.points(), self.spans.level());
        let first =
            spans.partition_point(|span| span.bucket(level) < time >> (MIN_SPAN_LOG2 + level));
        let carried = spans[..first].last().and_then(|span| span.last);
        spans[first..].iter().map(|span| span.highest).fold(carried, Option::max)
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
        let level = self.spans.level();
        let part_of = |span: &Span| {
            let time = (span.bucket(level) << (MIN_SPAN_LOG2 + level)).clamp(start, end.max(start));
            (u128::from(time - start) * count as u128 / length) as usize
        };
        let mut spans = self.spans.points().iter().peekable();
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
