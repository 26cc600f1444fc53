//! A recording that is still being written, or whose writer was killed, is not damaged.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc;
use std::thread;

use super::*;
use crate::model::Sample;

/// The test makes enough commits for both tables' root pages to split.
#[test]
fn a_kill_after_any_write_costs_only_that_commit() {
    let (_dir, path, mut writer) = create();
    let mut written = noisy_batch(0);
    writer.append(&written).unwrap();
    let (torn_files, snapshots) = mpsc::channel();
    let recording = path.clone();
    writer
        .write_order
        .after_each_write(move || torn_files.send(fs::read(&recording).unwrap()).unwrap());

    let torn = path.with_extension("torn");
    for number in 1..25 {
        let safe = written.len();
        written.extend(noisy_batch(number));
        writer.append(&written[safe..]).unwrap();
        assert!(
            snapshots
                .try_iter()
                .map(|bytes| {
                    fs::write(&torn, bytes).unwrap();
                    let events = events_in(&torn).unwrap();
                    assert!(events == written[..safe] || events == written);
                })
                .count()
                > 1
        );
    }
    assert_eq!(events_in(&path).unwrap(), written);
}

/// Each of these facts takes a leaf page to itself.
fn page_sized_facts(numbers: std::ops::Range<u64>) -> Vec<Event> {
    let fact = |number| Event::fact(number, ProcessId(1), Fact::Note { text: "x".repeat(2100) });
    numbers.map(fact).collect()
}

/// SQLite moves leaves between interior pages, in both directions, once a table has three levels.
#[test]
fn a_kill_while_interior_pages_are_rebalanced_hides_no_row() {
    let (_dir, path, mut writer) = create();
    writer.append(&page_sized_facts(0..1)).unwrap();
    let (sender, counts) = mpsc::channel();
    let recording = path.clone();
    let mut interior_pages = BTreeMap::new();
    let mut last_size = 0;
    writer.write_order.after_each_write(move || {
        // Only a write that changes an interior page below the root is worth a whole read.
        let size = fs::metadata(&recording).unwrap().len();
        if std::mem::replace(&mut last_size, size) != size {
            return;
        }
        let bytes = fs::read(&recording).unwrap();
        let pages = bytes.chunks(4096).enumerate().skip(4).filter(|(_, page)| page[0] == 5);
        let pages: BTreeMap<_, _> = pages.map(|(number, page)| (number, page.to_vec())).collect();
        if std::mem::replace(&mut interior_pages, pages) != interior_pages {
            let count = events_in(&recording).map(|events| events.len() as u64);
            sender.send((count.map_err(|error| error.to_string()), interior_pages.len())).unwrap();
        }
    });

    let mut max_interior_pages = 0;
    for safe in (1..1700).step_by(25) {
        writer.append(&page_sized_facts(safe..safe + 25)).unwrap();
        for (count, interior_pages) in counts.try_iter() {
            assert_eq!(count, Ok(safe));
            max_interior_pages = interior_pages.max(max_interior_pages);
        }
    }
    assert!(max_interior_pages >= 4, "{max_interior_pages}");
}

#[test]
fn a_growing_recording_always_reads_as_a_whole_number_of_commits() {
    let (_dir, path, mut writer) = create();
    let batch = |number: u64| {
        let mut events = noisy_batch(number);
        events.truncate(40);
        events.extend(page_sized_facts(0..number % 3));
        events
    };
    let batches: Vec<_> = (0..1200).map(batch).collect();
    let all = batches.concat();
    let ends: Vec<_> = batches
        .iter()
        .scan(0, |end, batch| {
            *end += batch.len();
            Some(*end)
        })
        .collect();
    writer.append(&batches[0]).unwrap();

    // Each round of commits starts with a read, so that the two overlap on a machine of any speed.
    thread::scope(|scope| {
        let (start_round, rounds) = mpsc::sync_channel(0);
        let batches = &batches;
        scope.spawn(move || {
            for (round, ()) in batches[1..].chunks(30).zip(rounds) {
                round.iter().for_each(|batch| writer.append(batch).unwrap());
            }
        });
        let mut lengths = BTreeSet::new();
        while start_round.send(()).is_ok() {
            let events = recovered(&path).unwrap();
            assert!(all.starts_with(&events), "{:?}", events.last());
            assert!(ends.contains(&events.len()));
            lengths.insert(events.len());
        }
        assert!(lengths.len() > 10, "{lengths:?}");
    });
}

/// The reader stops at the queue's limit, with pages in its cache that the commits then outdate.
#[test]
fn commits_in_the_middle_of_a_read_are_not_damage() {
    let (_dir, path, mut writer) = create();
    let sample = |time| Event::sample(time, ProcessId(1), Sample::Gpu { gpu: 0, used: None });
    let mut written: Vec<_> = (0..200_000).map(sample).collect();
    written.splice(1000..1000, page_sized_facts(0..5));
    written.extend(page_sized_facts(0..700));
    writer.append(&written).unwrap();

    let mut events = Vec::new();
    recover(&path, |event| {
        if events.is_empty() {
            writer.append(&page_sized_facts(0..1500)).unwrap();
        }
        events.push(event.clone());
    })
    .unwrap();
    assert!(events == written, "{:?}", events.last());
}
