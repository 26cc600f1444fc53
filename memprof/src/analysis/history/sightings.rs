//! What the heap walks saw of a device's blocks, which a ledger keeps only as sums.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::ledger::{Attribution, Stacks};
use crate::model::{DeviceHeap, HeapPath, HeapTensor, HeapWalk, KeptBy, Keys, Role, StackId};

const MAX_ORIGINS: usize = 100_000;
const MAX_MODULES: usize = 512;
const MAX_SHAPES_PER_ROLE: usize = 4;

/// A block's stack and size. Later blocks with both are taken to have the same use.
pub(super) type Origin = (StackId, u64);

#[derive(Default)]
pub(super) struct Sightings {
    /// The holder of most of each origin's blocks, and how many it held, in the walk with the most.
    pub holders: FxHashMap<Origin, (HeapPath, u64)>,
    /// By a module's path and a role, the largest shapes in the walk that saw the most bytes.
    shapes: BTreeMap<(HeapPath, Role), (u64, Vec<Shape>)>,
}

#[derive(Clone, Serialize)]
pub(super) struct Shape {
    role: Role,
    dtype: Option<String>,
    shape: Vec<u64>,
    count: u64,
}

impl Sightings {
    pub fn add(&mut self, walk: &HeapWalk, heap: &DeviceHeap, blocks: &Attribution, all: &Stacks) {
        let stack_of =
            |tensor: &HeapTensor| Some(blocks.origin_of_walked(tensor, walk.started)?.1.stack);
        self.add_holders(heap, stack_of);
        self.add_shapes(walk, heap, |it| {
            it.module.or_else(|| Some(all.stack(stack_of(it)?).module?.0))
        });
    }

    fn add_holders(
        &mut self,
        heap: &DeviceHeap,
        stack_of: impl Fn(&HeapTensor) -> Option<StackId>,
    ) {
        let mut counts = BTreeMap::<_, u64>::new();
        for tensor in &heap.tensors {
            let holder = tensor.holder.and_then(|index| heap.holders.get(index as usize));
            if let Some((stack, holder)) = stack_of(tensor).zip(holder) {
                *counts.entry(((stack, tensor.bytes), holder.group())).or_default() += 1;
            }
        }
        for ((origin, path), count) in counts {
            let has_room = self.holders.len() < MAX_ORIGINS;
            // An OOM's traceback holds one of everything, so the earlier walk wins a tie.
            if self.holders.get(&origin).map_or(has_room, |known| count > known.1) {
                self.holders.insert(origin, (path.clone(), count));
            }
        }
    }

    fn add_shapes(
        &mut self,
        walk: &HeapWalk,
        heap: &DeviceHeap,
        module_of: impl Fn(&HeapTensor) -> Option<u64>,
    ) {
        let (mut paths, mut groups) = (Vec::<HeapPath>::new(), FxHashMap::default());
        for (index, group) in walk.modules.iter().enumerate() {
            let parent = group.parent.and_then(|it| paths.get(it as usize)).cloned();
            paths.push(parent.unwrap_or_default().followed_by(&group.name));
            groups.extend(group.addresses.iter().map(|&address| (address, index)));
        }
        let mut seen = BTreeMap::<_, BTreeMap<_, (u64, u64)>>::new();
        for tensor in &heap.tensors {
            let holder = tensor.holder.and_then(|index| heap.holders.get(index as usize));
            // A view's shape is not the one that was allocated.
            let is_view = holder.is_some_and(|it| it.kept_by == Some(KeptBy::View));
            let group = module_of(tensor).and_then(|address| groups.get(&address));
            if let Some((&group, shape)) = group.zip(tensor.shape.as_ref().filter(|_| !is_view)) {
                let shapes = seen.entry((group, tensor.role.unwrap_or(Role::Other))).or_default();
                let (bytes, count) = shapes.entry((&tensor.dtype, shape)).or_default();
                (*bytes, *count) = (bytes.saturating_add(tensor.bytes), *count + 1);
            }
        }
        for ((group, role), shapes) in seen {
            let mut shapes = Vec::from_iter(shapes);
            shapes.sort_by_key(|&(_, (bytes, _))| Reverse(bytes));
            let bytes = crate::model::total(shapes.iter().map(|it| it.1.0));
            let largest = shapes.into_iter().take(MAX_SHAPES_PER_ROLE);
            let largest = largest.map(|((dtype, shape), (_, count))| Shape {
                role,
                dtype: dtype.clone(),
                shape: shape.clone(),
                count,
            });
            let known = self.shapes.entry((paths[group].clone(), role)).or_default();
            if bytes > known.0 {
                *known = (bytes, largest.collect());
            }
        }
    }

    /// The shapes of the modules that hold the most, by path.
    pub fn shapes(&self, keys: Keys) -> BTreeMap<String, Vec<Shape>> {
        let mut largest = Vec::from_iter(&self.shapes);
        largest.sort_by_key(|(_, (bytes, _))| Reverse(*bytes));
        let mut by_path = BTreeMap::<_, Vec<_>>::new();
        for ((path, _), (_, shapes)) in largest.into_iter().take(MAX_MODULES) {
            by_path.entry(keys.text(path)).or_default().extend(shapes.iter().cloned());
        }
        by_path
    }
}
