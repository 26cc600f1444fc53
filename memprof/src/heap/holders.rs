//! Groups one device's blocks by their paths, and says what each group is.

use std::cmp::Reverse;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};

use super::blocks::HeldBlock;
use super::graph::{EdgeId, NodeId};
use super::naming::{FoldedPath, Owner, PathId, Place, Tree};
use super::reference::{Kind, Label};
use super::retention::Retention;
use super::torch::TensorInfo;
use crate::model::{HeapHolder, KeptBy, total};

const MAX_HOLDERS: usize = 1000;
/// Each owner's deletion takes a pass over the graph, so only the largest get one.
const MAX_DELETIONS: usize = 64;

/// A block, with the storage by which it has its best path.
pub struct PlacedBlock<'a> {
    pub block: &'a HeldBlock,
    pub storage: NodeId,
    pub place: Place,
    /// The index of its holder, unless that is too small to be listed.
    pub holder: Option<u32>,
}

/// The blocks that have a path, largest first.
pub fn place<'a>(tree: &Tree, blocks: &[&'a HeldBlock]) -> Vec<PlacedBlock<'a>> {
    let place = |&block: &&'a HeldBlock| {
        let places = block.storages.iter().filter_map(|&id| Some((id, tree.places[id].as_ref()?)));
        let (storage, place) = places.min_by_key(|(_, place)| place.rank)?;
        Some(PlacedBlock { block, storage, place: place.clone(), holder: None })
    };
    let mut placed: Vec<_> = blocks.iter().filter_map(place).collect();
    placed.sort_by_key(|it| (Reverse(it.block.bytes), it.place.rank));
    placed
}

/// The largest holders, largest first. Sets each block's `holder`.
pub fn holders(tree: &Tree, blocks: &mut [PlacedBlock]) -> Vec<HeapHolder> {
    let mut by_pattern: FxHashMap<usize, Vec<&mut PlacedBlock>> = FxHashMap::default();
    for block in blocks {
        by_pattern.entry(tree.paths.pattern(block.place.path)).or_default().push(block);
    }
    let mut groups: Vec<_> = by_pattern.into_iter().collect();
    groups.sort_by_cached_key(|(pattern, it)| {
        (Reverse(total(it.iter().map(|it| it.block.bytes))), *pattern)
    });
    groups.truncate(MAX_HOLDERS);
    let mut holders = Vec::new();
    for (index, (_, mut group)) in (0..).zip(groups) {
        group.iter_mut().for_each(|block| block.holder = Some(index));
        holders.push(describe(tree, &group.into_iter().map(|it| &*it).collect::<Vec<_>>()));
    }
    holders
}

fn describe(tree: &Tree, blocks: &[&PlacedBlock]) -> HeapHolder {
    let bytes_where = |test: fn(&Place) -> bool| {
        total(blocks.iter().filter(|it| test(&it.place)).map(|it| it.block.bytes))
    };
    let (bytes, graph_bytes) =
        (bytes_where(|_| true), bytes_where(|it| it.kept_by == Some(KeptBy::Graph)));
    let direct = || blocks.iter().filter(|it| it.place.kept_by != Some(KeptBy::Graph));
    let tensors: FxHashSet<_> = blocks.iter().filter_map(|it| it.place.tensor).collect();
    let bare_storages = direct().filter(|it| it.place.tensor.is_none()).count();
    let infos: Vec<_> = tensors.iter().map(|&tensor| tensor_info(tree, tensor)).collect();
    let used = total(direct().map(|it| used_bytes(tree, it)));
    let view_bytes =
        Some(used).filter(|&used| used < total(direct().map(|it| it.block.storage_bytes)) / 2);
    let mut origins = blocks.iter().filter_map(|it| it.place.kept_by);
    let kept_by = origins.find(|&it| it != KeptBy::Graph).or(match view_bytes {
        _ if graph_bytes > bytes / 2 => Some(KeptBy::Graph),
        Some(_) => Some(KeptBy::View),
        None => None,
    });
    let render = |path| tree.paths.render(path, 0);
    HeapHolder {
        path: fold(tree, blocks.iter().map(|it| it.place.path)).map(render).unwrap_or_default(),
        bytes,
        tensors: (tensors.len() + bare_storages) as u64,
        dtype: common(infos.iter().map(|it| it.as_ref()?.dtype)).map(Into::into),
        shape: common(infos.iter().map(|it| Some(&it.as_ref()?.shape))).cloned(),
        kept_by,
        graph_bytes,
        view_bytes,
        model: fold(tree, blocks.iter().filter_map(|it| it.place.model)).map(render),
        freed_bytes: (kept_by == Some(KeptBy::Cycle)).then_some(bytes),
        ..HeapHolder::default()
    }
}

/// Gives each holder its owner and, until `deadline`, what deleting that would free.
/// `all` has the device's blocks, including those without a path.
pub fn add_owners(
    tree: &mut Tree,
    retention: Option<&Retention>,
    (placed, all): (&[PlacedBlock], &[&HeldBlock]),
    holders: &mut [HeapHolder],
    deadline: Instant,
) {
    let mut by_pattern: FxHashMap<usize, Vec<(&PlacedBlock, Owner)>> = FxHashMap::default();
    for (block, owner) in placed.iter().filter_map(|it| Some((it, it.place.owner?))) {
        by_pattern.entry(tree.paths.pattern(owner.path)).or_default().push((block, owner));
    }
    let mut groups: Vec<_> = by_pattern.into_iter().collect();
    groups.sort_by_cached_key(|(pattern, it)| {
        (Reverse(total(it.iter().map(|it| it.0.block.bytes))), *pattern)
    });
    for (rank, (_, group)) in groups.into_iter().enumerate() {
        let Some(path) = fold(tree, group.iter().map(|(_, owner)| owner.path)) else { continue };
        let (mut freed_bytes, mut also_held_by) = (None, Vec::new());
        if let Some(retention) =
            retention.filter(|_| rank < MAX_DELETIONS && Instant::now() < deadline)
        {
            let deletion = retention
                .delete(group.iter().map(|(_, owner)| owner.edge).collect::<FxHashSet<EdgeId>>());
            let own: Vec<_> = group.iter().map(|(it, _)| it.block).collect();
            (freed_bytes, also_held_by) =
                (Some(deletion.freed_bytes(all)), deletion.other_holders(tree, path, &own));
        }
        for index in group.iter().filter_map(|(block, _)| block.holder).collect::<FxHashSet<_>>() {
            let holder = &mut holders[index as usize];
            (holder.owner, holder.freed_bytes) = (Some(tree.paths.render(path, 0)), freed_bytes);
            holder.also_held_by.clone_from(&also_held_by);
        }
    }
}

pub fn tensor_info(tree: &Tree, tensor: NodeId) -> Option<TensorInfo> {
    let node = Some(&tree.namer.graph.nodes[tensor]).filter(|node| node.kind == Kind::Tensor)?;
    tree.namer.objects.tensors.tensor_info(node.address)
}

/// How much of a block its tensors cover. A base that only its views keep does not count.
fn used_bytes(tree: &Tree, placed: &PlacedBlock) -> u64 {
    let size = placed.block.storage_bytes;
    let users = placed.block.storages.iter().flat_map(|&it| tree.namer.graph.incoming(it));
    let used = users.filter_map(|(_, edge)| {
        let label = tree.places[edge.from()].as_ref()?.edge.map(|it| it.label);
        let is_used = !matches!(label, Some(Label::ViewBase | Label::Wrapper));
        is_used.then(|| tensor_info(tree, edge.from()).and_then(|it| it.bytes).unwrap_or(size))
    });
    total(used).min(size)
}

/// The paths must have one pattern.
fn fold(tree: &Tree, mut paths: impl Iterator<Item = PathId>) -> Option<FoldedPath> {
    let mut folded = paths.next()?.into();
    paths.for_each(|path| tree.paths.fold(&mut folded, path));
    Some(folded)
}

fn common<T: PartialEq>(mut values: impl Iterator<Item = Option<T>>) -> Option<T> {
    let first = values.next()?;
    values.all(|value| value == first).then_some(first)?
}
