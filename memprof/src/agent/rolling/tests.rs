use super::*;
use crate::analysis::Detail;
use crate::files::input;
use crate::model::Level;
use crate::testing::{GIB, SECOND, Trace};

const DAY: Duration = Duration::from_secs(24 * 3600);

fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = entries.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

/// Prunes recordings of 1 MB that are 1 to 4 days old. Returns those that are left.
fn left_after_prune(max_bytes: u64, max_age: Duration) -> Vec<String> {
    let root = tempfile::tempdir().unwrap();
    let recordings = ["agent-1", "agent-2", "investigation-3", "agent-4", "users-own"];
    for (days, name) in (1..).zip(recordings) {
        let path = root.path().join(name);
        output::write_recording(&path, &Trace::new(Level::Driver, 0, 0).events()).unwrap();
        let file = fs::File::options().write(true).open(path).unwrap();
        file.set_len(1_000_000).unwrap();
        file.set_modified(SystemTime::now() - DAY * days).unwrap();
    }
    fs::write(root.path().join("investigation-3.txt"), "its report").unwrap();
    fs::write(root.path().join("agent-notes"), "not a recording").unwrap();

    RollingRecording::new(root.path(), RetentionConfig { max_bytes, max_age }).prune();
    let mut names = names(root.path());
    assert_eq!(names.extract_if(.., |it| it == "users-own" || it == "agent-notes").count(), 2);
    names
}

#[test]
fn retention_by_size_leaves_room_for_the_next_file() {
    assert_eq!(left_after_prune(3_500_000, 9 * DAY), ["agent-1", "agent-2"]);
    assert_eq!(left_after_prune(5_000_000, 9 * DAY).len(), 5);
}

#[test]
fn retention_by_age_deletes_an_investigation_with_its_report() {
    assert_eq!(left_after_prune(u64::MAX, DAY * 5 / 2), ["agent-1", "agent-2"]);
    assert_eq!(
        left_after_prune(u64::MAX, DAY * 7 / 2),
        ["agent-1", "agent-2", "investigation-3", "investigation-3.txt"]
    );
}

#[test]
fn a_file_opens_alone_with_what_was_allocated_before_it() {
    let root = tempfile::tempdir().unwrap();
    let retention = RetentionConfig { max_bytes: GIB, max_age: DAY };
    let mut recording = RollingRecording::new(root.path(), retention);
    let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
    trace.spawn(7, "python serve.py").load_torch().at(&[("serve.py", 3, "load")]).alloc(GIB);
    let before = trace.events();
    recording.record(before.clone(), &trace.ledger());
    assert!(recording.is_recording());
    trace.advance(SECOND).alloc(2 * GIB);
    recording.record(trace.events().split_off(before.len()), &trace.ledger());
    recording.close(SECOND);

    let summary = input::summary(&[root.path().into()], Detail::default()).unwrap();
    assert_eq!(summary.processes[0].devices[0].allocated_bytes, Some(3 * GIB));
}

#[test]
fn an_unwritable_directory_is_reported_and_does_not_stop_the_agent() {
    let root = tempfile::tempdir().unwrap();
    let retention = RetentionConfig { max_bytes: GIB, max_age: DAY };
    let mut recording = RollingRecording::new(&root.path().join("missing"), retention);
    recording.record(Vec::new(), &Ledger::default());
    assert!(!recording.is_recording());
}
