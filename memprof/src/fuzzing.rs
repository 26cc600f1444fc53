//! Feeds any bytes to one of the parsers: for `cargo xtask fuzz`, and to replay `fuzz/corpus`.

mod sample_heap;

use std::path::Path;
use std::time::Instant;

pub(crate) use self::sample_heap::SampleHeap;
#[cfg(test)]
pub(crate) use self::sample_heap::walk;
use crate::allocator::MemoryReader;
use crate::allocator::torch::CachingAllocator;
use crate::analysis::whatif::{Run, Scenario, play_events, what_if};
use crate::analysis::{Detail, History, Plots, Report};
use crate::binary::{aarch64, x86_64};
use crate::cpython::line_table;
use crate::ledger::Ledger;
use crate::model::{BlockState, Device, Event, Fact, Gap, Keys};
use crate::recording::{chunk, recover};
use crate::{import, view};

/// The first byte chooses the parser.
pub fn parse(input: &[u8]) {
    match input {
        [b'r', rest @ ..] => recording(rest),
        [b'd', rest @ ..] => damaged_recording(rest),
        [b'i', rest @ ..] => imported_file(rest),
        [b'l', a, b, rest @ ..] => line_tables(rest, u16::from_le_bytes([*a, *b]).into()),
        [b'a', rest @ ..] => allocator(rest),
        [b'h', rest @ ..] => damaged_heap(rest),
        [b'p', rest @ ..] => probe_points(rest),
        _ => {}
    }
}

pub(crate) fn report(events: &[Event]) {
    let ledger = Ledger::from_iter(events);
    let detail = Detail { blocks: true, timeline_points: Some(7), ..Detail::default() };
    let mut summary = Report::of(None, &ledger, detail);
    summary.lists_tensors = true;
    let play = play_events(events);
    summary.replay(&ledger, &play, true).expect("events in memory can be played");
    summary.optimize();
    let run = Run { path: Path::new("fuzz"), ledger: &ledger, play: &play, batch: None };
    for run in [run, Run { batch: Some(2), ..run }] {
        let answer = what_if(&[run], &Scenario::default(), &|_, _| {});
        std::hint::black_box(answer.map(|it| view::what_if(&it).to_string()).ok());
    }
    std::hint::black_box(view::short_report(&summary).to_string());
    let mut plots = Plots::of(None, &ledger, Keys::Shown);
    plots.tracks.iter().for_each(|track| drop(History::coarse(track)));
    plots.add_histories(&play, Keys::Shown).expect("events in memory can be played");
    std::hint::black_box((view::full_report(&summary).to_string(), plots));
}

/// Facts as lines of JSON, a zero, and a chunk before its compression.
fn recording(bytes: &[u8]) {
    let mut parts = bytes.splitn(2, |&byte| byte == 0);
    let facts = parts.next().unwrap_or_default().split(|&byte| byte == b'\n');
    let facts = facts.filter_map(|line| serde_json::from_slice(line).ok());
    let mut events: Vec<_> = facts.map(|(process, fact)| Event::fact(0, process, fact)).collect();
    let chunk = zstd::encode_all(parts.next().unwrap_or_default(), -9).ok();
    chunk::decode(&chunk.unwrap_or_default(), |event| events.push(event));
    report(&events);
}

/// Changes to a real recording: each is an offset of three bytes, and the byte to put there.
fn damaged_recording(changes: &[u8]) {
    let events_in = |bytes: &[u8]| {
        let file = tempfile::NamedTempFile::new().ok()?;
        std::fs::write(&file, bytes).ok()?;
        // The reader would wait for the writer of a file that has just changed.
        file.as_file().set_modified(std::time::UNIX_EPOCH).ok()?;
        let mut events = Vec::new();
        recover(file.path(), |event| events.push(event.clone())).ok().map(|()| events)
    };
    let intact = include_bytes!("../tests/format-2.memprof");
    let mut bytes = intact.to_vec();
    for &[a, b, c, value] in changes.as_chunks().0 {
        bytes[u32::from_le_bytes([a, b, c, 0]) as usize % intact.len()] = value;
    }
    let Some(events) = events_in(&bytes) else { return };
    let last = events.last().and_then(Event::as_fact);
    if matches!(last, Some(Fact::Note { text }) if Gap::of(text) == Some(Gap::Damage)) {
        report(&events);
    } else {
        assert!(Some(events) == events_in(intact), "the events changed without a note");
    }
}

/// Changes to a job's heap: each is a word's index, how to make its new value, and another index.
fn damaged_heap(changes: &[u8]) {
    let mut heap = SampleHeap::job();
    let count = heap.words.len();
    for &[a, b, how, c, d] in changes.as_chunks().0 {
        let [target, source] = [[a, b], [c, d]].map(|it| usize::from(u16::from_le_bytes(it)));
        let other = heap.words[source % count];
        heap.words[target % count] = match how % 4 {
            0 => other,
            1 => Heap::BASE + 8 * (source % count) as u64,
            2 => (source as u64).rotate_left((how / 4).into()),
            _ => !other,
        };
    }
    for device in heap.walk(10_000).map(|walk| walk.devices).unwrap_or_default() {
        assert_eq!(device.explained(), device.tensors.iter().map(|it| it.bytes).sum::<u64>());
        assert!(device.holders.iter().all(|it| it.graph_bytes <= it.bytes));
    }
}

fn imported_file(bytes: &[u8]) {
    if let Ok(import::Content::Traces(traces)) =
        import::from_reader(Path::new("/nonexistent/file"), bytes)
    {
        traces.into_iter().take(3).for_each(|trace| report(&trace.into_events()));
    }
}

fn line_tables(table: &[u8], offset: u64) {
    for line_at in [line_table::in_3_9, line_table::in_3_10, line_table::in_3_11] {
        std::hint::black_box(line_at(table, offset));
    }
}

fn probe_points(code: &[u8]) {
    let points = x86_64::exits(code).returns.into_iter().chain([x86_64::entry_probe_offset(code)]);
    points.for_each(|point| assert!(point == 0 || point < code.len() as u64));
    std::hint::black_box((x86_64::wrapped_functions(code), x86_64::returned_field_offset(code)));
    std::hint::black_box((x86_64::deleted_size(code), aarch64::deleted_size(code)));
    std::hint::black_box(aarch64::truncated_double_field(code));
}

/// Memory that starts at [`Heap::BASE`].
#[derive(Clone, Debug)]
pub(crate) struct Heap(pub Vec<u64>);

impl Heap {
    pub const BASE: u64 = 1 << 32;
}

impl MemoryReader for Heap {
    fn gather(&self, spans: &[(u64, usize)]) -> Vec<u64> {
        let word =
            |address: u64| self.0.get((address.checked_sub(Self::BASE)? / 8) as usize).copied();
        let addresses = spans.iter().flat_map(|&(start, count)| {
            (0..count as u64).map(move |index| start.wrapping_add(index * 8))
        });
        addresses.map(|address| word(address).unwrap_or(0)).collect()
    }
}

fn allocator(bytes: &[u8]) {
    let heap = Heap(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect());
    let found = CachingAllocator::find(&heap, Heap::BASE).ok();
    if let Some((totals, table)) =
        found.and_then(|it| it.table(&heap, Device::Gpu(0), Instant::now()))
    {
        assert_eq!(table.bytes_in(BlockState::ActiveAllocated), totals.allocated.current);
    }
}

#[test]
fn the_corpus_is_parsed_without_a_panic() {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz/corpus");
    let inputs = dir.read_dir().unwrap().map(|file| std::fs::read(file.unwrap().path()).unwrap());
    assert!(inputs.inspect(|input| parse(input)).count() >= 5);
}
