//! Which storages are parameters, gradients, optimizer state or buffers, and whose they are.

use rustc_hash::{FxHashMap, FxHashSet};

use super::graph::{Edge, NodeId};
use super::naming::{Namer, Tree};
use super::python::{Shape, Type};
use super::reference::{Kind, Label};
use crate::model::Role;

/// A tensor subclass or an optimizer's state may wrap its data in this many objects.
const MAX_NESTING: usize = 10;

#[derive(Clone, Copy)]
pub struct StorageRole {
    pub role: Role,
    /// The `nn.Module`, of the parameter if the storage is its gradient or its state.
    pub module: Option<NodeId>,
    /// The storage is a parameter that is being trained.
    pub is_trainable: bool,
}

pub fn storage_roles(tree: &Tree) -> FxHashMap<NodeId, StorageRole> {
    let (namer, graph) = (tree.namer, tree.namer.graph);
    let targets = |node: Option<NodeId>| {
        node.into_iter().flat_map(|it| graph.outgoing(it)).map(|it| it.1.to())
    };
    let of_class = |test: fn(&Type) -> bool| {
        tree.order
            .iter()
            .copied()
            .filter(move |&id| graph.nodes[id].class.as_deref().is_some_and(test))
    };
    let members = |registry| {
        of_class(|it| it.is_nn_module).flat_map(move |it| targets(namer.attribute(it, registry)))
    };
    let groups =
        of_class(|it| it.is_optimizer).flat_map(|it| targets(namer.attribute(it, "param_groups")));
    let optimized: FxHashSet<_> =
        groups.flat_map(|group| targets(namer.value(group, "params"))).collect();
    let module_of = |node: NodeId| tree.places[node].as_ref().and_then(|place| place.module);

    let (mut roles, mut seen) = (FxHashMap::default(), FxHashSet::default());
    let mut add = |node, role, module, is_trainable| {
        for storage in storages_under(namer, node, &mut seen) {
            roles.entry(storage).or_insert(StorageRole { role, module, is_trainable });
        }
    };
    let mut modules = FxHashMap::default();
    let parameters = members("_parameters").chain(of_class(|it| it.is_parameter));
    for parameter in parameters.chain(optimized.iter().copied()) {
        let module = module_of(parameter);
        if modules.insert(graph.nodes[parameter].address, module).is_none() {
            let edges = targets(Some(parameter)).flat_map(|tensor| graph.outgoing(tensor));
            let gradient = edges.map(|it| it.1).find(|edge| edge.label == Label::Gradient);
            add(
                parameter,
                Role::Parameter,
                module,
                gradient.is_some() || optimized.contains(&parameter),
            );
            gradient.into_iter().for_each(|edge| add(edge.to(), Role::Gradient, module, false));
        }
    }
    let states = of_class(|it| it.is_optimizer).filter_map(|it| namer.attribute(it, "state"));
    for (_, edge) in states.flat_map(|state| graph.outgoing(state)) {
        if let Label::Value(parameter) = edge.label {
            add(edge.to(), Role::OptimizerState, modules.get(&parameter).copied().flatten(), false);
        }
    }
    members("_buffers").for_each(|buffer| add(buffer, Role::Other, module_of(buffer), false));
    roles
}

/// The storages of the tensors in `start`, apart from their gradients and graphs. What is in
/// `seen` is left out, and what is visited is added to it.
fn storages_under(namer: &Namer, start: NodeId, seen: &mut FxHashSet<NodeId>) -> Vec<NodeId> {
    let (graph, tensors) = (namer.graph, namer.objects.tensors);
    // A subclass that has no data of its own wraps the tensors in its attributes.
    let has_data = |node: NodeId| {
        let tensor = tensors.wrapped(graph.nodes[node].address, Kind::Tensor);
        tensor.and_then(|it| tensors.storage_info(tensors.storage(it)?)).is_some()
    };
    let is_content = |edge: &Edge| match (edge.label, graph.nodes[edge.to()].shape()) {
        (Label::Hidden, _) => true,
        _ if graph.nodes[edge.from()].shape() == Some(Shape::Tensor) && has_data(edge.from()) => {
            false
        }
        (Label::Attributes, _) => true,
        (
            Label::Attribute(_) | Label::Member(_) | Label::Value(_) | Label::Index(_),
            Some(shape),
        ) => {
            matches!(shape, Shape::Tensor | Shape::List | Shape::Tuple | Shape::Dict)
        }
        _ => false,
    };
    let (mut storages, mut level) = (Vec::new(), vec![start]);
    for _ in 0..MAX_NESTING {
        level.retain(|&node| seen.insert(node));
        storages.extend(level.iter().filter(|&&id| graph.nodes[id].kind == Kind::Storage));
        let edges = level.iter().flat_map(|&node| graph.outgoing(node)).map(|it| it.1);
        level = edges.filter(is_content).map(Edge::to).collect();
    }
    storages
}
