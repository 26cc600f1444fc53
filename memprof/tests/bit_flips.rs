//! No flipped bit changes what a recording says without a word of it.

#![expect(clippy::unwrap_used, reason = "a test's helpers may panic")]

use std::fs::{self, File};
use std::os::unix::fs::FileExt as _;
use std::path::Path;
use std::time::UNIX_EPOCH;

use memprof::model::{Event, ExitStatus, Extension, Fact, Gap, LossReason};
use memprof::recording::{self, Writer};
use proptest::prelude::RngExt as _;
use proptest::test_runner::{RngAlgorithm, TestRng};

const FLIPS: usize = 1000;
const COMMIT_EVENTS: usize = 60;
const PAGE_BYTES: usize = 4096;
const INTERIOR_PAGE: u8 = 5;

fn recover(path: impl AsRef<Path>) -> anyhow::Result<Vec<Event>> {
    let mut events = Vec::new();
    recording::recover(path.as_ref(), |event| events.push(event.clone())).map(|()| events)
}

/// A real PyTorch job that ends in an OOM, without most of its training steps.
fn job() -> Vec<Event> {
    let events = recover("tests/format-1.memprof").unwrap();
    let (count, mut position) = (events.len(), 0..);
    let is_kept = |event: &Event| {
        !(1200..count - 800).contains(&position.next().unwrap()) || event.as_fact().is_some()
    };
    let events: Vec<_> = events.into_iter().filter(is_kept).collect();
    assert!(events[events.len() - 800..].iter().any(|event| event.kind.is_out_of_memory()));
    events
}

#[derive(Debug, Default)]
struct Outcomes {
    identical: usize,
    /// Damage was reported, and the last event was still read.
    read_past: usize,
    /// Damage was reported, and took the last event.
    cut_short: usize,
    error: usize,
}

/// Writes `events` in many commits, and flips in turn each bit that `choose` picks from the file.
fn flip(events: &[Event], is_closed: bool, choose: impl FnOnce(&[u8]) -> Vec<usize>) -> Outcomes {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("a.memprof");
    let mut writer = Writer::create(&path).unwrap();
    events.chunks(COMMIT_EVENTS).for_each(|commit| writer.append(commit).unwrap());
    if is_closed {
        writer.close().unwrap();
    }
    let bytes = fs::read(&path).unwrap();
    assert_eq!([2, 3].map(|root| bytes[root * PAGE_BYTES]), [INTERIOR_PAGE; 2]);

    let file = File::options().write(true).open(&path).unwrap();
    let mut outcomes = Outcomes::default();
    for bit in choose(&bytes) {
        let offset = bit / 8;
        file.write_all_at(&[bytes[offset] ^ 1 << (bit % 8)], offset as u64).unwrap();
        // The reader would wait for the writer of a file that has just changed.
        file.set_modified(UNIX_EPOCH).unwrap();
        match recover(&path) {
            Ok(found) if found == events => outcomes.identical += 1,
            Ok(found) if has_last_event(found.as_slice(), events, bit) => outcomes.read_past += 1,
            Ok(_) => outcomes.cut_short += 1,
            Err(error) => {
                let message = error.to_string();
                assert!(message.contains("is damaged"), "bit {bit}: {message}");
                assert!(message.contains("copy the original"), "bit {bit}: {message}");
                outcomes.error += 1;
            }
        }
        file.write_all_at(&bytes[offset..=offset], offset as u64).unwrap();
    }
    println!("{} bytes, closed: {is_closed}, {outcomes:?}", bytes.len());
    outcomes
}

/// Requires that `found` is `written` less some events, with their exact count and a note.
fn has_last_event(found: &[Event], written: &[Event], bit: usize) -> bool {
    let (note, found) = found.split_last().unwrap();
    let Some(Fact::Note { text }) = note.as_fact() else { panic!("bit {bit} is a silent change") };
    assert_eq!(Gap::of(text), Some(Gap::Damage), "bit {bit} is a silent change");

    let (mut rest, mut accounted) = (written.iter(), 0);
    for event in found {
        if let Some(Fact::Lost { reason: LossReason::Unreadable, count }) = event.as_fact() {
            accounted += *count as usize;
        } else {
            assert!(rest.any(|it| it == event), "bit {bit} made or moved {event:?}");
            accounted += 1;
        }
    }
    assert_eq!(accounted, written.len(), "bit {bit}: {text}");
    rest.len() == 0
}

fn flip_at_random(is_closed: bool) {
    let mut events = job();
    events.retain(|event| is_closed || event.as_fact() != Some(&Fact::Closed));
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[u8::from(is_closed); 32]);
    let outcomes = flip(&events, is_closed, |bytes| {
        (0..FLIPS).map(|_| random.random_range(0..bytes.len() * 8)).collect()
    });
    assert!(outcomes.read_past > FLIPS / 2 && outcomes.error < FLIPS / 20, "{outcomes:?}");
}

#[test]
fn a_flipped_bit_in_a_closed_recording_is_never_silent() {
    flip_at_random(true);
}

#[test]
fn a_flipped_bit_in_an_unclosed_recording_is_never_silent() {
    flip_at_random(false);
}

/// The fixture has the events of the format 1 fixture, and an exit code. Never write it again.
#[test]
fn format_2_still_opens() {
    let mut events = recover("tests/format-2.memprof").unwrap();
    let extension = |event: &Event| event.as_fact().and_then(Extension::of);
    let extensions: Vec<_> = events.iter().filter_map(extension).collect();
    assert_eq!(extensions, [Extension::Exit(ExitStatus::Code(1))]);
    events.retain(|event| extension(event).is_none());
    assert!(events == recover("tests/format-1.memprof").unwrap());
}
