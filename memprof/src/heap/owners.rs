//! What a program would delete to drop each holder, what that frees, and what else must go.

use std::collections::BTreeMap;
use std::time::Instant;

use rustc_hash::FxHashSet;

use super::blocks::HeldBlock;
use super::holders::{PlacedBlock, group};
use super::naming::{FoldedPath, Owner, Tree};
use super::retention::{Deletion, Retention};
use crate::model::{HeapHolder, HeapPath};

/// Each deletion takes a few passes over the graph, so only the largest owners get one.
const MAX_DELETIONS: usize = 64;
/// Deleting the other holders can show yet others, this many times.
const MAX_ROUNDS: usize = 8;
const MAX_OTHER_HOLDERS: usize = 8;
/// Past this many variables, the references that they lead to are named instead.
const MAX_OTHER_VARIABLES: usize = 4;
const UNKNOWN_HOLDER: &str = "<native code>";
const MORE_HOLDERS: &str = "…";

pub struct Owners<'a> {
    /// `None` if the walk may have missed holders.
    pub retention: Option<&'a Retention<'a>>,
    /// All of the device's blocks, including those without a path.
    pub blocks: &'a [&'a HeldBlock],
    /// No deletion is worked out after this.
    pub deadline: Instant,
}

impl Owners<'_> {
    pub fn add_to(&self, holders: &mut [HeapHolder], placed: &[PlacedBlock], tree: &mut Tree) {
        let owned = placed.iter().filter_map(|it| Some((it.place.owner?, it)));
        let groups = group(owned.map(|(owner, it)| (tree.paths.pattern(owner.path), it)));
        for (rank, (pattern, group)) in groups.into_iter().enumerate() {
            let owners = group.iter().flat_map(|it| it.places()).filter_map(|place| place.owner);
            let owners = owners.filter(|it| tree.paths.pattern(it.path) == pattern).collect();
            let Some((path, owners)) = widened(tree, owners) else { continue };
            let retention =
                self.retention.filter(|_| rank < MAX_DELETIONS && Instant::now() < self.deadline);
            let (mut freed_bytes, mut others) = (None, Vec::new());
            if let Some(deletion) =
                retention.map(|it| it.delete(owners.iter().map(|it| it.edge).collect()))
            {
                freed_bytes = Some(deletion.freed_bytes(self.blocks));
                let own: Vec<_> = group.iter().map(|it| it.block).collect();
                others = self.other_holders(tree, &deletion, Some(path), &own);
                // Many variables can reach one holder, as a notebook's all reach its shell.
                if others.len() > MAX_OTHER_VARIABLES {
                    others = self.other_holders(tree, &deletion, None, &own);
                }
            }
            for index in group.iter().filter_map(|block| block.holder).collect::<FxHashSet<_>>() {
                let holder = &mut holders[index as usize];
                (holder.owner, holder.freed_bytes) =
                    (Some(tree.paths.render(path, 0)), freed_bytes);
                holder.also_held_by.clone_from(&others);
            }
        }
    }

    /// Deletes what keeps any of `blocks` until nothing does, and returns the names of those. With
    /// an `owner`, each name ends where it differs from that.
    fn other_holders(
        &self,
        tree: &mut Tree,
        first: &Deletion,
        owner: Option<FoldedPath>,
        blocks: &[&HeldBlock],
    ) -> Vec<HeapPath> {
        let mut others: BTreeMap<usize, FoldedPath> = BTreeMap::new();
        let ((mut entering, mut has_unknown), mut deleted) =
            (first.remaining_holders(tree, blocks), first.edges.clone());
        for _ in 0..MAX_ROUNDS {
            let count = deleted.len();
            for id in entering.drain(..).take_while(|_| Instant::now() < self.deadline) {
                let Some(other) = tree
                    .place_after(id)
                    .and_then(|place| owner.map_or(place.owner, |it| tree.rival_of(it, &place)))
                else {
                    has_unknown = true;
                    continue;
                };
                tree.paths.fold(
                    others.entry(tree.paths.pattern(other.path)).or_insert(other.path.into()),
                    other.path,
                );
                deleted.insert(other.edge);
            }
            let Some(retention) = self.retention.filter(|_| deleted.len() > count) else { break };
            let next = retention.delete(deleted);
            let (remaining, is_unknown) = next.remaining_holders(tree, blocks);
            (entering, has_unknown, deleted) = (remaining, has_unknown || is_unknown, next.edges);
        }
        let is_whole = entering.is_empty()
            && others.len() <= MAX_OTHER_HOLDERS
            && Instant::now() < self.deadline;
        let names =
            others.into_values().take(MAX_OTHER_HOLDERS).map(|path| tree.paths.render(path, 0));
        let marks = [(has_unknown, UNKNOWN_HOLDER), (!is_whole, MORE_HOLDERS)];
        names.chain(marks.into_iter().filter(|it| it.0).map(|it| it.1.into())).collect()
    }
}

/// The owners as one path. Many items of a container are dropped by deleting the container.
fn widened(tree: &Tree, mut owners: Vec<Owner>) -> Option<(FoldedPath, Vec<Owner>)> {
    loop {
        let path = tree.paths.fold_all(owners.iter().map(|owner| owner.path))?;
        let container = |owner: &Owner| {
            let place = tree.places[tree.namer.graph.edges[owner.edge].from()].as_ref()?;
            place.owner.filter(|it| tree.paths.depth(it.path) < tree.paths.depth(owner.path))
        };
        let containers: Option<Vec<_>> = owners.iter().map(container).collect();
        let is_alike = |all: &Vec<Owner>| {
            all.iter().all(|it| tree.paths.pattern(it.path) == tree.paths.pattern(all[0].path))
        };
        match containers.filter(|all| tree.paths.ends_in_any_index(path) && is_alike(all)) {
            Some(containers) => owners = containers,
            None => return Some((path, owners)),
        }
    }
}
