//! The tree of cheapest paths, by Dijkstra's algorithm.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashSet;

use super::cycles;
use super::paths::{ARROW, EMPTY, FoldedPath, PathId, Paths};
use super::steps::{Namer, Scope, Step};
use crate::heap::graph::{Edge, EdgeId, NodeId, ROOT};
use crate::heap::python::Shape;
use crate::heap::reference::{Kind, Label};
use crate::model::KeptBy;

const MAX_TWIN_CANDIDATES: usize = 16;

/// How a node is reached.
#[derive(Clone, Debug, Default)]
pub struct Place {
    /// Nodes with a lower rank have more natural paths.
    pub rank: usize,
    pub edge: Option<Edge>,
    pub path: PathId,
    scope: Scope,
    /// The path stops at a graph or a cycle, or begins at an object that native code holds.
    pub kept_by: Option<KeptBy>,
    /// The tensor that the path names.
    pub tensor: Option<NodeId>,
    /// What a program could delete to drop the node.
    pub owner: Option<Owner>,
    /// The path has gone on from the owner into a frame or a closure.
    is_past_owner: bool,
    /// The path of the outermost module that the node is a member of, or that it is.
    pub model: Option<PathId>,
    /// The innermost module that the node is a member of.
    pub module: Option<NodeId>,
}

#[derive(Clone, Copy, Debug)]
pub struct Owner {
    pub path: PathId,
    pub edge: EdgeId,
}

pub struct Tree<'a> {
    pub namer: &'a Namer<'a>,
    pub paths: Paths,
    pub places: Vec<Option<Place>>,
    /// The nodes that have a place, by rank.
    pub order: Vec<NodeId>,
}

impl<'a> Tree<'a> {
    /// Names what the roots reach.
    pub fn new(namer: &'a Namer<'a>) -> Self {
        let places = vec![None; namer.graph.nodes.len()];
        let mut tree = Self { namer, paths: Paths::new(), places, order: Vec::new() };
        tree.grow(vec![(ROOT, Place::default())]);
        tree
    }

    /// Names what only native code holds, of the nodes at these addresses.
    pub fn add_native_holders(&mut self, addresses: &FxHashSet<u64>) {
        let graph = self.namer.graph;
        let held = graph.ids().filter(|&id| {
            self.places[id].is_none() && addresses.contains(&graph.nodes[id].address)
        });
        let seeds = held.collect::<Vec<_>>().into_iter().map(|node| {
            let name = format!("<{} held by native code>", self.namer.type_name(node));
            (node, self.seed(name, KeptBy::NativeCode))
        });
        let seeds = seeds.collect();
        self.grow(seeds);
    }

    /// Names the garbage, which is what `is_live` leaves out.
    pub fn add_cycles(&mut self, is_live: &[bool]) {
        let graph = self.namer.graph;
        let mut is_candidate: Vec<_> = is_live.iter().map(|is_live| !is_live).collect();
        for storage in graph.ids().filter(|&id| graph.nodes[id].kind == Kind::Storage) {
            if is_candidate[storage]
                && self.places[storage].is_none()
                && let Some(cycle) = cycles::cycle_before(graph, storage, &mut is_candidate)
            {
                let start = cycle[0].from();
                let seed = self.seed(cycles::describe(self.namer, cycle), KeptBy::Cycle);
                self.grow(vec![(start, seed)]);
            }
        }
    }

    fn seed(&mut self, name: String, kept_by: KeptBy) -> Place {
        let path = self.paths.extend(EMPTY, name.into(), None);
        Place { path, kept_by: Some(kept_by), is_past_owner: true, ..Place::default() }
    }

    fn grow(&mut self, seeds: Vec<(NodeId, Place)>) {
        let (graph, mut queue) = (self.namer.graph, BinaryHeap::new());
        seeds.into_iter().for_each(|(node, place)| self.settle(node, place, 0, &mut queue));
        while let Some(Reverse((cost, id))) = queue.pop() {
            let edge = graph.edges[id];
            if self.places[edge.to()].is_none()
                && let Some(place) = self.place_after(id)
            {
                self.settle(edge.to(), place, cost, &mut queue);
            }
        }
    }

    fn settle(
        &mut self,
        node: NodeId,
        mut place: Place,
        cost: u64,
        queue: &mut BinaryHeap<Reverse<(u64, EdgeId)>>,
    ) {
        let graph = self.namer.graph;
        if graph.nodes[node].kind == Kind::Tensor && place.kept_by != Some(KeptBy::Graph) {
            place.tensor.get_or_insert(node);
        }
        if graph.nodes[node].is_nn_module() && !place.is_at_end() {
            place.model.get_or_insert(place.path);
        }
        for (id, edge) in graph.outgoing(node).filter(|(_, edge)| self.places[edge.to()].is_none())
        {
            // A value stack has stale slots, so one counts only for a reference that is missing.
            if !matches!(edge.label, Label::Temporary { .. })
                || graph.nodes[edge.to()].has_unknown_holder
            {
                queue.push(Reverse((
                    cost + u64::from(self.namer.step(edge, &place.scope).cost),
                    id,
                )));
            }
        }
        self.places[node] = Some(Place { rank: self.order.len(), ..place });
        self.order.push(node);
    }

    /// The place that an edge's target has if it is reached by that edge.
    pub fn place_after(&mut self, id: EdgeId) -> Option<Place> {
        let (graph, edge) = (self.namer.graph, self.namer.graph.edges[id]);
        let (source, before) = (&graph.nodes[edge.from()], self.places[edge.from()].clone()?);
        let Step { part, scope, is_member, is_indirect, .. } = self.namer.step(edge, &before.scope);
        let mut place = Place { edge: Some(edge), scope, ..before };
        if source.is_nn_module() {
            place.module = Some(edge.from());
        }
        if edge.label == Label::Graph && !place.is_at_end() {
            (place.kept_by, place.model) = (Some(KeptBy::Graph), None);
        }
        if place.is_at_end() {
            place.module = None;
            return Some(place);
        }
        let Some(mut part) = part else {
            // Deleting a variable empties its cell, which closures may share.
            if edge.label == Label::Contents && !place.is_past_owner {
                place.owner.iter_mut().for_each(|owner| owner.edge = id);
            }
            return Some(place);
        };
        // A function that is reached by its name need not be named again for its variables.
        let name = self.paths.last_text(place.path).rsplit(['.', ' ']).next().unwrap_or_default();
        if let Some(rest) =
            part.text.strip_prefix(&format!("{ARROW}{name}{ARROW}")).filter(|_| is_indirect)
        {
            part.text = format!("{ARROW}{rest}");
        }
        place.is_past_owner |=
            is_indirect && place.owner.is_some() || matches!(edge.label, Label::Temporary { .. });
        // The event loop's own path to a task says nothing.
        if edge.label == Label::Unnamed
            && part.text.ends_with("coroutine")
            && self.namer.type_name(edge.from()).contains("Task")
        {
            (place.path, part.text, place.owner, place.is_past_owner) =
                (EMPTY, "<task>".into(), None, true);
        }
        place.path = self.paths.extend(place.path, part, Some(id));
        // A tensor subclass keeps its data in an attribute.
        let is_inner_tensor = [edge.to(), self.object_of(edge.from())]
            .iter()
            .all(|&it| graph.nodes[it].shape() == Some(Shape::Tensor));
        if !is_member && !is_inner_tensor {
            (place.model, place.module) = (None, None);
        }
        if place.model.is_none() && !place.is_past_owner && self.can_delete(edge) {
            place.owner = Some(Owner { path: place.path, edge: id });
        }
        place.tensor = None;
        Some(place)
    }

    /// What to delete to drop `place`, as well as `owner`: the first name in which the two differ.
    pub fn rival_of(&self, owner: FoldedPath, place: &Place) -> Option<Owner> {
        let own = place.owner?;
        let path = self.paths.first_difference(own.path, owner);
        let shorter = self.paths.last_edge(path).filter(|_| path != own.path);
        Some(shorter.map_or(own, |edge| Owner { path, edge }))
    }

    /// A tuple's item cannot be deleted, nor a field that a dict has as an item too.
    fn can_delete(&self, edge: Edge) -> bool {
        let (graph, object) = (self.namer.graph, self.object_of(edge.from()));
        let is_item =
            |(_, it): (EdgeId, Edge)| it.from() == object && matches!(it.label, Label::Value(_));
        match graph.nodes[object].shape() {
            Some(Shape::Tuple) => self.places[object].as_ref().is_some_and(|it| it.owner.is_none()),
            Some(Shape::Dict)
                if object != edge.from() || matches!(edge.label, Label::Attribute(_)) =>
            {
                !graph.incoming(edge.to()).take(MAX_TWIN_CANDIDATES).any(is_item)
            }
            _ => true,
        }
    }

    /// The object whose `__dict__` a node is, or else the node.
    fn object_of(&self, node: NodeId) -> NodeId {
        let edge = self.places[node].as_ref().and_then(|place| place.edge);
        edge.filter(|edge| edge.label == Label::Attributes).map_or(node, Edge::from)
    }
}

impl Place {
    /// Whether the path gets no more parts.
    pub fn is_at_end(&self) -> bool {
        matches!(self.kept_by, Some(KeptBy::Graph | KeptBy::Cycle))
    }
}
