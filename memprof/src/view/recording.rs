//! What a recording covers, and what it has lost.

use super::format::{UNKNOWN, counted, duration, plain};
use crate::analysis::RecordingSummary;
use crate::model::{Gap, LossReason};

/// As in `4.1 s on node-1 at level tensor: 14,318 events, none lost`.
pub(super) fn coverage(recording: &RecordingSummary) -> String {
    if let (Some(file), None) = (&recording.imported_from, &recording.started_at) {
        return format!("From {}", plain(file));
    }
    let level = match &recording.imported_from {
        Some(layout) => format!("from {}", plain(layout)),
        None => format!("at level {}", recording.level.map_or(UNKNOWN, |level| level.name())),
    };
    let host =
        recording.hostname.as_deref().map(|it| format!(" on {}", plain(it))).unwrap_or_default();
    let (time, events) =
        (duration(recording.duration_seconds), counted(recording.events, "event", "events"));
    let has_gap = recording.notes.iter().any(|note| Gap::of(note).is_some());
    let lost = if recording.lost_events.is_empty() && !has_gap { ", none lost" } else { "" };
    format!("{time}{host} {level}: {events}{lost}")
}

/// Why events are missing, a sentence or two for each reason.
pub(super) fn warnings(recording: &RecordingSummary) -> Vec<String> {
    let is_damaged = recording.notes.iter().any(|note| Gap::of(note) == Some(Gap::Damage));
    let losses = recording.lost_events.iter().map(|(reason, &number)| {
        let cause = match reason {
            LossReason::RingFull => "the ring buffer was full. A larger --ring-size prevents that",
            LossReason::CallTableFull => "the kernel could not keep a call's arguments",
            LossReason::Unreadable if is_damaged => "they could not be read",
            LossReason::Unreadable => "a call's results were swapped out",
            LossReason::NotWritten => {
                "the disk was full or too slow. Record to another disk with --output"
            }
        };
        let events = counted(number, "event was", "events were");
        format!("{events} lost, so counts and peaks may be too low: {cause}.")
    });
    let unclosed = (!recording.closed).then(|| {
        "the recording was not closed. memprof was killed, ran out of disk, or is still running."
            .into()
    });
    let gaps = recording.notes.iter().filter(|note| Gap::of(note).is_some());
    losses.chain(unclosed).chain(gaps.map(|note| plain(note))).collect()
}

/// The notes that are not among the [`warnings`].
pub(super) fn notes(recording: &RecordingSummary) -> impl Iterator<Item = String> {
    recording.notes.iter().filter(|note| Gap::of(note).is_none()).map(|note| plain(note))
}
