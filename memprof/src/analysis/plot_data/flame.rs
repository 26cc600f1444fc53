//! A flame graph of the frames outside the framework, plus each stack's innermost Python frame.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::site_name::site_name;
use crate::analysis::device_view::BlockSet;
use crate::ledger::{AttributionKey, AttributionStats, Ledger};
use crate::model::words::counted;
use crate::model::{FrameId, Origin, StackId, total};

/// A call below one part in this many gets no box. Its bytes still count in its caller's.
const RESOLUTION: u64 = 400;
/// Such calls share a box if they reach one part in this many, since so wide a gap would look like
/// their caller's own memory.
const MAX_GAP_DIVISOR: u64 = 20;

#[derive(Serialize)]
pub struct FlameBox {
    pub name: String,
    /// An index into the same list.
    pub parent: Option<usize>,
    pub bytes: u64,
    /// The frame is in the user's own code.
    pub is_users: bool,
}

/// A box's name, and whether it is the user's code.
type Label = (Rc<str>, bool);

/// The numbers of a stack's labels, outermost first, and its bytes.
type Path = (Vec<u32>, u64);

/// Numbers the labels, so that a frame is formatted once however many stacks have it.
#[derive(Default)]
struct Labels {
    all: Vec<Label>,
    numbers: FxHashMap<Label, u32>,
    /// Each frame's label and origin, and whether it is Python's.
    frames: FxHashMap<FrameId, (u32, Origin, bool)>,
}

/// The boxes, depth first. Only those that are drawn are ever built.
pub(super) fn flame<'a>(
    ledger: &Ledger,
    sets: impl Iterator<Item = &'a BlockSet<'a>>,
    measure: fn(&AttributionStats) -> u64,
) -> Vec<FlameBox> {
    let (mut labels, mut paths) = (Labels::default(), Vec::new());
    for (key, stats) in sets.flat_map(|set| set.attribution.entries()) {
        if let (&AttributionKey::Stack(stack), bytes @ 1..) = (key, measure(&stats)) {
            paths.push((labels.path(ledger, stack), bytes));
        }
    }
    let sum = |paths: &[Path]| total(paths.iter().map(|path| path.1));
    let all = sum(&paths);
    paths.sort_unstable();

    let mut boxes = Vec::new();
    let root = (("all".into(), false), None, 0, &paths[..]);
    let mut pending: Vec<(Label, _, _, _)> = Vec::from_iter((all > 0).then_some(root));
    while let Some(((name, is_users), parent, depth, paths)) = pending.pop() {
        boxes.push(FlameBox { name: name.to_string(), parent, bytes: sum(paths), is_users });
        let parent = Some(boxes.len() - 1);
        let calls = paths.chunk_by(|a, b| a.0.get(depth) == b.0.get(depth));
        let (mut drawn, small): (Vec<_>, Vec<_>) = calls
            .filter_map(|paths| Some((&labels.all[*paths[0].0.get(depth)? as usize], paths)))
            .partition(|(_, paths)| sum(paths) >= all / RESOLUTION);
        let bytes = total(small.iter().map(|(_, paths)| sum(paths)));
        if bytes > all / MAX_GAP_DIVISOR {
            let name = counted(small.len() as u64, "smaller call", "smaller calls");
            boxes.push(FlameBox { name, parent, bytes, is_users: false });
        }
        drawn.sort_unstable_by_key(|&(label, _)| std::cmp::Reverse(label));
        let next =
            drawn.into_iter().map(|(label, paths)| (label.clone(), parent, depth + 1, paths));
        pending.extend(next);
    }
    boxes
}

impl Labels {
    fn path(&mut self, ledger: &Ledger, stack: StackId) -> Vec<u32> {
        let known = ledger.stacks.stack(stack);
        let frames: Vec<_> =
            known.stack.frames.iter().filter_map(|&id| self.frame(ledger, id)).collect();
        let has_python = frames.iter().any(|&(.., is_python)| is_python);
        let frames = frames.iter().filter(|&&(.., is_python)| is_python == has_python);
        let mut path: Vec<_> = frames
            .enumerate()
            .filter(|&(depth, &(_, origin, _))| {
                origin >= Origin::Package || depth == 0 && has_python
            })
            .map(|(_, &(label, ..))| label)
            .collect();
        path.reverse();
        if path.is_empty() {
            path.push(self.number((site_name(ledger, Some(&known.site)).into(), false)));
        }
        path
    }

    fn frame(&mut self, ledger: &Ledger, id: FrameId) -> Option<(u32, Origin, bool)> {
        if let Some(&known) = self.frames.get(&id) {
            return Some(known);
        }
        let frame = ledger.stacks.frame(id)?;
        let origin = frame.origin();
        let label = self.number((frame.location().into(), origin == Origin::User));
        Some(*self.frames.entry(id).or_insert((label, origin, frame.is_python())))
    }

    fn number(&mut self, label: Label) -> u32 {
        *self.numbers.entry(label).or_insert_with_key(|label| {
            self.all.push(label.clone());
            self.all.len() as u32 - 1
        })
    }
}
