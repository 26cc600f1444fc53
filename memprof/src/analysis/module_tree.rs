//! A device's memory as a tree of `nn.Module`s, split by role.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::device_view::DeviceView;
use crate::model::{DeviceHeap, HeapPath, HeapWalk, Keys, RoleBytes, total};

/// A walk makes no deeper tree, so only a forged file reaches this.
const MAX_DEPTH: usize = 32;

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
        let tally = pool.tensors.tally_at_peak(&view.process.training).by_module;
        let all = walks.iter().map(|&(walk, heap)| (walk, at_peak(walk, heap, &tally)));
        all.min_by_key(|(walk, bytes)| (bytes[walk.modules.len()].total(), !walk.was_busy))?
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

/// `tally` has the bytes at the peak by the module's address.
fn at_peak(
    walk: &HeapWalk,
    heap: &DeviceHeap,
    tally: &FxHashMap<u64, RoleBytes>,
) -> Vec<RoleBytes> {
    let groups = walk.modules.iter().enumerate();
    let groups: FxHashMap<_, _> =
        groups.flat_map(|(index, it)| it.addresses.iter().map(move |&at| (at, index))).collect();
    let (outside, mut bytes) =
        (walk.modules.len(), vec![RoleBytes::default(); walk.modules.len() + 1]);
    for (address, sum) in tally {
        bytes[groups.get(address).copied().unwrap_or(outside)].add_all(sum);
    }
    // The backward pass calls no module, and the peak's gradients are seldom those that a walk saw.
    // But if there are enough for every trained parameter, each has one of its own size.
    let walked = as_walked(walk, heap);
    let missing: Vec<_> =
        (0..outside).map(|it| walked[it].trainable.saturating_sub(bytes[it].gradients)).collect();
    if let Some(rest) = bytes[outside].gradients.checked_sub(total(missing.iter().copied())) {
        bytes.iter_mut().zip(missing).for_each(|(sum, more)| sum.gradients += more);
        bytes[outside].gradients = rest;
    }
    bytes
}
