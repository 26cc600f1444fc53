//! How much of a page one track's history may fill.

use super::catalog::MAX_SITES;

/// The events that a page has one by one.
const MAX_EXACT_EVENTS: f64 = 300_000.0;
/// The changes between the moments that are kept outside those events: by source, and by block.
const MAX_SUMMARY_CHANGES: f64 = 200_000.0;
const MAX_MOMENTS: f64 = 1024.0;
const MIN_MOMENTS: usize = 32;
const MIN_SITES: usize = 250;
/// An interval of the summary is the survey's, halved this many times.
const MAX_REFINEMENT: i32 = 2;

#[derive(Clone, Copy, Debug)]
pub(in crate::analysis) struct Allowance {
    pub(super) events: u64,
    pub(super) changes: usize,
    pub(super) moments: usize,
    pub(super) sites: usize,
    /// Negative for intervals that are wider than the survey's.
    pub(super) refinement: i32,
}

impl Allowance {
    /// Divides `scale` times a page among tracks that have the given numbers of events. The main
    /// track may have as much as all others together, and what a track does not need goes to the rest.
    pub fn divide(events: &[u64], main: Option<usize>, scale: f64) -> Vec<Self> {
        let weight = |index| if Some(index) == main { events.len().max(2) - 1 } else { 1 } as f64;
        let mut order = Vec::from_iter(0..events.len());
        let need = |&index: &usize| events[index] as f64 / weight(index);
        order.sort_by(|a, b| need(a).total_cmp(&need(b)));
        let all_weights: f64 = order.iter().map(|&index| weight(index)).sum();
        let mut all =
            Vec::from_iter((0..events.len()).map(|it| Self::of(scale * weight(it) / all_weights)));
        let (mut left, mut weights) = (scale * MAX_EXACT_EVENTS, all_weights);
        for index in order {
            all[index].events = events[index].min((left * weight(index) / weights) as u64);
            (left, weights) = (left - all[index].events as f64, weights - weight(index));
        }
        all
    }

    pub(super) fn of(share: f64) -> Self {
        Self {
            events: (share * MAX_EXACT_EVENTS) as u64,
            changes: (share * MAX_SUMMARY_CHANGES) as usize,
            moments: MIN_MOMENTS.max((share * MAX_MOMENTS) as usize),
            sites: MIN_SITES.max((2.0 * share * MAX_SITES as f64) as usize),
            refinement: MAX_REFINEMENT + (2.0 * share).log2().clamp(-6.0, 0.0) as i32,
        }
    }
}
