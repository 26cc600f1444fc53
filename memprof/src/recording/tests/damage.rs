//! What is read from a damaged recording, and what is said of it.

use std::collections::BTreeSet;

use super::*;
use crate::model::LossReason;

const SECOND: u64 = 1_000_000_000;
const PAGE_BYTES: usize = 4096;
const FACTS_ROOT: usize = 2 * PAGE_BYTES;
const CHUNKS_ROOT: usize = 3 * PAGE_BYTES;
const COMMITS: u64 = 40;
const COMMIT_EVENTS: u64 = 100;

const TO_FORMAT_1: &str = "
    PRAGMA user_version = 1;
    CREATE TABLE old AS SELECT closed_at_position FROM state;
    DROP TABLE state; ALTER TABLE old RENAME TO state;
    ALTER TABLE facts DROP facts_before; ALTER TABLE facts DROP checksum;
    ALTER TABLE chunks DROP facts_before; ALTER TABLE chunks DROP checksum;";

/// Commit N spans second N. Every tenth event is a fact, and no two events are equal.
struct Recording {
    _dir: TempDir,
    path: PathBuf,
    events: Vec<Event>,
}

/// What `recover` gave.
#[derive(Debug, Default)]
struct Recovered {
    /// The positions of the events that it did not give.
    missing: Vec<u64>,
    is_in_order: bool,
    lost: u64,
    notes: Vec<String>,
}

impl Recording {
    fn new(format: u8, is_closed: bool) -> Self {
        let (_dir, path, mut writer) = create();
        let event = |position: u64| {
            let (time, process) = (position * SECOND / COMMIT_EVENTS, ProcessId(1));
            if position.is_multiple_of(10) {
                return Event::fact(time, process, Fact::Note { text: "x".repeat(100) });
            }
            let address = position.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(position as u32);
            let free = EventKind::Free { device: Device::Cpu, address, size: 0, totals: None };
            Event::new(time, process, free)
        };
        let events: Vec<_> = (0..COMMITS * COMMIT_EVENTS).map(event).collect();
        events.chunks(COMMIT_EVENTS as usize).for_each(|commit| writer.append(commit).unwrap());
        if is_closed {
            writer.close().unwrap();
        }
        if format == 1 {
            execute(&path, TO_FORMAT_1);
        }
        Self { _dir, path, events }
    }

    /// Each format, closed and not.
    fn all() -> impl Iterator<Item = Self> {
        [(1, false), (1, true), (2, false), (2, true)].into_iter().map(|it| Self::new(it.0, it.1))
    }

    fn edit(&self, change: impl FnOnce(&mut Vec<u8>)) -> &Self {
        let mut bytes = fs::read(&self.path).unwrap();
        change(&mut bytes);
        fs::write(&self.path, bytes).unwrap();
        self
    }

    fn execute(&self, statements: &str) -> &Self {
        execute(&self.path, statements);
        self
    }

    fn error(&self) -> String {
        backdate(&self.path);
        recovered(&self.path).map(drop).unwrap_err().to_string()
    }

    /// Also checks that `read` fails exactly if there is a note of damage.
    fn recover(&self) -> Recovered {
        backdate(&self.path);
        let (mut found, mut positions) = (Recovered::default(), Vec::new());
        for event in recovered(&self.path).unwrap() {
            match event.as_fact().filter(|_| event.process == ProcessId::NODE) {
                Some(Fact::Lost { reason: LossReason::Unreadable, count }) => found.lost += count,
                Some(Fact::Note { text }) => found.notes.push(text.clone()),
                _ => {
                    positions.push(event.time * COMMIT_EVENTS / SECOND);
                    assert_eq!(event, self.events[*positions.last().unwrap() as usize]);
                }
            }
        }
        found.is_in_order = positions.is_sorted_by(|a, b| a < b);
        let positions = BTreeSet::from_iter(positions);
        found.missing =
            (0..self.events.len() as u64).filter(|it| !positions.contains(it)).collect();
        assert!(found.notes.iter().all(|note| Gap::of(note) == Some(Gap::Damage)));
        assert_eq!(events_in(&self.path).is_err(), !found.notes.is_empty(), "{found:?}");
        found
    }
}

impl Recovered {
    #[track_caller]
    fn assert_says(&self, words: &str) {
        assert!(matches!(&self.notes[..], [note] if note.contains(words)), "{:?}", self.notes);
    }

    #[track_caller]
    fn assert_counts_what_is_missing(&self) {
        assert!(self.lost > 0 && self.lost == self.missing.len() as u64, "{self:?}");
        self.assert_says(&crate::model::words::count(self.lost));
    }
}

/// The offset of an interior page's pointer to its child `index`.
fn child_pointer(bytes: &[u8], page: usize, index: usize) -> usize {
    assert_eq!(bytes[page], 5, "not an interior page");
    page + usize::from(u16::from_be_bytes(*bytes[page + 12 + 2 * index..].first_chunk().unwrap()))
}

fn page_at(bytes: &[u8], pointer: usize) -> usize {
    (u32::from_be_bytes(*bytes[pointer..].first_chunk().unwrap()) as usize - 1) * PAGE_BYTES
}

#[test]
fn an_intact_recording_has_no_note() {
    for recording in Recording::all() {
        let found = recording.recover();
        assert!(found.missing.is_empty() && found.is_in_order && found.notes.is_empty());
    }
}

#[test]
fn a_bad_chunk_costs_only_its_events_and_the_note_says_when() {
    let change = "UPDATE chunks SET data = x'00' WHERE position = 501";
    let all: Vec<_> = Recording::all().map(|it| it.execute(change).recover()).collect();
    for found in &all {
        assert_eq!(found.missing, Vec::from_iter((500..600).filter(|it| it % 10 != 0)));
        found.assert_counts_what_is_missing();
    }
    all[0].assert_says("at least 90 events");
    all[2].assert_says(
        "The recording is damaged: 90 events are missing between 5.000 s and 6.000 s, so figures \
         and findings from 5.000 s on may be wrong. If it is a copy, copy the original again; \
         otherwise record again.",
    );
}

#[test]
fn a_malformed_fact_costs_only_itself() {
    for recording in Recording::all() {
        let found = recording.execute("UPDATE facts SET fact = '{' WHERE position = 550").recover();
        assert_eq!((&found.missing[..], found.lost, found.is_in_order), (&[550][..], 1, true));
        found.assert_says("1 event is missing between");
    }
}

#[test]
fn every_column_is_checked() {
    let facts = ["position", "time_ns", "process", "thread", "facts_before", "checksum"];
    let chunks = ["position", "time_ns", "events", "facts_before", "checksum"];
    let changes = (facts.map(|it| format!("facts SET {it} = {it} + 1 WHERE position = 550")))
        .into_iter()
        .chain(chunks.map(|it| format!("chunks SET {it} = {it} + 1 WHERE position = 501")))
        .chain(["facts SET fact = replace(fact, 'xx', 'xy') WHERE position = 550".into()]);
    for change in changes {
        let found = Recording::new(2, false).execute(&format!("UPDATE {change}")).recover();
        found.assert_counts_what_is_missing();
    }
    for column in ["closed_at_position", "format", "events", "facts", "time_ns", "checksum"] {
        let change = format!("UPDATE state SET {column} = {column} - 1");
        let found = Recording::new(2, true).execute(&change).recover();
        assert!(found.missing.is_empty());
        found.assert_says("events may be missing after 39.900 s");
    }
}

#[test]
fn a_bad_leaf_page_costs_only_its_rows() {
    for (root, max_missing) in [(FACTS_ROOT, 40), (CHUNKS_ROOT, 400)] {
        for recording in Recording::all() {
            recording.edit(|bytes| {
                let leaf = page_at(bytes, child_pointer(bytes, root, 2));
                bytes[leaf..][..PAGE_BYTES].fill(0);
            });
            let found = recording.recover();
            found.assert_counts_what_is_missing();
            assert!(found.lost <= max_missing, "{}", found.lost);
        }
    }
}

#[test]
fn a_pointer_to_a_later_leaf_or_to_its_own_page_costs_only_one_leaf() {
    for is_cycle in [false, true] {
        let recording = Recording::new(2, false);
        recording.edit(|bytes| {
            let [wrong, later] = [2, 9].map(|index| child_pointer(bytes, FACTS_ROOT, index));
            bytes[wrong + 3] = if is_cycle { 3 } else { bytes[later + 3] };
        });
        let found = recording.recover();
        found.assert_counts_what_is_missing();
        assert!(found.lost <= 40 && found.is_in_order, "{found:?}");
    }
}

/// Each of twelve interior pages has only the next as its children, so a scan would take years.
#[test]
fn a_tree_that_repeats_one_leaf_without_end_is_given_up() {
    let recording = Recording::new(2, true);
    recording.edit(|bytes| {
        let first_leaf = page_at(bytes, child_pointer(bytes, FACTS_ROOT, 0));
        let root = bytes[FACTS_ROOT..][..PAGE_BYTES].to_vec();
        let pointers: Vec<_> =
            (0..root[4].into()).map(|index| child_pointer(&root, 0, index)).chain([8]).collect();
        let spare = (5..).map(|page| page * PAGE_BYTES).filter(|&page| page != first_leaf).take(11);
        let chain: Vec<_> = [FACTS_ROOT].into_iter().chain(spare).chain([first_leaf]).collect();
        for &[page, child] in chain.array_windows() {
            bytes[page..][..PAGE_BYTES].copy_from_slice(&root);
            let number = (child / PAGE_BYTES + 1) as u32;
            for pointer in &pointers {
                bytes[page + pointer..][..4].copy_from_slice(&number.to_be_bytes());
            }
        }
    });
    recording.recover().assert_counts_what_is_missing();
}

#[test]
fn a_cell_count_that_hides_the_last_rows_of_an_unclosed_recording_is_damage() {
    for root in [FACTS_ROOT, CHUNKS_ROOT] {
        let recording = Recording::new(2, false);
        recording.edit(|bytes| {
            let last_leaf = page_at(bytes, root + 8);
            bytes[last_leaf + 4] -= 1;
        });
        recording.recover().assert_counts_what_is_missing();
    }
}

#[test]
fn a_recording_that_was_cut_short_gives_its_start_and_says_so() {
    for recording in Recording::all() {
        let found = recording.edit(|bytes| bytes.truncate(bytes.len() / 2)).recover();
        assert!(found.missing[0] > 1000 && found.missing.contains(&3999), "{found:?}");
        found.assert_says("missing");
    }
}

#[test]
fn many_damaged_places_make_one_note() {
    let change = "DELETE FROM chunks WHERE position % 200 = 101";
    let found = Recording::new(2, false).execute(change).recover();
    found.assert_says("1,800 events are missing in 20 places between 1.000 s and 39.990 s");
}

#[test]
fn a_lost_first_event_is_an_error() {
    for recording in Recording::all() {
        let error = recording.execute("UPDATE facts SET fact = '' WHERE position = 0").error();
        assert!(
            error.contains("its first event") && error.contains("copy the original"),
            "{error}"
        );
    }
}

#[test]
fn a_wrong_version_or_id_is_damage_and_turns_no_check_off() {
    for change in ["user_version = 0", "user_version = 3", "application_id = 0x4d505247"] {
        for recording in Recording::all() {
            let found = recording.execute(&format!("PRAGMA {change}")).recover();
            assert!(found.missing.is_empty());
            found.assert_says("its header is wrong");
        }
    }
    let change = "PRAGMA user_version = 1; UPDATE facts SET thread = 9 WHERE position = 550";
    assert_eq!(Recording::new(2, true).execute(change).recover().missing, [550]);
}

#[test]
fn a_newer_format_asks_for_an_upgrade() {
    for change in ["UPDATE state SET format = 3", "DROP TABLE state"] {
        let recording = Recording::new(2, true);
        let error = recording.execute(&format!("PRAGMA user_version = 3; {change}")).error();
        assert!(error.contains("format 3, from a newer memprof"), "{error}");
    }
}

#[test]
fn format_1_takes_a_last_commit_that_lacks_rows_for_a_torn_tail() {
    for table in ["facts", "chunks"] {
        let change = format!("DELETE FROM {table} WHERE position >= 3900");
        let found = Recording::new(1, false).execute(&change).recover();
        assert!(found.missing[0] >= 3900 && found.notes.is_empty(), "{found:?}");
    }
}

#[test]
fn format_1_reads_past_a_missing_row_or_a_wrong_position() {
    let changes =
        ["DELETE FROM facts WHERE position = 550", "DELETE FROM chunks WHERE position = 501"];
    for change in changes {
        Recording::new(1, false).execute(change).recover().assert_counts_what_is_missing();
    }
    let recording = Recording::new(1, false);
    recording.edit(|bytes| {
        // A cell starts with its size and its position, as variable-length integers.
        let leaf = page_at(bytes, child_pointer(bytes, FACTS_ROOT, 2));
        let cell = u16::from_be_bytes(*bytes[leaf + 10..].first_chunk().unwrap());
        let size_bytes = 1 + usize::from(bytes[leaf + usize::from(cell)] >> 7);
        bytes[leaf + usize::from(cell) + size_bytes] ^= 0x10;
    });
    let found = recording.recover();
    found.assert_counts_what_is_missing();
    assert_eq!(found.lost, 1);
}

proptest! {
    #![proptest_config(crate::seeded(48))]

    #[test]
    fn whichever_rows_are_lost_the_rest_keep_their_order_and_the_count_is_exact(
        facts in prop::collection::btree_set(1..400_u64, 1..60),
        chunks in prop::collection::btree_set(0..COMMITS, 0..12),
        is_closed: bool,
    ) {
        let recording = Recording::new(2, is_closed);
        let deletions = (facts.iter().map(|it| ("facts", it * 10)))
            .chain(chunks.iter().map(|it| ("chunks", it * COMMIT_EVENTS + 1)))
            .map(|(table, position)| format!("DELETE FROM {table} WHERE position = {position};"));
        let found = recording.execute(&format!("BEGIN; {} COMMIT", String::from_iter(deletions))).recover();

        found.assert_counts_what_is_missing();
        prop_assert!(found.is_in_order);
        prop_assert_eq!(found.missing.len(), facts.len() + 90 * chunks.len());
    }

    #[test]
    fn overwritten_stretches_never_give_a_wrong_event(
        stretches in prop::collection::vec((any::<prop::sample::Index>(), 1..6000_usize, any::<u8>()), 1..5),
    ) {
        let recording = Recording::new(2, false);
        recording.edit(|bytes| {
            // The first leaves have the first event, whose loss is an error.
            let later = &mut bytes[8 * PAGE_BYTES..];
            for (start, length, value) in stretches {
                let start = start.index(later.len());
                later[start..].iter_mut().take(length).for_each(|byte| *byte = value);
            }
        });
        let found = recording.recover();
        prop_assert!(found.is_in_order);
        prop_assert_eq!(found.lost, found.missing.len() as u64);
    }
}
