use super::*;
use crate::analysis::{PlotData, Track};
use crate::testing::scenarios::out_of_memory_job;

fn track(trace: &Trace) -> Track {
    PlotData::of(None, &trace.ledger()).tracks.remove(0)
}

#[test]
fn a_short_spike_survives_in_the_timeline_and_in_the_layers() {
    let mut trace = torch_job(Level::Tensor);
    trace.at(&[("a.py", 1, "f")]).alloc(GIB);
    trace.advance(500 * SECOND).at(&[("a.py", 2, "f")]).temporary(2 * GIB);
    let track = track(trace.advance(500 * SECOND).close());

    assert_eq!(track.points.iter().filter_map(|it| it.allocated_bytes).max(), Some(3 * GIB));
    let peaks =
        track.layers.iter().map(|(name, bytes)| (&**name, mib(*bytes.iter().max().unwrap())));
    assert_eq!(peaks.collect::<Vec<_>>(), [("a.py:1 in f", 1024), ("a.py:2 in f", 2048)]);
}

#[test]
fn a_crash_is_among_the_notes() {
    use crate::model::{ExitStatus, Extension, Fact};
    let mut trace = Trace::new(Level::Driver, 1, GIB);
    trace.spawn(7, "app").event(Fact::from(Extension::Exit(ExitStatus::Signal(11)))).exit();
    assert_eq!(
        PlotData::of(None, &trace.ledger()).summary.recordings[0].notes,
        ["Process 7 (app) was killed by SIGSEGV (signal 11)."]
    );
}

#[test]
fn a_flame_graph_sums_callees_into_their_caller() {
    let mut trace = torch_job(Level::Tensor);
    trace.at(&[("b.py", 2, "load"), ("a.py", 1, "main")]).alloc(GIB);
    trace.at(&[("b.py", 3, "load"), ("a.py", 1, "main")]).temporary(2 * GIB);
    let track = track(&trace);
    let boxes = track.flame_at_peak.iter().map(|it| (&*it.name, it.parent, mib(it.bytes)));

    assert_eq!(
        boxes.collect::<Vec<_>>(),
        [
            ("all", None, 3072),
            ("a.py:1 in main", Some(0), 3072),
            ("b.py:2 in load", Some(1), 1024),
            ("b.py:3 in load", Some(1), 2048),
        ]
    );
    assert_eq!(track.flame_at_end.iter().map(|it| mib(it.bytes)).collect::<Vec<_>>(), [1024; 3]);
}

#[test]
fn a_flame_graph_folds_many_small_calls_into_one_box() {
    let mut trace = torch_job(Level::Tensor);
    trace.at(&[("b.py", 1, "load"), ("a.py", 1, "main")]).alloc(1000 * MIB);
    for line in 0..1000 {
        trace.at(&[("c.py", line, "op"), ("a.py", 1, "main")]).alloc(MIB);
    }
    let track = track(&trace);
    let boxes = track.flame_at_end.iter().map(|it| (&*it.name, it.parent, mib(it.bytes)));

    assert_eq!(
        boxes.collect::<Vec<_>>(),
        [
            ("all", None, 2000),
            ("a.py:1 in main", Some(0), 2000),
            ("1,000 smaller calls", Some(1), 1000),
            ("b.py:1 in load", Some(1), 1000),
        ]
    );
}

#[test]
fn a_segment_with_too_many_blocks_to_draw_keeps_its_live_and_free_bytes() {
    let mut trace = torch_job(Level::Tensor);
    trace.reserve(2000 * MIB);
    let blocks: Vec<_> = (0..2000).map(|_| trace.alloc(MIB)).collect();
    for &block in blocks.iter().step_by(2) {
        trace.free(block);
    }
    let blocks = track(trace.block_table()).segments.remove(0).blocks;

    assert_eq!(blocks.len(), 1602);
    assert_eq!(blocks[1600..], [(200 * MIB, Some("other live blocks".into())), (200 * MIB, None)]);
}

#[test]
fn the_segment_map_labels_live_blocks_with_their_sites() {
    let mut trace = torch_job(Level::Tensor);
    trace.reserve(GIB);
    trace.at(&[("a.py", 1, "f")]).alloc(256 * MIB);
    assert_eq!(
        track(trace.block_table()).segments[0].blocks,
        [(256 * MIB, Some("a.py:1 in f".into())), (768 * MIB, None)]
    );
}

#[test]
fn the_main_track_is_that_of_the_worst_finding_and_not_the_largest() {
    let mut data = PlotData::default();
    data.add(None, &torch_job(Level::Tensor).temporary(7680 * MIB).ledger(), false);
    data.add(None, &out_of_memory_job().ledger(), false);
    data.finish();
    let main = &data.tracks[data.main_track().unwrap()];

    assert_eq!(data.tracks.len(), 2, "a host with no finding has no track");
    assert_eq!((main.pid, &main.failures[..]), (4242, &[5.0][..]));
}

#[test]
fn only_the_32_largest_tracks_are_kept() {
    let mut trace = Trace::new(Level::Tensor, 1, 80 * GIB);
    for pid in 1..=35 {
        trace.spawn(pid, "python").load_torch().alloc(u64::from(pid) * MIB);
    }
    let data = PlotData::of(None, &trace.ledger());
    assert_eq!((data.tracks.iter().map(|it| it.pid).min(), data.omitted_tracks), (Some(4), 3));
}
