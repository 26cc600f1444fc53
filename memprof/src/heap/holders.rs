//! Groups one device's blocks by their paths, and says what each group is.

use std::cmp::Reverse;
use std::ops::Deref;

use rustc_hash::{FxHashMap, FxHashSet};

use super::blocks::HeldBlock;
use super::graph::NodeId;
use super::naming::{Place, Tree};
use super::reference::{Kind, Label};
use super::torch::TensorInfo;
use crate::model::{DeviceHeap, HeapHolder, KeptBy, total};

/// A block, with the storage by which it has its best path.
pub struct PlacedBlock<'a> {
    pub block: &'a HeldBlock,
    pub storage: NodeId,
    pub place: Place,
    /// The places of the block's tensors whose paths fold with that one, as a tensor's chunks do.
    siblings: Vec<Place>,
    /// The index of its holder, unless that is too small to be listed.
    pub holder: Option<u32>,
}

impl PlacedBlock<'_> {
    pub fn places(&self) -> impl Iterator<Item = &Place> {
        [&self.place].into_iter().chain(&self.siblings)
    }
}

/// The blocks that have a path, largest first.
pub fn place<'a>(tree: &Tree, blocks: &[&'a HeldBlock]) -> Vec<PlacedBlock<'a>> {
    let place = |&block: &&'a HeldBlock| {
        let places = block.storages.iter().filter_map(|&id| Some((id, tree.places[id].as_ref()?)));
        let (storage, place) = places.min_by_key(|(_, place)| place.rank)?;
        let users = block.storages.iter().flat_map(|&it| tree.namer.graph.incoming(it));
        let users = users.filter_map(|(_, edge)| tree.places[edge.from()].as_ref());
        let is_sibling = |it: &&Place| {
            it.tensor != place.tensor
                && !it.is_at_end()
                && tree.paths.pattern(it.path) == tree.paths.pattern(place.path)
        };
        let siblings = users.filter(is_sibling).cloned().collect();
        Some(PlacedBlock { block, storage, place: place.clone(), siblings, holder: None })
    };
    let mut placed: Vec<_> = blocks.iter().filter_map(place).collect();
    placed.sort_by_key(|it| (Reverse(it.block.bytes), it.place.rank));
    placed
}

/// Groups blocks by the pattern that comes with each, largest group first.
pub fn group<'a, Block: Deref<Target = PlacedBlock<'a>>>(
    blocks: impl Iterator<Item = (usize, Block)>,
) -> Vec<(usize, Vec<Block>)> {
    let mut by_pattern: FxHashMap<usize, Vec<Block>> = FxHashMap::default();
    blocks.for_each(|(pattern, block)| by_pattern.entry(pattern).or_default().push(block));
    let mut groups: Vec<_> = by_pattern.into_iter().collect();
    groups.sort_by_cached_key(|(pattern, it)| {
        (Reverse(total(it.iter().map(|it| it.block.bytes))), *pattern)
    });
    groups
}

/// The largest holders, largest first. Sets each block's `holder`.
pub fn holders(tree: &Tree, blocks: &mut [PlacedBlock]) -> Vec<HeapHolder> {
    let mut groups = group(blocks.iter_mut().map(|it| (tree.paths.pattern(it.place.path), it)));
    groups.truncate(DeviceHeap::MAX_HOLDERS);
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
    let places = || blocks.iter().flat_map(|it| it.places());
    let tensors: FxHashSet<_> = places().filter_map(|it| it.tensor).collect();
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
    let first_model = blocks[0].place.model.map(|it| tree.paths.pattern(it));
    let is_like_first = |&model: &_| Some(tree.paths.pattern(model)) == first_model;
    HeapHolder {
        path: tree.paths.fold_all(places().map(|it| it.path)).map(render).unwrap_or_default(),
        bytes,
        tensors: (tensors.len() + bare_storages) as u64,
        dtype: common(infos.iter().map(|it| it.as_ref()?.dtype)).map(Into::into),
        shape: common(infos.iter().map(|it| Some(&it.as_ref()?.shape))).cloned(),
        kept_by,
        graph_bytes,
        view_bytes,
        model: tree
            .paths
            .fold_all(places().filter_map(|it| it.model).filter(is_like_first))
            .map(render),
        freed_bytes: (kept_by == Some(KeptBy::Cycle)).then_some(bytes),
        ..HeapHolder::default()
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

fn common<T: PartialEq>(mut values: impl Iterator<Item = Option<T>>) -> Option<T> {
    let first = values.next()?;
    values.all(|value| value == first).then_some(first)?
}
