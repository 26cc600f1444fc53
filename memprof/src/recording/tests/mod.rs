mod damage;
mod writing;

use std::fs;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use tempfile::TempDir;

use super::*;
use crate::model::{
    Device, Event, EventKind, ExitStatus, Extension, Fact, Gap, PoolTotals, ProcessId, Request,
    arbitrary,
};

fn create() -> (TempDir, PathBuf, Writer) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("a b?%é.memprof");
    let writer = Writer::create(&path).unwrap();
    (dir, path, writer)
}

fn events_in(path: &Path) -> anyhow::Result<Vec<Event>> {
    let mut events = Vec::new();
    read(path, |event| events.push(event.clone())).map(|()| events)
}

/// The events do not compress, so each batch takes several pages.
fn noisy_batch(number: u64) -> Vec<Event> {
    let allocation = |index: u64| {
        let noise =
            (number << 32 | index).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(index as u32);
        let kind =
            EventKind::Alloc { device: Device::Cpu, address: noise, size: index, totals: None };
        Event { time: number, process: ProcessId(1), thread: 1, stack: 0, kind }
    };
    [Event::fact(number, ProcessId(1), Fact::Note { text: "x".repeat(500) })]
        .into_iter()
        .chain((0..number * 300 % 1000).map(allocation))
        .collect()
}

fn recovered(path: &Path) -> anyhow::Result<Vec<Event>> {
    let mut events = Vec::new();
    recover(path, |event| events.push(event.clone())).map(|()| events)
}

fn execute(path: &Path, statements: &str) {
    rusqlite::Connection::open(path).unwrap().execute_batch(statements).unwrap();
}

/// A reader waits for the writer of a file that has just changed.
fn backdate(path: &Path) {
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
}

#[test]
fn an_extension_is_stored_as_its_own_json_and_only_recover_gives_it() {
    let (_dir, path, mut writer) = create();
    let exit = Extension::Exit(ExitStatus::Signal(11)).into();
    let events = [Fact::Exec, exit, Fact::Exited].map(|fact| Event::fact(1, ProcessId(7), fact));
    writer.append(&events).unwrap();
    writer.close().unwrap();

    let database = rusqlite::Connection::open(&path).unwrap();
    let query = "SELECT fact FROM facts WHERE position = 1";
    let stored: String = database.query_row(query, [], |row| row.get(0)).unwrap();
    assert_eq!(stored, r#"{"exit":{"signal":11}}"#);
    assert_eq!(recovered(&path).unwrap(), events);
    assert_eq!(events_in(&path).unwrap(), [events[0].clone(), events[2].clone()]);
}

#[test]
fn facts_from_a_newer_memprof_are_skipped_with_one_note() {
    let (_dir, path, mut writer) = create();
    let events = [Fact::Exec, Fact::Resumed, Fact::Resumed, Fact::Exited]
        .map(|fact| Event::fact(1, ProcessId(7), fact));
    writer.append(&events).unwrap();
    writer.close().unwrap();
    let json = r#"{"novelty":1}"#;
    for position in [1, 2] {
        let sum = format::checksum(&[position, 1, 7, 0, position], json.as_bytes());
        let change = format!("fact = '{json}', checksum = {sum} WHERE position = {position}");
        execute(&path, &format!("UPDATE facts SET {change}"));
    }

    let [first, note, last] = events_in(&path).unwrap().try_into().unwrap();
    assert_eq!([&first, &last], [&events[0], &events[3]]);
    let Some(Fact::Note { text }) = note.as_fact() else { panic!("{note:?}") };
    assert!(text.contains("Upgrade memprof") && Gap::of(text).is_none(), "{text}");
}

fn decode(chunk: &[u8]) -> Option<Vec<Event>> {
    let mut events = Vec::new();
    chunk::decode(chunk, |event| events.push(event)).map(|()| events)
}

proptest! {
    #![proptest_config(crate::seeded(48))]

    #[test]
    fn events_come_back_as_written(batches in prop::collection::vec(arbitrary::events(200), 1..5)) {
        let (_dir, path, mut writer) = create();
        batches.iter().for_each(|batch| writer.append(batch).unwrap());
        writer.close().unwrap();
        prop_assert_eq!(events_in(&path).unwrap(), batches.concat());
        prop_assert_eq!(recovered(&path).unwrap(), batches.concat());
    }

    #[test]
    fn a_cut_recording_is_an_error(kept in 0.0..0.99) {
        let (_dir, path, mut writer) = create();
        (1..6).for_each(|number| writer.append(&noisy_batch(number)).unwrap());
        writer.close().unwrap();
        let bytes = fs::read(&path).unwrap();
        fs::write(&path, &bytes[..(bytes.len() as f64 * kept) as usize]).unwrap();
        backdate(&path);
        prop_assert!(events_in(&path).is_err());
    }

    #[test]
    fn a_damaged_chunk_is_never_misread(events in arbitrary::events(200), position in any::<prop::sample::Index>(), flip in 1..=255_u8) {
        let mut bytes = chunk::encode(&events).unwrap();
        let intact = decode(&bytes).unwrap();
        *position.get_mut(&mut bytes) ^= flip;
        let mut replayed = Vec::new();
        let is_intact = chunk::decode(&bytes, |event| replayed.push(event)).is_some();
        prop_assert_eq!(replayed, if is_intact { intact } else { Vec::new() });
    }

    #[test]
    fn a_forged_chunk_cannot_make_the_decoder_panic(events in arbitrary::events(50), changes in any::<[(prop::sample::Index, u8); 3]>()) {
        let mut columns = zstd::decode_all(&chunk::encode(&events).unwrap()[..]).unwrap();
        for (position, value) in changes {
            *position.get_mut(&mut columns) = value;
        }
        let decoded = decode(&zstd::encode_all(&columns[..], 1).unwrap());
        prop_assert!(decoded.is_none_or(|decoded| decoded.len() <= columns.len()));
    }
}

#[test]
fn requests_are_stored_but_given_only_to_a_reader_that_asks() {
    let (_dir, path, mut writer) = create();
    let (device, totals) = (Device::Gpu(0), Some(PoolTotals { allocated: 512, reserved: 512 }));
    let request = Request::encode(Some(Request { size: 100, stream: 0x5570_1230 }), device);
    let events = [request, EventKind::Alloc { device, address: 0xa00, size: 512, totals }]
        .map(|kind| Event::new(1, ProcessId(1), kind));
    writer.append(&events).unwrap();
    writer.close().unwrap();

    let mut all = Vec::new();
    recover_with_requests(&path, |event| all.push(event.clone())).unwrap();
    assert_eq!(all, events);
    assert_eq!(events_in(&path).unwrap(), events[1..]);
    assert_eq!(recovered(&path).unwrap(), events[1..]);
}
