//! The tree of `nn.Module`s, with like layers folded.

use rustc_hash::FxHashMap;

use super::graph::NodeId;
use super::naming::{FoldedPath, Tree};
use crate::model::ModuleGroup;

const MAX_GROUPS: usize = 4096;
const MAX_MODULES: usize = 1 << 16;

/// The groups, parents first, and each module's index among them.
pub fn module_groups(tree: &Tree) -> (Vec<ModuleGroup>, FxHashMap<NodeId, u32>) {
    let (graph, paths) = (tree.namer.graph, &tree.paths);
    let mut groups: Vec<(FoldedPath, ModuleGroup)> = Vec::new();
    let (mut by_key, mut by_node) = (FxHashMap::default(), FxHashMap::default());
    let modules = tree.order.iter().filter(|&&id| graph.nodes[id].is_nn_module());
    for (node, place) in
        modules.take(MAX_MODULES).filter_map(|&id| Some((id, tree.places[id].as_ref()?)))
    {
        let parent = place.module.and_then(|parent| by_node.get(&parent).copied());
        let key = (parent, paths.pattern(place.path), tree.namer.type_name(node));
        if place.is_at_end() || groups.len() == MAX_GROUPS && !by_key.contains_key(&key) {
            continue;
        }
        let index = *by_key.entry(key).or_insert_with_key(|(.., class)| {
            let group = ModuleGroup { class: class.clone(), parent, ..ModuleGroup::default() };
            groups.push((place.path.into(), group));
            groups.len() as u32 - 1
        });
        let (path, group) = &mut groups[index as usize];
        paths.fold(path, place.path);
        group.addresses.push(graph.nodes[node].address);
        by_node.insert(node, index);
    }
    let depths: Vec<_> = groups.iter().map(|(path, _)| paths.depth(path.first)).collect();
    let named = groups.into_iter().map(|(path, group)| {
        let name = paths.render(path, group.parent.map_or(0, |parent| depths[parent as usize]));
        ModuleGroup { name, ..group }
    });
    (named.collect(), by_node)
}
