//! Reads the heap into a graph, and then reads the part that leads to tensors a second time.
//!
//! Reference counts are the proof that all holders of an object are known. An edge that both
//! readings do not have is dropped, so a job that keeps running gets no path that was never true.

use std::collections::VecDeque;
use std::hash::BuildHasher as _;

use hashbrown::HashTable;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::graph::{Edge, Graph, Node, NodeId, ROOT};
use super::objects::Objects;
use super::python::Shape;
use super::reference::{Kind, Label, Reference, References};
use super::torch::StorageInfo;

/// A container with more items waits for the others, so that it cannot use up the walk.
const MAX_EARLY_ITEMS: u64 = 1 << 16;
const MAX_INSPECTED_ITEMS: u64 = 8;
/// The limit on edges, for each object of the limit on those.
const EDGES_PER_OBJECT: usize = 4;
/// The modules that are read before the libraries: the script, and the last exception's home.
const FIRST_MODULES: [&str; 2] = ["__main__", "sys"];
/// Room for this many objects is reserved, since growing a vector can hold two copies of it.
const EXPECTED_OBJECTS: usize = 400_000;

pub struct Crawl {
    /// What leads to a storage or to an `nn.Module`.
    pub graph: Graph,
    pub objects: usize,
    pub is_cut: bool,
    /// Whether there was a Python tensor, whatever could be read of it.
    pub has_tensors: bool,
    /// Each storage as it was read, by its address.
    pub storages: FxHashMap<u64, StorageInfo>,
}

/// The order in which objects are read. A walk that is cut then has the user's own variables.
#[derive(Clone, Copy)]
enum Priority {
    User,
    Library,
    Huge,
}

struct Crawler<'a> {
    objects: &'a Objects<'a>,
    nodes: Vec<Node>,
    edges: Vec<Edge>,
    /// The nodes by address. A map that repeated the addresses would take three times the memory.
    ids: HashTable<u32>,
    /// The modules and their dicts. With edges to those from anywhere but the root, all would hold all.
    modules: FxHashSet<u64>,
    queues: [VecDeque<u32>; 3],
    storages: FxHashMap<u64, StorageInfo>,
    references: References,
    /// A buffer for each level that [`Self::leads_nowhere`] may look down.
    inspected: [References; 3],
    max_objects: usize,
}

pub fn crawl(objects: &Objects, max_objects: usize) -> Crawl {
    let (modules, queues, storages, references, inspected) = Default::default();
    let expected = max_objects.min(EXPECTED_OBJECTS);
    let (nodes, edges) =
        (Vec::with_capacity(expected), Vec::with_capacity(expected * EDGES_PER_OBJECT));
    let ids = HashTable::with_capacity(expected);
    let mut crawler = Crawler {
        objects,
        nodes,
        edges,
        ids,
        modules,
        queues,
        storages,
        references,
        inspected,
        max_objects,
    };
    crawler.add_roots();
    crawler.drain();
    // What no root reaches is garbage, or is held from C.
    for address in objects.python.tracked_objects() {
        if crawler.is_cut() {
            break;
        }
        // These are most of the heap, and a cycle that has one has a cell or a dict too.
        let shape = objects.python.shape_of(address);
        if !matches!(
            shape,
            Some(Shape::Function | Shape::BuiltinFunction | Shape::Weakref | Shape::Tuple)
        ) {
            crawler.node(Kind::Python, address, Priority::Library);
            crawler.drain();
        }
    }
    let is_cut = crawler.is_cut() || crawler.references.is_cut;
    let Crawler { mut nodes, edges, ids, storages, .. } = crawler;
    drop(ids);

    let mut found = vec![0_u32; nodes.len()];
    edges.iter().filter(|it| it.label.is_counted()).for_each(|edge| found[edge.to()] += 1);
    for (node, found) in nodes.iter_mut().zip(found) {
        node.has_unknown_holder = node.reference_count.is_some_and(|count| count.get() > found);
    }
    let is_wanted = |node: &Node| node.kind == Kind::Storage || node.is_nn_module();
    let has_tensors = !is_cut && nodes.iter().any(|node| node.shape() == Some(Shape::Tensor));
    Crawl {
        objects: nodes.len(),
        is_cut,
        has_tensors,
        storages,
        graph: Graph::leading_to(nodes, edges, is_wanted),
    }
}

impl Crawler<'_> {
    fn is_cut(&self) -> bool {
        self.objects.python.pages.is_late()
            || self.nodes.len() >= self.max_objects
            || self.edges.len() >= self.max_objects * EDGES_PER_OBJECT
    }

    fn add_roots(&mut self) {
        let (python, mut roots) = (self.objects.python, References::default());
        self.nodes.extend(self.objects.identify(Kind::Root, 0));
        self.objects.references(&self.nodes[ROOT], &mut roots);
        let mut modules = vec![self.objects.modules];
        for &reference in &roots.list {
            let Label::Module(name) = reference.label else { continue };
            let is_first = FIRST_MODULES.iter().any(|first| python.is_text(name, first));
            self.follow(ROOT, reference, if is_first { Priority::User } else { Priority::Library });
            modules.push(reference.address);
        }
        modules
            .extend(python.dict_items(self.objects.modules).into_iter().map(|(_, module)| module));
        self.modules = modules.into_iter().collect();
        roots.list.into_iter().for_each(|it| self.follow(ROOT, it, Priority::User));
    }

    fn drain(&mut self) {
        while let Some((node, priority)) = self.next().filter(|_| !self.is_cut()) {
            let mut references = std::mem::take(&mut self.references);
            self.objects.references(&self.nodes[node as usize], &mut references);
            references.list.iter().for_each(|&it| self.follow(node as NodeId, it, priority));
            self.references = references;
        }
    }

    /// The user's objects go breadth first. The rest go depth first, while their pages are cached.
    fn next(&mut self) -> Option<(u32, Priority)> {
        let [user, library, huge] = &mut self.queues;
        let user = user.pop_front().map(|it| (it, Priority::User));
        user.or_else(|| library.pop_back().map(|it| (it, Priority::Library)))
            .or_else(|| huge.pop_front().map(|it| (it, Priority::Huge)))
    }

    fn follow(&mut self, from: NodeId, reference: Reference, priority: Priority) {
        let Reference { label, kind, address } = reference;
        if let Some(to) = self.node(kind, address, priority) {
            self.edges.push(Edge::new(from, to, label));
        }
    }

    fn find(&self, address: u64) -> Option<NodeId> {
        let is_it = |&id: &u32| self.nodes[id as usize].address == address;
        self.ids.find(FxBuildHasher.hash_one(address), is_it).map(|&id| id as NodeId)
    }

    /// The node for an object, which is queued if it is new.
    fn node(&mut self, kind: Kind, address: u64, priority: Priority) -> Option<NodeId> {
        if self.modules.contains(&address) {
            return None;
        }
        if let Some(id) = self.find(address) {
            return Some(id).filter(|&id| self.nodes[id].kind == kind);
        }
        let node = self.objects.identify(kind, address).filter(|_| !self.is_cut())?;
        if self.leads_nowhere(&node, 0) {
            return None;
        }
        let priority = match node.shape() {
            Some(Shape::List | Shape::Tuple | Shape::Dict | Shape::Set | Shape::Deque)
                if self.objects.python.len(address) > MAX_EARLY_ITEMS =>
            {
                Priority::Huge
            }
            Some(Shape::Type) => Priority::Library,
            _ => priority,
        };
        if kind == Kind::Storage {
            self.storages
                .extend(self.objects.tensors.storage_info(address).map(|it| (address, it)));
        }
        let id = self.nodes.len();
        self.nodes.push(node);
        let hash_of = |&id: &u32| FxBuildHasher.hash_one(self.nodes[id as usize].address);
        self.ids.insert_unique(hash_of(&(id as u32)), id as u32, hash_of);
        self.queues[priority as usize].push_back(id as u32);
        Some(id)
    }

    /// Most objects are functions and small tuples that refer only to strings, numbers and code.
    /// Leaving those out halves the graph.
    fn leads_nowhere(&mut self, node: &Node, depth: usize) -> bool {
        let is_small = match node.shape() {
            Some(Shape::Function | Shape::BuiltinFunction | Shape::Weakref | Shape::Cell) => true,
            Some(Shape::Tuple | Shape::Dict | Shape::List | Shape::Set) => {
                self.objects.python.len(node.address) <= MAX_INSPECTED_ITEMS
            }
            _ => false,
        };
        let Some(buffer) = self.inspected.get_mut(depth).filter(|_| is_small) else { return false };
        let mut references = std::mem::take(buffer);
        self.objects.references(node, &mut references);
        let leads_nowhere =
            references.list.iter().all(|it| match self.modules.contains(&it.address) {
                true => true,
                false if self.find(it.address).is_some() => false,
                false => self
                    .objects
                    .identify(it.kind, it.address)
                    .is_none_or(|it| self.leads_nowhere(&it, depth + 1)),
            });
        self.inspected[depth] = references;
        leads_nowhere
    }
}

/// The addresses of the objects that have an unknown holder, and that no root reaches.
pub fn natively_held(graph: &Graph) -> FxHashSet<u64> {
    let is_reached = graph.descendants([ROOT], |_, _| true);
    let nodes = graph.nodes.iter().zip(is_reached);
    nodes
        .filter(|(node, is_reached)| node.has_unknown_holder && !is_reached)
        .map(|it| it.0.address)
        .collect()
}

/// Reads each node again. Returns the graph of what has stayed, and whether anything has not.
pub fn recheck(objects: &Objects, graph: Graph) -> (Graph, bool) {
    let (mut nodes, mut edges, mut has_changed) = (graph.nodes.clone(), Vec::new(), false);
    let (mut references, mut current) = (References::default(), FxHashSet::default());
    let now: Vec<_> = nodes.iter().map(|it| objects.identify(it.kind, it.address)).collect();
    for (id, (before, after)) in graph.nodes.iter().zip(&now).enumerate() {
        references.list.clear();
        if let Some(after) = after.as_ref().filter(|after| after.shape() == before.shape()) {
            objects.references(after, &mut references);
        }
        current.clear();
        current.shrink_to(references.list.len());
        current.extend(references.list.iter().map(|it| (it.label.without_position(), it.address)));
        for (_, edge) in graph.outgoing(id) {
            let target = &mut nodes[edge.to()];
            if now[edge.to()].is_some()
                && current.contains(&(edge.label.without_position(), target.address))
            {
                edges.push(edge);
            } else if edge.label.is_counted() {
                (target.has_unknown_holder, has_changed) = (true, true);
            }
        }
        let count = after.as_ref().map(|it| it.reference_count);
        nodes[id].has_unknown_holder |= count != Some(before.reference_count);
    }
    (Graph::new(nodes, edges), has_changed)
}
