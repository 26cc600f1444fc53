//! A device's memory as a tree of `nn.Module`s, split by role.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::device_view::DeviceView;
use crate::ledger::RoleTally;
use crate::model::{DeviceHeap, HeapPath, HeapWalk, Keys, Role, RoleBytes, total};

/// A walk makes no deeper tree, so only a forged file reaches this.
const MAX_DEPTH: usize = 32;
/// PyTorch's `kMinBlockSize` and `kSmallSize`: how much larger than asked a block can be.
const BLOCK_ALIGNMENT: u64 = 512;
const MAX_UNSPLIT_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ModuleTree {
    /// The bytes are those at the peak. Below level `tensor` they are those that a walk saw.
    pub is_at_peak: bool,
    /// Each module before its children, and siblings largest first.
    pub modules: Vec<ModuleSummary>,
    /// What belongs to no module that has a name.
    pub outside: ModuleBytes,
}

/// Like modules, including their children.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ModuleSummary {
    pub path: String,
    /// What the path adds to the parent's.
    pub name: String,
    pub class: String,
    pub depth: usize,
    pub count: usize,
    #[serde(flatten)]
    pub bytes: ModuleBytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ModuleBytes {
    pub parameters_bytes: u64,
    pub gradients_bytes: u64,
    pub optimizer_state_bytes: u64,
    pub activations_bytes: u64,
    pub other_bytes: u64,
}

impl From<RoleBytes> for ModuleBytes {
    fn from(bytes: RoleBytes) -> Self {
        Self {
            parameters_bytes: bytes.parameters,
            gradients_bytes: bytes.gradients,
            optimizer_state_bytes: bytes.optimizer_state,
            activations_bytes: bytes.activations,
            other_bytes: bytes.other,
        }
    }
}

impl ModuleBytes {
    pub fn columns(self) -> [u64; 5] {
        [
            self.parameters_bytes,
            self.gradients_bytes,
            self.optimizer_state_bytes,
            self.activations_bytes,
            self.other_bytes,
        ]
    }

    pub fn total(self) -> u64 {
        total(self.columns())
    }
}

/// `None` if no module has memory on the device.
pub(super) fn module_tree(
    view: &DeviceView,
    walks: &[(&HeapWalk, &DeviceHeap)],
    keys: Keys,
) -> Option<ModuleTree> {
    let pool = &view.account.pool;
    let is_at_peak = pool.allocated.is_used();
    // Each has a walk, and the bytes of each of its groups and then of no module.
    let (walk, mut bytes) = if is_at_peak {
        let tally = pool.tensors.tally_at_peak(&view.process.training);
        let all = walks.iter().rev().map(|&(walk, heap)| (walk, at_peak(walk, heap, &tally)));
        all.min_by_key(|(walk, bytes)| (bytes[walk.modules.len()].total(), walk.was_busy))?
    } else {
        walks.last().map(|&(walk, heap)| (walk, as_walked(walk, heap)))?
    };
    let outside = bytes.pop()?.into();
    let (mut children, mut roots) = (vec![Vec::new(); bytes.len()], Vec::new());
    for (index, group) in walk.modules.iter().enumerate().rev() {
        let own = bytes[index];
        match group.parent.map(|it| it as usize).filter(|&parent| parent < index) {
            _ if own.total() == 0 => {}
            Some(parent) => {
                bytes[parent].add_all(&own);
                children[parent].push(index);
            }
            None => roots.push(index),
        }
    }
    let by_size = |mut indices: Vec<usize>| {
        indices.sort_by_key(|&index| bytes[index].total());
        indices.into_iter()
    };
    let mut pending: Vec<_> = by_size(roots).map(|index| (index, 0, HeapPath::default())).collect();
    let mut modules = Vec::new();
    while let Some((index, depth, parent)) = pending.pop() {
        let group = &walk.modules[index];
        let path = parent.followed_by(&group.name);
        modules.push(ModuleSummary {
            path: keys.text(&path),
            name: keys.text(&group.name),
            class: group.class.clone(),
            depth,
            count: group.addresses.len(),
            bytes: bytes[index].into(),
        });
        let below = by_size(std::mem::take(&mut children[index])).filter(|_| depth < MAX_DEPTH);
        pending.extend(below.map(|child| (child, depth + 1, path.clone())));
    }
    (!modules.is_empty()).then_some(ModuleTree { is_at_peak, modules, outside })
}

fn as_walked(walk: &HeapWalk, heap: &DeviceHeap) -> Vec<RoleBytes> {
    let (outside, mut bytes) =
        (walk.modules.len(), vec![RoleBytes::default(); walk.modules.len() + 1]);
    for (group, sum) in &heap.by_module {
        bytes[group.map_or(outside, |it| outside.min(it as usize))].add_all(sum);
    }
    bytes
}

fn at_peak(walk: &HeapWalk, heap: &DeviceHeap, tally: &RoleTally) -> Vec<RoleBytes> {
    let groups = walk.modules.iter().enumerate();
    let groups: FxHashMap<_, _> =
        groups.flat_map(|(index, it)| it.addresses.iter().map(move |&at| (at, index))).collect();
    let (outside, mut bytes) =
        (walk.modules.len(), vec![RoleBytes::default(); walk.modules.len() + 1]);
    for (address, sum) in &tally.by_module {
        bytes[groups.get(address).copied().unwrap_or(outside)].add_all(sum);
    }
    if bytes[..outside].iter().all(|it| it.gradients == 0) {
        for (group, size) in match_gradients(&heap.trained, &tally.gradient_sizes) {
            bytes[outside].gradients = bytes[outside].gradients.saturating_sub(size);
            bytes[outside.min(group as usize)].add(Role::Gradient, size);
        }
    }
    bytes
}

/// The backward pass calls no module, and the peak's gradients are seldom those that a walk saw. But
/// each has its parameter's size. That settles a size if only one group has it, or if every
/// parameter of that size has a gradient.
fn match_gradients(
    trained: &[(u64, Option<u32>, u64)],
    sizes: &FxHashMap<u64, u64>,
) -> Vec<(u32, u64)> {
    let mut by_size: BTreeMap<u64, (Vec<_>, BTreeMap<u64, u64>)> = BTreeMap::new();
    trained
        .iter()
        .for_each(|&(size, group, count)| by_size.entry(size).or_default().0.push((group, count)));
    for (&block, &count) in sizes {
        let slack = if block > MAX_UNSPLIT_BYTES { MAX_UNSPLIT_BYTES } else { BLOCK_ALIGNMENT - 1 };
        if let Some((_, (_, blocks))) =
            by_size.range_mut(block.saturating_sub(slack)..=block).next_back()
        {
            blocks.insert(block, count);
        }
    }
    let mut matched = Vec::new();
    for (groups, blocks) in by_size.into_values() {
        if groups.len() > 1 && total(blocks.values().copied()) < total(groups.iter().map(|it| it.1))
        {
            continue;
        }
        let mut blocks =
            blocks.into_iter().flat_map(|(size, count)| std::iter::repeat_n(size, count as usize));
        for (group, count) in groups {
            let bytes = total(blocks.by_ref().take(count as usize));
            matched.extend(group.map(|group| (group, bytes)));
        }
    }
    matched
}
