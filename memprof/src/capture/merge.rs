//! Interleaves the sampler's events with the collector's, by time.

use std::collections::VecDeque;

use crate::model::{Event, Nanos};

/// Merges into `probed` the `samples` up to `complete_until`. Later samples stay queued, because
/// the collector may still send events that precede them.
pub fn merge_samples(
    probed: Vec<Event>,
    samples: &mut VecDeque<Event>,
    complete_until: Nanos,
) -> Vec<Event> {
    if samples.is_empty() {
        return probed;
    }
    let mut merged = Vec::with_capacity(probed.len() + samples.len());
    let mut due = |until: Nanos| samples.pop_front_if(|sample| sample.time <= until);
    for event in probed {
        merged.extend(std::iter::from_fn(|| due(event.time)));
        merged.push(event);
    }
    merged.extend(std::iter::from_fn(|| due(complete_until)));
    merged
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Fact, ProcessId, Sample};

    fn probed(time: Nanos) -> Event {
        Event::fact(time, ProcessId::new(7, 1), Fact::Exec)
    }

    fn sample(time: Nanos) -> Event {
        Event::sample(time, ProcessId::NODE, Sample::Gpu { gpu: 0, used: None })
    }

    #[test]
    fn samples_are_interleaved_by_time_and_go_first_on_a_tie() {
        let mut samples = [5, 20, 25].map(sample).into();
        assert_eq!(
            merge_samples(vec![probed(10), probed(20)], &mut samples, 30),
            [sample(5), probed(10), sample(20), probed(20), sample(25)]
        );
    }

    #[test]
    fn a_sample_waits_until_the_collector_has_reached_its_time() {
        let mut samples = [sample(40)].into();
        assert_eq!(merge_samples(Vec::new(), &mut samples, 39), []);
        assert_eq!(merge_samples(vec![probed(39)], &mut samples, 40), [probed(39), sample(40)]);
    }
}
