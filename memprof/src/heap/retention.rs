//! What deleting a reference would free, and what else would have to go.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::blocks::HeldBlock;
use super::graph::{Edge, EdgeId, Graph, NodeId, ROOT};
use super::naming::{FoldedPath, Tree};
use super::python::Shape;
use super::reference::Label;
use crate::model::{HeapPath, total};

const MAX_OTHER_HOLDERS: usize = 8;
/// The other holders are named by this many of their references.
const MAX_OTHER_REFERENCES: usize = 1 << 14;
const UNKNOWN_HOLDER: &str = "<native code>";

pub struct Retention<'a> {
    graph: &'a Graph,
    /// The nodes that stay alive whatever is deleted.
    roots: Vec<NodeId>,
    /// The nodes that are no garbage now.
    is_live: Vec<bool>,
}

/// The heap after some references are deleted and the garbage is collected.
pub struct Deletion<'a> {
    before: &'a Retention<'a>,
    edges: FxHashSet<EdgeId>,
    is_live: Vec<bool>,
}

impl<'a> Retention<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let is_root = |&id: &NodeId| {
            let node = &graph.nodes[id];
            id == ROOT || node.has_unknown_holder || node.shape() == Some(Shape::Type)
        };
        let roots: Vec<_> = graph.ids().filter(is_root).collect();
        let is_live = graph.descendants(roots.iter().copied(), |_, edge| edge.label.is_counted());
        Self { graph, roots, is_live }
    }

    pub fn is_live(&self) -> &[bool] {
        &self.is_live
    }

    /// Deleting two or more items of a container stands for clearing it.
    pub fn delete(&'a self, mut edges: FxHashSet<EdgeId>) -> Deletion<'a> {
        let is_item = |edge: &Edge| matches!(edge.label, Label::Index(_) | Label::Item);
        let deleted: Vec<_> = edges.iter().map(|&id| self.graph.edges[id]).collect();
        let mut items: FxHashMap<NodeId, usize> = FxHashMap::default();
        deleted
            .iter()
            .filter(|it| is_item(it))
            .for_each(|edge| *items.entry(edge.from()).or_default() += 1);
        let cleared = items.into_iter().filter(|&(_, count)| count > 1);
        let cleared = cleared.flat_map(|(container, _)| self.graph.outgoing(container));
        edges.extend(cleared.filter(|(_, edge)| is_item(edge)).map(|(id, _)| id));
        // An `OrderedDict` has two references to each key.
        for key in deleted.into_iter().filter(|edge| edge.label == Label::Key) {
            let is_twin = |edge: &Edge| (edge.from(), edge.label) == (key.from(), Label::Key);
            edges.extend(
                self.graph.incoming(key.to()).filter(|(_, edge)| is_twin(edge)).map(|(id, _)| id),
            );
        }
        let follows = |id, edge: Edge| edge.label.is_counted() && !edges.contains(&id);
        let is_live = self.graph.descendants(self.roots.iter().copied(), follows);
        Deletion { before: self, edges, is_live }
    }
}

impl Deletion<'_> {
    pub fn freed_bytes(&self, blocks: &[&HeldBlock]) -> u64 {
        let is_held =
            |block: &HeldBlock, is_live: &[bool]| block.storages.iter().any(|&it| is_live[it]);
        let freed = blocks
            .iter()
            .filter(|it| is_held(it, &self.before.is_live) && !is_held(it, &self.is_live));
        total(freed.map(|block| block.bytes))
    }

    /// What still keeps any of `blocks`, each by the first name in which it differs from `owner`.
    pub fn other_holders(
        &self,
        tree: &mut Tree,
        owner: FoldedPath,
        blocks: &[&HeldBlock],
    ) -> Vec<HeapPath> {
        let graph = self.before.graph;
        let kept: Vec<_> = blocks
            .iter()
            .flat_map(|it| &it.storages)
            .copied()
            .filter(|&it| self.is_live[it])
            .collect();
        if kept.is_empty() {
            return Vec::new();
        }
        // The other holders are where references enter what was under the owner.
        let under = self.edges.iter().map(|&id| graph.edges[id].to());
        let is_under = graph
            .descendants(under, |_, edge| edge.label.is_counted() && edge.label != Label::Class);
        let is_shared = graph.ancestors(kept, |_, edge| {
            is_under[edge.to()] && self.is_live[edge.from()] && is_under[edge.from()]
        });
        let shared = || graph.ids().filter(|&id| is_shared[id]);
        let entering = shared().flat_map(|node| graph.incoming(node)).filter(|&(id, edge)| {
            edge.label.is_counted()
                && self.is_live[edge.from()]
                && !is_shared[edge.from()]
                && !self.edges.contains(&id)
        });

        let mut others: BTreeMap<usize, FoldedPath> = BTreeMap::new();
        let mut has_unknown = shared().any(|id| graph.nodes[id].has_unknown_holder);
        for (id, _) in entering.take(MAX_OTHER_REFERENCES) {
            let Some(place) = tree.place_after(id) else {
                has_unknown = true;
                continue;
            };
            let path = tree.paths.first_difference(place.path, owner);
            tree.paths.fold(others.entry(tree.paths.pattern(path)).or_insert(path.into()), path);
        }
        let names = others.into_values().map(|path| tree.paths.render(path, 0));
        names.chain(has_unknown.then(|| UNKNOWN_HOLDER.into())).take(MAX_OTHER_HOLDERS).collect()
    }
}
