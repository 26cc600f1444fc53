//! Paths as chains of shared parts, and the folding of those that differ only in their indices.

use rustc_hash::FxHashMap;

use crate::heap::graph::EdgeId;
use crate::model::HeapPath;

pub type PathId = usize;

pub const EMPTY: PathId = 0;
pub const ANY_INDEX: &str = "[*]";
pub const ARROW: &str = " → ";
const ELLIPSIS: &str = "…";
/// A longer path ends in an ellipsis. It must stay under the bits of [`FoldedPath::varying`].
const MAX_DEPTH: usize = 24;

/// One part of a path, such as `.weight` or `[3]`.
#[derive(Clone, Debug, Default)]
pub struct Part {
    pub text: String,
    /// What like siblings have in common, if that is not all of the text.
    pub pattern: Option<String>,
    /// The text has a dict key that may be a user's data.
    pub is_data: bool,
}

struct Entry {
    parent: PathId,
    depth: usize,
    /// Paths have the same number if all their parts have the same patterns.
    pattern: usize,
    part: Part,
    /// The edge that added the part, unless the path begins at no root.
    edge: Option<EdgeId>,
}

pub struct Paths {
    entries: Vec<Entry>,
    patterns: FxHashMap<(usize, String), usize>,
}

/// Paths of one pattern, as one.
#[derive(Clone, Copy, Debug)]
pub struct FoldedPath {
    pub first: PathId,
    /// A bit for each depth at which the paths differ.
    varying: u32,
}

impl From<String> for Part {
    fn from(text: String) -> Self {
        Self { text, ..Self::default() }
    }
}

impl From<PathId> for FoldedPath {
    fn from(first: PathId) -> Self {
        Self { first, varying: 0 }
    }
}

impl Paths {
    pub fn new() -> Self {
        let empty =
            Entry { parent: EMPTY, depth: 0, pattern: 0, part: Part::default(), edge: None };
        Self { entries: vec![empty], patterns: FxHashMap::default() }
    }

    /// A linked list's paths all get the same three parts: `.next.next…`.
    pub fn extend(&mut self, parent: PathId, mut part: Part, edge: Option<EdgeId>) -> PathId {
        let is_cut = self.entries[parent].part.text == ELLIPSIS;
        let earlier = || self.chain(parent).skip(is_cut.into()).take(2);
        let is_repeat = part.text.starts_with('.')
            && earlier().filter(|&id| self.last_text(id) == part.text).count() == 2;
        if is_repeat || self.depth(parent) >= MAX_DEPTH {
            if is_cut {
                return parent;
            }
            part = ELLIPSIS.to_owned().into();
        }
        let key = (self.pattern(parent), part.pattern.take().unwrap_or_else(|| part.text.clone()));
        let new_pattern = self.patterns.len() + 1;
        let pattern = *self.patterns.entry(key).or_insert(new_pattern);
        self.entries.push(Entry { parent, depth: self.depth(parent) + 1, pattern, part, edge });
        self.entries.len() - 1
    }

    pub fn pattern(&self, path: PathId) -> usize {
        self.entries[path].pattern
    }

    pub fn depth(&self, path: PathId) -> usize {
        self.entries[path].depth
    }

    pub fn last_text(&self, path: PathId) -> &str {
        &self.entries[path].part.text
    }

    /// The path and its beginnings, longest first.
    fn chain(&self, path: PathId) -> impl Iterator<Item = PathId> {
        let all = std::iter::successors(Some(path), |&id| Some(self.entries[id].parent));
        all.take_while(|&id| id != EMPTY)
    }

    /// `path` must have the pattern of those in `folded`.
    pub fn fold(&self, folded: &mut FoldedPath, path: PathId) {
        for (a, b) in self.chain(folded.first).zip(self.chain(path)).take_while(|(a, b)| a != b) {
            folded.varying |= u32::from(self.last_text(a) != self.last_text(b)) << self.depth(a);
        }
    }

    /// The paths must have one pattern.
    pub fn fold_all(&self, mut paths: impl Iterator<Item = PathId>) -> Option<FoldedPath> {
        let mut folded = paths.next()?.into();
        paths.for_each(|path| self.fold(&mut folded, path));
        Some(folded)
    }

    pub fn ends_in_any_index(&self, path: FoldedPath) -> bool {
        path.varying >> self.depth(path.first) & 1 == 1
            || self.last_text(path.first).ends_with(ANY_INDEX)
    }

    pub fn last_edge(&self, path: PathId) -> Option<EdgeId> {
        self.entries[path].edge
    }

    /// The shortest beginning of `path` that is none of `other`'s, or else all of it.
    pub fn first_difference(&self, path: PathId, other: FoldedPath) -> PathId {
        let [own, others] = [path, other.first].map(|it| self.chain(it).collect::<Vec<_>>());
        let mut others = others.into_iter().rev();
        let is_shared = |a, b| {
            let is_folded = other.varying >> self.depth(b) & 1 == 1;
            self.pattern(a) == self.pattern(b)
                && (is_folded || self.last_text(a) == self.last_text(b))
        };
        own.into_iter()
            .rev()
            .find(|&a| !others.next().is_some_and(|b| is_shared(a, b)))
            .unwrap_or(path)
    }

    /// The parts after the first `skip`.
    pub fn render(&self, path: FoldedPath, skip: usize) -> HeapPath {
        let chain: Vec<_> = self.chain(path.first).map(|id| &self.entries[id]).collect();
        let join = |redacts: bool| {
            let parts = chain.iter().rev().skip(skip).map(|Entry { depth, part, .. }| {
                let is_folded = path.varying >> depth & 1 == 1 || redacts && part.is_data;
                if is_folded { ANY_INDEX } else { &part.text }
            });
            let text: String = parts.collect();
            let start = text.strip_prefix(ARROW).or(text.strip_prefix('.')).filter(|_| skip == 0);
            start.unwrap_or(&text).to_owned()
        };
        HeapPath::new(join(false), join(true))
    }
}
