//! What deleting some references would leave alive.

use rustc_hash::FxHashSet;

use super::blocks::HeldBlock;
use super::graph::{Edge, EdgeId, Graph, NodeId, ROOT};
use super::naming::Tree;
use super::python::Shape;
use crate::model::total;

pub struct Retention<'a> {
    graph: &'a Graph,
    /// The nodes that stay alive whatever is deleted.
    roots: Vec<NodeId>,
    /// The nodes that are no garbage now.
    pub is_live: Vec<bool>,
}

/// The heap after some references are deleted and the garbage is collected.
pub struct Deletion<'a> {
    before: &'a Retention<'a>,
    pub edges: FxHashSet<EdgeId>,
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

    pub fn delete(&'a self, edges: FxHashSet<EdgeId>) -> Deletion<'a> {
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

    /// The edges that keep any of `blocks` alive by entering what the deleted ones named, and
    /// whether an unknown holder does.
    pub fn remaining_holders(&self, tree: &Tree, blocks: &[&HeldBlock]) -> (Vec<EdgeId>, bool) {
        let graph = self.before.graph;
        let kept =
            blocks.iter().flat_map(|it| &it.storages).copied().filter(|&it| self.is_live[it]);
        if kept.clone().next().is_none() {
            return (Vec::new(), false);
        }
        let remains = |id, edge: Edge| {
            edge.label.is_counted() && self.is_live[edge.from()] && !self.edges.contains(&id)
        };
        let under = self.edges.iter().map(|&id| graph.edges[id].to());
        let is_on_path = |_, edge: Edge| {
            tree.places[edge.to()]
                .as_ref()
                .and_then(|it| it.edge)
                .is_some_and(|it| it.from() == edge.from())
        };
        let is_under = graph.descendants(under, is_on_path);
        let is_shared =
            graph.ancestors(kept, |id, edge| remains(id, edge) && is_under[edge.from()]);
        let shared = || graph.ids().filter(|&id| is_shared[id]);
        let entering = shared().flat_map(|node| graph.incoming(node));
        let entering = entering.filter(|&(id, edge)| remains(id, edge) && !is_shared[edge.from()]);
        (
            entering.map(|(id, _)| id).collect(),
            shared().any(|id| graph.nodes[id].has_unknown_holder),
        )
    }
}
