//! The walk, on hand-made memory. `tests/e2e/test_holders.py` has real interpreters and PyTorch.

use std::cell::Cell;

use proptest::prelude::*;

use crate::allocator::MemoryReader;
use crate::fuzzing::{self, SampleHeap};
use crate::model::{HeapHolder, HeapWalk, KeptBy, Keys, WalkFailure};

const ALL: usize = 1 << 20;

fn holders(walk: &HeapWalk) -> &[HeapHolder] {
    walk.devices.first().map_or(&[], |device| &device.holders)
}

fn sizes(walk: &HeapWalk) -> Vec<(&str, u64)> {
    holders(walk).iter().map(|it| (it.path.as_str(), it.bytes)).collect()
}

fn paths_of_keys(keys: &[&str], privacy: Keys) -> Vec<String> {
    let mut heap = SampleHeap::new();
    let items: Vec<_> = keys.iter().map(|&key| (key, heap.tensor(&[1], 4))).collect();
    let table = heap.dict(&items);
    heap.finish(&[("table", table)]);
    holders(&heap.walk(ALL).unwrap()).iter().map(|it| privacy.text(&it.path)).collect()
}

#[test]
fn each_block_has_one_path_and_like_siblings_are_folded() {
    let walk = SampleHeap::job().walk(ALL).unwrap();
    let cycle = "a reference cycle that awaits gc: Node.children[*]";
    assert_eq!(
        sizes(&walk),
        [("best", 4096), ("model[*].weight", 3072), ("kept[*]", 2560), (cycle, 512)]
    );
    let [best, model, kept, _] = holders(&walk) else { panic!() };
    assert_eq!((best.kept_by, best.view_bytes), (Some(KeptBy::View), Some(4)));
    assert_eq!((model.owner.clone(), model.freed_bytes), (Some("model".into()), Some(3072)));
    assert_eq!((kept.tensors, kept.shape.clone()), (40, Some(vec![2, 8])));
    assert_eq!((kept.freed_bytes, &kept.also_held_by[..]), (Some(2496), &["last".into()][..]));
}

#[test]
fn a_few_names_stay_apart_and_data_is_folded() {
    let paths = |keys| paths_of_keys(keys, Keys::Shown);
    assert_eq!(paths(&["keys", "values"]), ["table['keys']", "table['values']"]);
    assert_eq!(paths(&["step1", "step2"]), ["table[*]"]);
    assert_eq!(paths(&["a b", "c d"]), ["table[*]"]);
    assert_eq!(paths(&["a", "b", "c", "d", "e", "f", "g", "h", "i"]), ["table[*]"]);
    assert_eq!(paths_of_keys(&[&("x".repeat(200) + " y")], Keys::Folded), ["table[*]"]);
    assert_eq!(paths(&["a b"]), ["table['a b']"]);
    assert_eq!(paths_of_keys(&["name", "a b"], Keys::Folded), ["table['name']", "table[*]"]);
}

#[test]
fn a_reference_that_was_not_found_keeps_its_object_alive() {
    let mut heap = SampleHeap::new();
    let [shared, hidden] = [800, 400].map(|bytes| heap.tensor(&[bytes / 4], bytes));
    let list = heap.list(&[hidden]);
    heap.own(shared);
    heap.own(list);
    heap.finish(&[("shared", shared)]);
    let walk = heap.walk(ALL).unwrap();
    assert_eq!(sizes(&walk), [("shared", 800), ("<list held by native code>[0]", 400)]);
    let shared = &holders(&walk)[0];
    assert_eq!(
        (shared.freed_bytes, &shared.also_held_by[..]),
        (Some(0), &["<native code>".into()][..])
    );
}

#[test]
fn every_variable_that_must_also_go_is_named() {
    let mut heap = SampleHeap::new();
    let items = [1, 2].map(|_| heap.tensor(&[100], 400));
    let log = heap.list(&items);
    let holder = heap.instance("Box", &[("log", log)]);
    let [first, second] = [1, 2].map(|_| heap.instance("Owner", &[("box", holder)]));
    heap.finish(&[("log", log), ("alias", log), ("first", first), ("second", second)]);
    let walk = heap.walk(ALL).unwrap();
    let [log] = holders(&walk) else { panic!() };
    assert_eq!((log.owner.clone(), log.freed_bytes), (Some("log".into()), Some(0)));
    assert_eq!(
        log.also_held_by.iter().map(|it| it.as_str()).collect::<Vec<_>>(),
        ["first", "second", "alias"]
    );
}

#[test]
fn a_cut_walk_has_true_paths_and_promises_nothing() {
    let heap = SampleHeap::job();
    let walks: Vec<_> = (5..140).map(|limit| heap.walk(limit).unwrap()).collect();
    assert!(walks.iter().all(|walk| walk.is_cut));
    assert!(sizes(&walks[100]).iter().any(|it| it.0 == "kept[*]"));
    for holder in walks.iter().flat_map(holders) {
        assert!(
            ["best", "last", "kept[", "model["]
                .iter()
                .any(|it| holder.path.as_str().starts_with(it))
        );
        assert_eq!(holder.freed_bytes, None);
    }
}

/// Memory that becomes `after` once its first page is read for the second time.
struct Changing {
    before: SampleHeap,
    after: SampleHeap,
    reads_of_first_page: Cell<u32>,
}

impl MemoryReader for Changing {
    fn gather(&self, spans: &[(u64, usize)]) -> Vec<u64> {
        self.reads_of_first_page.update(|it| it + u32::from(spans[0].0 == 1 << 32));
        if self.reads_of_first_page.get() < 2 { &self.before } else { &self.after }.gather(spans)
    }
}

#[test]
fn a_tensor_that_moves_during_the_walk_gets_no_path() {
    let mut before = SampleHeap::new();
    let [stays, moves] = [800, 400].map(|bytes| before.tensor(&[bytes / 4], bytes));
    let (from, to) = (before.list(&[stays, moves]), before.list(&[0]));
    before.finish(&[("from", from), ("to", to)]);
    let mut after = before.clone();
    after.set_item(from, 1, 0);
    after.set_item(to, 0, moves);
    let walk =
        fuzzing::walk(&Changing { before, after, reads_of_first_page: 0.into() }, ALL).unwrap();
    assert_eq!((sizes(&walk), walk.was_busy), (vec![("from[0]", 800)], true));
}

#[test]
fn a_storage_that_changes_during_the_walk_has_no_block() {
    let mut before = SampleHeap::new();
    let [changes, stays] = [800, 400].map(|bytes| before.tensor(&[bytes / 4], bytes));
    before.finish(&[("changes", changes), ("stays", stays)]);
    let mut after = before.clone();
    let storage = [16, 16].iter().fold(changes, |object, offset| *after.at(object + offset));
    *after.at(storage + 48) = 1 << 30;
    let walk =
        fuzzing::walk(&Changing { before, after, reads_of_first_page: 0.into() }, ALL).unwrap();
    assert_eq!(sizes(&walk), [("stays", 400)]);
}

#[test]
fn memory_with_no_interpreter_is_an_unknown_layout() {
    assert_eq!(SampleHeap::new().walk(ALL), Err(WalkFailure::UnknownLayout));
}

proptest! {
    #![proptest_config(crate::seeded(400))]

    #[test]
    fn damaged_memory_gives_a_result_that_adds_up(changes in prop::collection::vec(any::<u8>(), 0..1200)) {
        fuzzing::parse(&[b"h", &changes[..]].concat());
    }
}
