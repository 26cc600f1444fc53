//! The objects that a walk has found, and the references between them.

use std::num::NonZeroU32;
use std::rc::Rc;

use super::python::{Shape, Type};
use super::reference::{Kind, Label};

pub type NodeId = usize;
pub type EdgeId = usize;

pub const ROOT: NodeId = 0;

#[derive(Clone, Debug)]
pub struct Node {
    pub address: u64,
    pub kind: Kind,
    /// The type of a Python object.
    pub class: Option<Rc<Type>>,
    /// `None` if the edges cannot be checked against it.
    pub reference_count: Option<NonZeroU32>,
    /// Something that the walk did not find refers to the object.
    pub has_unknown_holder: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Edge {
    from: u32,
    to: u32,
    pub label: Label,
}

pub struct Graph {
    pub nodes: Vec<Node>,
    pub edges: Vec<Edge>,
    outgoing: Adjacency,
    incoming: Adjacency,
}

/// Each node's edges are those in `edges` from its start to the next node's.
struct Adjacency {
    starts: Vec<u32>,
    edges: Vec<u32>,
}

impl Node {
    pub fn shape(&self) -> Option<Shape> {
        Some(self.class.as_ref()?.shape)
    }

    pub fn is_nn_module(&self) -> bool {
        self.class.as_ref().is_some_and(|class| class.is_nn_module)
    }
}

impl Edge {
    pub fn new(from: NodeId, to: NodeId, label: Label) -> Self {
        Self { from: from as u32, to: to as u32, label }
    }

    pub fn from(self) -> NodeId {
        self.from as NodeId
    }

    pub fn to(self) -> NodeId {
        self.to as NodeId
    }
}

impl Graph {
    pub fn new(nodes: Vec<Node>, edges: Vec<Edge>) -> Self {
        let index =
            |end: fn(Edge) -> NodeId| Adjacency::new(nodes.len(), edges.iter().map(|&it| end(it)));
        Self { outgoing: index(Edge::from), incoming: index(Edge::to), nodes, edges }
    }

    pub fn outgoing(&self, node: NodeId) -> impl Iterator<Item = (EdgeId, Edge)> + Clone {
        self.outgoing.of(node).map(|id| (id, self.edges[id]))
    }

    pub fn incoming(&self, node: NodeId) -> impl Iterator<Item = (EdgeId, Edge)> + Clone {
        self.incoming.of(node).map(|id| (id, self.edges[id]))
    }

    pub fn ids(&self) -> std::ops::Range<NodeId> {
        0..self.nodes.len()
    }

    /// Marks the nodes that `starts` lead to, along the edges for which `follows` holds.
    pub fn descendants(
        &self,
        starts: impl IntoIterator<Item = NodeId>,
        follows: impl Fn(EdgeId, Edge) -> bool,
    ) -> Vec<bool> {
        let next =
            |node| self.outgoing(node).filter(|&(id, it)| follows(id, it)).map(|it| it.1.to());
        reach(self.nodes.len(), starts, next)
    }

    /// Marks the nodes that lead to `ends`, along the edges for which `follows` holds.
    pub fn ancestors(
        &self,
        ends: impl IntoIterator<Item = NodeId>,
        follows: impl Fn(EdgeId, Edge) -> bool,
    ) -> Vec<bool> {
        let next =
            |node| self.incoming(node).filter(|&(id, it)| follows(id, it)).map(|it| it.1.from());
        reach(self.nodes.len(), ends, next)
    }

    /// The graph of the root and the nodes that lead to one for which `is_wanted` holds.
    pub fn leading_to(nodes: Vec<Node>, edges: Vec<Edge>, is_wanted: fn(&Node) -> bool) -> Self {
        let incoming = Adjacency::new(nodes.len(), edges.iter().map(|edge| edge.to()));
        let wanted = (0..nodes.len()).filter(|&id| id == ROOT || is_wanted(&nodes[id]));
        let is_kept =
            reach(nodes.len(), wanted, |node| incoming.of(node).map(|id| edges[id].from()));
        drop(incoming);
        let renumber =
            |next: &mut u32, &is_kept| Some(std::mem::replace(next, *next + u32::from(is_kept)));
        let new_ids: Vec<u32> = is_kept.iter().scan(0, renumber).collect();
        let edges = edges.into_iter().filter(|edge| is_kept[edge.to()]);
        let edges = edges.map(|it| Edge { from: new_ids[it.from()], to: new_ids[it.to()], ..it });
        let nodes = nodes.into_iter().zip(&is_kept).filter(|it| *it.1).map(|it| it.0);
        let (mut nodes, mut edges): (Vec<_>, Vec<_>) = (nodes.collect(), edges.collect());
        nodes.shrink_to_fit();
        edges.shrink_to_fit();
        Self::new(nodes, edges)
    }
}

impl Adjacency {
    /// `ends` has the node under which each edge is listed.
    fn new(node_count: usize, ends: impl Iterator<Item = NodeId> + Clone) -> Self {
        let mut starts = vec![0_u32; node_count + 2];
        ends.clone().for_each(|node| starts[node + 2] += 1);
        (1..starts.len()).for_each(|index| starts[index] += starts[index - 1]);
        let mut edges = vec![0; starts[node_count + 1] as usize];
        // This moves each start on to the next node's, which is where it belongs.
        for (id, node) in (0..).zip(ends) {
            edges[starts[node + 1] as usize] = id;
            starts[node + 1] += 1;
        }
        Self { starts, edges }
    }

    fn of(&self, node: NodeId) -> impl Iterator<Item = EdgeId> + Clone {
        let range = self.starts[node] as usize..self.starts[node + 1] as usize;
        self.edges[range].iter().map(|&id| id as EdgeId)
    }
}

fn reach<I: Iterator<Item = NodeId>>(
    node_count: usize,
    starts: impl IntoIterator<Item = NodeId>,
    next: impl Fn(NodeId) -> I,
) -> Vec<bool> {
    let mut is_reached = vec![false; node_count];
    let mut is_new = |&node: &NodeId| !std::mem::replace(&mut is_reached[node], true);
    let mut pending: Vec<_> = starts.into_iter().filter(&mut is_new).collect();
    while let Some(node) = pending.pop() {
        pending.extend(next(node).filter(&mut is_new));
    }
    is_reached
}
