//! What following one edge adds to a path, and how unnatural a name that makes.

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::paths::{ANY_INDEX, ARROW, Part};
use crate::heap::graph::{Edge, Graph, Node, NodeId, ROOT};
use crate::heap::objects::Objects;
use crate::heap::python::Shape;
use crate::heap::reference::{Kind, Label};
use crate::model::words::shortened;
use crate::model::{Frame, Origin};

const MAX_KEY_CHARS: usize = 32;
const MAX_NAME_CHARS: usize = 96;
const MAX_FILE_CHARS: usize = 1024;
/// A dict with more keys that lead to tensors is a table, whose entries are like siblings.
const MAX_NAMED_KEYS: usize = 8;
/// The dicts of an `nn.Module` whose keys act as its attributes.
const REGISTRIES: [&str; 3] = ["_modules", "_parameters", "_buffers"];

// The path of least cost wins.
const NEXT_LINK: u32 = 1;
const MODULE_MEMBER: u32 = 5;
const ATTRIBUTE: u32 = 100;
const RUNNING_FRAME: u32 = 200;
const PRIVATE_NAME: u32 = 300;
/// A loop's variable is often left pointing to the last item of the container that matters.
const TENSOR_VARIABLE: u32 = 300;
const UNNAMED: u32 = 400;
const INTERPRETER_STATE: u32 = 500;
const PART_OF_STORAGE: u32 = 600;
const VIEW_BASE: u32 = 800;
/// A parameter is named by its model, and not by an optimizer or a variable.
const ALIAS_OF_MEMBER: u32 = 1000;
const LIBRARY: u32 = 2000;
const CLASS: u32 = 3000;
const INTO_GRAPH: u32 = 4000;
const TEMPORARY: u32 = 10_000;

/// How the keys of a container read in a path.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    #[default]
    Items,
    Attributes,
    ModuleMembers,
    /// The names follow this prefix.
    Globals(Rc<str>),
    /// The items are the cells of this code's free variables.
    Closure(u64),
    /// Each value is a dict of attributes.
    ThreadLocals,
}

#[derive(Default)]
pub struct Step {
    pub cost: u32,
    pub part: Option<Part>,
    /// The scope of the edge's target.
    pub scope: Scope,
    /// The step leads to a submodule, a parameter, a buffer or a gradient.
    pub is_member: bool,
    /// The step enters a frame or a closure, where a program cannot delete anything.
    pub is_indirect: bool,
}

pub struct Namer<'a> {
    pub graph: &'a Graph,
    pub objects: &'a Objects<'a>,
    registries: FxHashSet<NodeId>,
    members: FxHashSet<NodeId>,
    /// Each code object's name, and whether it is the user's.
    functions: RefCell<FxHashMap<u64, (String, bool)>>,
}

impl<'a> Namer<'a> {
    pub fn new(graph: &'a Graph, objects: &'a Objects<'a>) -> Self {
        let (registries, members, functions) = Default::default();
        let mut namer = Self { graph, objects, registries, members, functions };
        let modules = graph.ids().filter(|&id| graph.nodes[id].is_nn_module());
        let registries =
            modules.flat_map(|module| REGISTRIES.map(|it| namer.attribute(module, it)));
        namer.registries = registries.flatten().collect();
        let members = namer.registries.iter().flat_map(|&registry| graph.outgoing(registry));
        namer.members = members.map(|(_, edge)| edge.to()).collect();
        namer
    }

    /// The node in an attribute, if it is in the graph.
    pub fn attribute(&self, node: NodeId, name: &str) -> Option<NodeId> {
        self.graph.outgoing(node).find_map(|(_, edge)| match edge.label {
            Label::Attribute(it) if self.objects.python.is_text(it, name) => Some(edge.to()),
            Label::Attributes => self.value(edge.to(), name),
            _ => None,
        })
    }

    /// The node under a dict's key, if it is in the graph.
    pub fn value(&self, dict: NodeId, key: &str) -> Option<NodeId> {
        let has_key = |edge: &Edge| matches!(edge.label, Label::Value(it) if self.objects.python.is_text(it, key));
        self.graph.outgoing(dict).map(|(_, edge)| edge).find(has_key).map(Edge::to)
    }

    pub fn type_name(&self, node: NodeId) -> String {
        // A `PyNode` goes by the class of its `ctx`.
        let mut targets = self.graph.outgoing(node).map(|(_, edge)| &self.graph.nodes[edge.to()]);
        let is_context = |it: &&Node| it.shape() == Some(Shape::FunctionContext);
        let node = &self.graph.nodes[node];
        let node = (node.kind == Kind::AutogradNode)
            .then(|| targets.find(is_context))
            .flatten()
            .unwrap_or(node);
        match (&node.class, node.kind) {
            (Some(class), _) => class.name.clone(),
            (_, Kind::Tensor) => "Tensor".into(),
            (_, Kind::Storage) => "UntypedStorage".into(),
            _ => {
                self.objects.classes.of(node.address).map_or("object".into(), |it| it.name().into())
            }
        }
    }

    /// `scope` is that of the edge's source.
    pub fn step(&self, edge: Edge, scope: &Scope) -> Step {
        let mut step = self.plain_step(edge, scope);
        // A dict that has its items as attributes too, as a model's output does, goes by those.
        let is_subclass =
            self.graph.nodes[edge.from()].class.as_ref().is_some_and(|it| it.is_heap_type);
        step.cost += u32::from(is_subclass && matches!(edge.label, Label::Value(_)));
        if self.members.contains(&edge.to()) && !step.is_member && edge.label != Label::Wrapper {
            step.cost += ALIAS_OF_MEMBER;
        }
        step
    }

    fn plain_step(&self, edge: Edge, scope: &Scope) -> Step {
        let (python, target) = (self.objects.python, &self.graph.nodes[edge.to()]);
        let hidden = |cost, scope| Step { cost, scope, ..Step::default() };
        let shown = |cost, text: String| Step { cost, part: Some(text.into()), ..Step::default() };
        let indirect =
            |cost, text: &str| Step { is_indirect: true, ..shown(cost, format!("{ARROW}{text}")) };
        let is_root = edge.from() == ROOT;
        match edge.label {
            Label::Module(name) => self.module_step(name, edge.to()),
            Label::Namespace if is_root => hidden(ATTRIBUTE, Scope::Globals("".into())),
            Label::Namespace => indirect(LIBRARY, "globals()"),
            Label::Thread(&name) if name == "<exception>" => shown(INTERPRETER_STATE, name.into()),
            Label::Thread(&name) => shown(LIBRARY, name.into()),
            Label::Variable { code, slot, depth, .. } => {
                let name = python.variable_name(code, slot).unwrap_or("<temporary>".into());
                let cost = if is_root { RUNNING_FRAME + u32::from(depth) } else { ATTRIBUTE };
                let cost = cost
                    + if name == "self" { UNNAMED } else { self.variable_cost(&name, edge.to()) };
                self.in_function(code, cost, &name)
            }
            Label::Closure { code } => hidden(0, Scope::Closure(code)),
            Label::Index(index) if let Scope::Closure(code) = *scope => {
                let first = python.first_free_slot(code, self.graph.nodes[edge.from()].address);
                let name = first.and_then(|first| {
                    python.variable_name(code, (first + u64::from(index)) as u16)
                });
                self.in_function(code, ATTRIBUTE, &name.unwrap_or("<cell>".into()))
            }
            Label::Locals { code } => self.in_function(code, LIBRARY, "locals()"),
            Label::Temporary { code } => {
                let (class, function) =
                    (self.type_name(edge.to()), python.function_name(code).unwrap_or_default());
                shown(
                    TEMPORARY,
                    format!("<{class} held by native code or by a temporary of {function}>"),
                )
            }
            Label::Attributes => hidden(0, Scope::Attributes),
            Label::Attribute(name) => self.keyed_step(edge, name, &Scope::Attributes),
            Label::Value(_) if *scope == Scope::ThreadLocals => hidden(0, Scope::Attributes),
            Label::Value(key) => self.keyed_step(edge, key, scope),
            Label::Member(name) => attribute_step(&python.pages.name(name)),
            Label::Field(name) => attribute_step(name),
            // The fields of a named tuple are not alike.
            Label::Index(index)
                if self.graph.nodes[edge.from()]
                    .class
                    .as_ref()
                    .is_some_and(|it| it.is_heap_type && it.shape == Shape::Tuple) =>
            {
                shown(ATTRIBUTE, format!("[{index}]"))
            }
            Label::Index(index) => Step {
                cost: ATTRIBUTE,
                part: Some(index_part(index.into(), false)),
                ..Step::default()
            },
            Label::Item => shown(ATTRIBUTE, ANY_INDEX.into()),
            Label::Key => shown(PRIVATE_NAME, format!(".keys(){ANY_INDEX}")),
            Label::Cache => shown(ATTRIBUTE, format!("{ARROW}lru_cache")),
            Label::ThreadLocals => hidden(0, Scope::ThreadLocals),
            Label::ContextValue(name) => shown(
                ATTRIBUTE,
                format!("{ARROW}{}", python.text(name, MAX_KEY_CHARS).unwrap_or_default()),
            ),
            Label::Unnamed if matches!(target.shape(), Some(Shape::Other | Shape::ContextNode)) => {
                hidden(UNNAMED, Scope::Items)
            }
            Label::Unnamed => indirect(UNNAMED, &self.type_name(edge.to())),
            Label::Class if self.graph.nodes[edge.from()].shape() == Some(Shape::Type) => {
                shown(CLASS, ".__base__".into())
            }
            Label::Class => shown(CLASS, ".__class__".into()),
            Label::Gradient => Step { is_member: true, ..shown(MODULE_MEMBER, ".grad".into()) },
            Label::ViewBase => shown(VIEW_BASE, "._base".into()),
            Label::Graph
                if matches!(self.graph.nodes[edge.from()].kind, Kind::Python | Kind::Tensor) =>
            {
                hidden(INTO_GRAPH, Scope::Items)
            }
            Label::Graph | Label::NextFrame => hidden(NEXT_LINK, Scope::Items),
            Label::Hidden if self.is_part_of_storage(edge) => hidden(PART_OF_STORAGE, Scope::Items),
            Label::Hidden if is_root => {
                Step { cost: TEMPORARY, ..indirect(0, "<running function>") }
            }
            Label::Hidden if target.shape() == Some(Shape::Function) => {
                indirect(LIBRARY, "<function>")
            }
            Label::Hidden | Label::Contents | Label::Wrapper => Step::default(),
        }
    }

    fn module_step(&self, name: u64, dict: NodeId) -> Step {
        let python = self.objects.python;
        let name = python.text(name, MAX_NAME_CHARS).unwrap_or_default();
        let file = python.lookup(self.graph.nodes[dict].address, "__file__");
        let cost = match &*name {
            "__main__" => return Step { scope: Scope::Globals("".into()), ..Step::default() },
            "sys" => INTERPRETER_STATE,
            _ if is_users(file.and_then(|file| python.text(file, MAX_FILE_CHARS))) => ATTRIBUTE,
            _ => LIBRARY,
        };
        if self.graph.nodes[dict].shape() == Some(Shape::Dict) {
            Step { cost, scope: Scope::Globals(format!(".{name}").into()), ..Step::default() }
        } else {
            Step { cost, part: Some(name.into()), ..Step::default() }
        }
    }

    fn in_function(&self, code: u64, cost: u32, variable: &str) -> Step {
        let (python, mut functions) = (self.objects.python, self.functions.borrow_mut());
        let (name, is_users) = functions.entry(code).or_insert_with(|| {
            (python.function_name(code).unwrap_or_default(), is_users(python.file_name(code)))
        });
        Step {
            cost: cost + if *is_users { 0 } else { LIBRARY },
            part: Some(format!("{ARROW}{name}{ARROW}{variable}").into()),
            is_indirect: true,
            ..Step::default()
        }
    }

    fn variable_cost(&self, name: &str, target: NodeId) -> u32 {
        let is_tensor = self.graph.nodes[target].shape() == Some(Shape::Tensor);
        u32::from(name.starts_with('_')) * PRIVATE_NAME + u32::from(is_tensor) * TENSOR_VARIABLE
    }

    fn keyed_step(&self, edge: Edge, key: u64, scope: &Scope) -> Step {
        let python = self.objects.python;
        let is_member = *scope == Scope::ModuleMembers;
        let step = |cost, part| Step { cost, part: Some(part), is_member, ..Step::default() };
        let cost = if is_member { MODULE_MEMBER } else { ATTRIBUTE };
        let Some(text) = python.text(key, MAX_NAME_CHARS) else {
            let any = || ANY_INDEX.to_owned().into();
            return step(cost, python.integer(key).map_or_else(any, |it| index_part(it, true)));
        };
        match (scope, is_identifier(&text)) {
            (Scope::Attributes, _)
                if self.registries.contains(&edge.to()) && REGISTRIES.contains(&&*text) =>
            {
                Step { scope: Scope::ModuleMembers, ..Step::default() }
            }
            (Scope::Attributes, true) => attribute_step(&text),
            (Scope::ModuleMembers, true) => step(cost, format!(".{text}").into()),
            (Scope::ModuleMembers, false) if let Ok(index) = text.parse() => {
                step(cost, index_part(index, false))
            }
            (Scope::Globals(prefix), true) => {
                step(self.variable_cost(&text, edge.to()), format!("{prefix}.{text}").into())
            }
            (Scope::Globals(prefix), false) => {
                step(cost, format!("{prefix}.globals(){ANY_INDEX}").into())
            }
            (_, is_identifier) => {
                let is_table = !is_identifier
                    || self.graph.outgoing(edge.from()).nth(MAX_NAMED_KEYS).is_some();
                let pattern = if is_table {
                    ANY_INDEX.into()
                } else {
                    format!("[{}]", text.replace(char::is_numeric, ""))
                };
                let text = format!(
                    "['{}']",
                    shortened(&text, MAX_KEY_CHARS).replace('\\', "\\\\").replace('\'', "\\'")
                );
                step(cost, Part { text, pattern: Some(pattern), is_data: !is_identifier })
            }
        }
    }

    fn is_part_of_storage(&self, edge: Edge) -> bool {
        let (tensors, [from, to]) =
            (self.objects.tensors, [edge.from(), edge.to()].map(|it| &self.graph.nodes[it]));
        let sizes =
            || tensors.tensor_info(from.address)?.bytes.zip(tensors.storage_info(to.address));
        (from.kind, to.kind) == (Kind::Tensor, Kind::Storage)
            && sizes().is_some_and(|(used, storage)| used < storage.bytes)
    }
}

fn attribute_step(name: &str) -> Step {
    let cost = if name.starts_with('_') { PRIVATE_NAME } else { ATTRIBUTE };
    Step { cost, part: Some(format!(".{name}").into()), ..Step::default() }
}

fn index_part(index: i64, is_data: bool) -> Part {
    Part { text: format!("[{index}]"), pattern: Some(ANY_INDEX.into()), is_data }
}

fn is_identifier(text: &str) -> bool {
    // A longer one has been cut, and its end is unknown.
    text.chars().count() < MAX_NAME_CHARS
        && text.starts_with(|c: char| !c.is_numeric())
        && text.chars().all(|c| c.is_alphanumeric() || c == '_')
}

fn is_users(file: Option<String>) -> bool {
    file.is_some() && Frame { file, ..Frame::default() }.origin() == Origin::User
}
