//! Finds and describes the reference cycle that keeps a piece of garbage alive.

use rustc_hash::FxHashMap;

use super::paths::{ANY_INDEX, ARROW};
use super::steps::{Namer, Scope};
use crate::heap::graph::{Edge, Graph, NodeId};
use crate::heap::reference::Label;

const MAX_SHOWN_LINKS: usize = 6;

/// The edges of a cycle that leads to `end`, in order. `is_candidate` marks the garbage that may be
/// on one, and loses the nodes that are searched.
pub fn cycle_before(graph: &Graph, end: NodeId, is_candidate: &mut [bool]) -> Option<Vec<Edge>> {
    // Each entry is a node, the edges to it that are left, and the edge by which it was reached.
    let mut trail = vec![(end, graph.incoming(end), None::<Edge>)];
    let mut positions = FxHashMap::from_iter([(end, 0)]);
    is_candidate[end] = false;
    while let Some((node, incoming, _)) = trail.last_mut() {
        let Some((_, edge)) = incoming.next() else {
            positions.remove(node);
            trail.pop();
            continue;
        };
        if let Some(&start) = positions.get(&edge.from()) {
            let rest = trail[start + 1..].iter().rev().filter_map(|it| it.2);
            let cycle: Vec<_> = [edge].into_iter().chain(rest).collect();
            // A tensor and its Python object refer to each other, and are freed with no collection.
            if cycle.len() != 2
                || cycle.iter().all(|it| !matches!(it.label, Label::Wrapper | Label::Graph))
            {
                return Some(cycle);
            }
        } else if std::mem::take(&mut is_candidate[edge.from()]) {
            positions.insert(edge.from(), trail.len());
            trail.push((edge.from(), graph.incoming(edge.from()), Some(edge)));
        }
    }
    None
}

/// The cycle's links, as in `Node.parent → Node.children[*]`.
pub fn describe(namer: &Namer, mut cycle: Vec<Edge>) -> String {
    if cycle.last().is_some_and(|edge| edge.label == Label::Attributes) {
        cycle.rotate_right(1);
    }
    let (mut links, mut scope, mut owner) = (Vec::<String>::new(), Scope::Items, String::new());
    for edge in cycle {
        if scope == Scope::Items {
            owner = namer.type_name(edge.from());
        }
        let step = namer.step(edge, &scope);
        scope = step.scope;
        let Some(text) = step.part.map(|part| part.text) else { continue };
        match (text.strip_prefix(ARROW), links.last_mut()) {
            (Some(variable), _) => links.push(variable.into()),
            _ if text.starts_with('.') => links.push(format!("{owner}{text}")),
            (_, Some(last)) => *last += ANY_INDEX,
            (_, None) => links.push(format!("{owner}{ANY_INDEX}")),
        }
    }
    if links.len() > MAX_SHOWN_LINKS {
        links.splice(MAX_SHOWN_LINKS - 1.., ["…".into()]);
    }
    format!("a reference cycle that awaits gc: {}", links.join(ARROW))
}
