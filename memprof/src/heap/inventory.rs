//! Lists one device's tensors, and sums them by module and role.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::graph::NodeId;
use super::holders::{PlacedBlock, tensor_info};
use super::naming::Tree;
use super::reference::Kind;
use super::roles::StorageRole;
use crate::model::{HeapPath, HeapTensor, KeptBy, Role, RoleBytes};

const MAX_TENSORS: usize = 20_000;
const MAX_NAMED_TENSORS: usize = 100;
/// Each holder has at least this many of its blocks listed, so that its sites can be found.
const MIN_TENSORS_PER_HOLDER: usize = 8;

pub struct Inventory<'a> {
    pub tree: &'a Tree<'a>,
    pub roles: &'a FxHashMap<NodeId, StorageRole>,
    /// Each module's index among the groups.
    pub groups: &'a FxHashMap<NodeId, u32>,
}

impl Inventory<'_> {
    /// The tensors, and whether all that have a role are among them. `blocks` has the largest first.
    pub fn tensors(&self, blocks: &[PlacedBlock]) -> (Vec<HeapTensor>, bool) {
        let with_role = blocks.iter().filter(|it| self.role(it).is_some()).count();
        let mut room = [MAX_TENSORS.saturating_sub(with_role).max(MAX_NAMED_TENSORS), MAX_TENSORS];
        let (mut tensors, mut listed) = (Vec::new(), FxHashMap::<u32, usize>::default());
        for block in blocks {
            let room = &mut room[usize::from(self.role(block).is_some())];
            let count = block.holder.map(|holder| listed.entry(holder).or_default());
            if *room > 0 || count.as_ref().is_some_and(|count| **count < MIN_TENSORS_PER_HOLDER) {
                *room = room.saturating_sub(1);
                count.into_iter().for_each(|count| *count += 1);
                tensors.push(self.tensor(block, tensors.len() < MAX_NAMED_TENSORS));
            }
        }
        (tensors, with_role <= MAX_TENSORS)
    }

    /// What a graph has saved counts as activations, of no known module.
    pub fn by_module(&self, blocks: &[PlacedBlock]) -> Vec<(Option<u32>, RoleBytes)> {
        let mut sums: BTreeMap<Option<u32>, RoleBytes> = BTreeMap::new();
        for placed in blocks {
            let (known, block) = (self.role(placed), placed.block);
            let is_saved = placed.place.kept_by == Some(KeptBy::Graph);
            let otherwise = if is_saved { Role::Activation } else { Role::Other };
            let sum = sums.entry(known.and_then(|it| self.group(it))).or_default();
            sum.add(known.map_or(otherwise, |it| it.role), block.bytes);
        }
        sums.into_iter().collect()
    }

    /// Each size of a trained parameter in each group of modules, with how many there are.
    pub fn trained(&self, blocks: &[PlacedBlock]) -> Vec<(u64, Option<u32>, u64)> {
        let mut counts: BTreeMap<_, u64> = BTreeMap::new();
        for (role, placed) in
            blocks.iter().filter_map(|it| Some((self.role(it).filter(|it| it.is_trainable)?, it)))
        {
            *counts.entry((placed.block.storage_bytes, self.group(role))).or_default() += 1;
        }
        counts
            .into_iter()
            .take(MAX_TENSORS)
            .map(|((size, group), count)| (size, group, count))
            .collect()
    }

    fn group(&self, role: StorageRole) -> Option<u32> {
        self.groups.get(&role.module?).copied()
    }

    fn role(&self, placed: &PlacedBlock) -> Option<StorageRole> {
        placed
            .block
            .storages
            .iter()
            .filter_map(|it| self.roles.get(it))
            .min_by_key(|it| it.role)
            .copied()
    }

    fn tensor(&self, placed: &PlacedBlock, is_named: bool) -> HeapTensor {
        let (tree, role) = (self.tree, self.role(placed));
        let tensor = placed.place.edge.map(|edge| edge.from());
        let (dtype, shape) =
            tensor.and_then(|it| tensor_info(tree, it)).map(|it| (it.dtype, it.shape)).unzip();
        HeapTensor {
            address: placed.block.address,
            bytes: placed.block.bytes,
            holder: placed.holder,
            dtype: dtype.flatten().map(Into::into),
            shape,
            name: is_named.then(|| self.name(placed)),
            role: role.map(|it| it.role),
            module: role
                .and_then(|it| it.module)
                .map(|module| tree.namer.graph.nodes[module].address),
        }
    }

    /// A tensor that a graph has saved is named by the node that saved it.
    fn name(&self, placed: &PlacedBlock) -> HeapPath {
        let (tree, path) = (self.tree, self.tree.paths.render(placed.place.path.into(), 0));
        let parent = |&node: &NodeId| Some(tree.places[node].as_ref()?.edge?.from());
        let is_node = |&it: &NodeId| tree.namer.graph.nodes[it].kind == Kind::AutogradNode;
        match std::iter::successors(Some(placed.storage), parent).find(is_node) {
            Some(node) => path.followed_by(
                &format!(" → saved by {}", tree.namer.type_name(node)).as_str().into(),
            ),
            None => path,
        }
    }
}
