use std::time::UNIX_EPOCH;

use super::*;
use crate::files::input;
use crate::model::{Device, EventKind};
use crate::testing::GIB;
use crate::testing::scenarios::{leaking_job, out_of_memory_job};

fn record(config: FlightRecorderConfig, events: &[Event]) -> Option<PathBuf> {
    let (mut recorder, mut ledger) =
        (FlightRecorder::new(config, false).unwrap(), Ledger::default());
    for event in events {
        ledger.apply(event);
        recorder.on_event(event, &ledger);
    }
    recorder.flush(&ledger)
}

#[test]
fn a_bundle_explains_the_oom_though_the_allocations_have_left_the_buffer() {
    let root = tempfile::tempdir().unwrap();
    let config =
        FlightRecorderConfig { directory: root.path().into(), max_events: 3, ..<_>::default() };
    let path = record(config, &out_of_memory_job().events()).unwrap();

    let manifest: Value =
        serde_json::from_slice(&fs::read(path.join("manifest.json")).unwrap()).unwrap();
    assert_eq!(manifest["reason"], "live_tensors");
    assert_eq!(manifest["command"], "python train.py");
    let summary = input::summary(&[path], Detail::default()).unwrap();
    let post_mortem = summary.findings[0].post_mortem.as_ref().unwrap();
    assert_eq!(post_mortem.requested_bytes, Some(GIB));
    assert_eq!(post_mortem.allocated_bytes, Some(7 * GIB));
    assert_eq!(summary.findings[0].site.as_ref().unwrap().location(), "train.py:20 in main");
}

#[test]
fn a_job_with_no_oom_leaves_no_bundle() {
    let root = tempfile::tempdir().unwrap();
    let config = FlightRecorderConfig { directory: root.path().into(), ..<_>::default() };
    assert_eq!(record(config, &leaking_job().events()), None);
    assert_eq!(fs::read_dir(&root).unwrap().count(), 0);
}

#[test]
fn the_rate_limit_allows_a_burst_and_then_one_in_each_interval() {
    let start = Instant::now();
    let mut limit = RateLimit(start);
    let mut granted = |seconds| {
        (0..9).filter(|_| limit.try_acquire(start + Duration::from_secs(seconds))).count()
    };
    assert_eq!([0, 9, 10, 30, 1000].map(&mut granted), [5, 0, 1, 2, 5]);
}

/// Makes bundles 1 to 4 of 1 MB each, oldest first, and directories that only look like bundles.
/// Returns the bundles that are left once `newest` has been written.
fn left_after_prune(max_bundles: u32, max_total_bytes: u64, newest: u64) -> Vec<u64> {
    let root = tempfile::tempdir().unwrap();
    let path = |number: u64| root.path().join(format!("{BUNDLE_PREFIX}{number}"));
    let add = |path: &Path, kind, seconds| {
        let bundle = Bundle::begin(root.path()).unwrap();
        bundle.add("data", vec![0; 1_000_000]).unwrap();
        let manifest = bundle.finish(path, kind, json!({})).unwrap().join("manifest.json");
        let time = UNIX_EPOCH + Duration::from_secs(seconds);
        fs::File::open(manifest).unwrap().set_modified(time).unwrap();
    };
    (1..=4).for_each(|number| add(&path(number), BundleKind::Oom, number));
    let foreign = [path(5), root.path().join("renamed"), path(6), path(7)];
    add(&foreign[0], BundleKind::Diagnose, 0);
    add(&foreign[1], BundleKind::Oom, 0);
    fs::create_dir(&foreign[2]).unwrap();
    std::os::unix::fs::symlink(&foreign[1], &foreign[3]).unwrap();

    let directory = root.path().into();
    let config = FlightRecorderConfig { directory, max_bundles, max_total_bytes, max_events: 1 };
    prune(&config, &path(newest)).unwrap();
    assert!(foreign.iter().all(|path| path.exists()));
    (1..=4).filter(|&number| path(number).exists()).collect()
}

#[test]
fn retention_deletes_the_oldest_bundles_past_either_limit() {
    assert_eq!(left_after_prune(3, u64::MAX, 4), [2, 3, 4]);
    assert_eq!(left_after_prune(9, 2_500_000, 4), [3, 4]);
}

#[test]
fn retention_keeps_the_new_bundle_whatever_its_size_or_date() {
    assert_eq!(left_after_prune(9, 1, 4), [4]);
    assert_eq!(left_after_prune(2, u64::MAX, 1), [1, 4]);
}

#[test]
fn requests_are_buffered_but_do_not_count_towards_the_limit() {
    let root = tempfile::tempdir().unwrap();
    let config =
        FlightRecorderConfig { directory: root.path().into(), max_events: 2, ..<_>::default() };
    let mut recorder = FlightRecorder::new(config, false).unwrap();
    let (process, device) = (ProcessId::new(7, 1), Device::Gpu(0));
    let pair = |address| {
        [Request::encode(None, device), EventKind::Alloc { device, address, size: 1, totals: None }]
    };
    let events = Vec::from_iter((0..5).flat_map(pair).map(|kind| Event::new(1, process, kind)));
    events.iter().for_each(|event| recorder.on_event(event, &Ledger::default()));
    assert_eq!(recorder.recent, &events[6..]);
}
