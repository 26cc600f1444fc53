//! The direction of imports, as docs/architecture.md gives it.

#![expect(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use source::{ModulePath, Source};

/// A module may import only from the rows below its own.
const LAYERS: &[&[&str]] = &[
    &["cli"],
    &["agent"],
    &["session"],
    &["tui"],
    &["files", "capture"],
    &["heap"],
    &["allocator", "cpython"],
    &["binary", "host"],
    &["view", "export"],
    &["analysis"],
    &["ledger", "recording", "import"],
    &["model"],
];
/// Deprecated aliases and the fuzzer's entry point, which reach everywhere and which nothing uses.
const EXEMPT: [&str; 2] = ["compat", "fuzzing"];

type Graph = BTreeMap<ModulePath, BTreeSet<ModulePath>>;

fn graph(root: &Path) -> Graph {
    let mut graph = Source::read(root).dependencies();
    graph.retain(|path, _| path.first().is_some_and(|top| !EXEMPT.contains(&top.as_str())));
    graph
}

fn library() -> Graph {
    graph(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"))
}

fn imports_where(graph: &Graph, test: impl Fn(&[String], &[String]) -> bool) -> Vec<String> {
    let edges = graph.iter().flat_map(|(from, all)| all.iter().map(move |to| (from, to)));
    edges
        .filter(|(from, to)| !to.is_empty() && test(from, to))
        .map(|(from, to)| format!("{} -> {}", from.join("::"), to.join("::")))
        .collect()
}

fn upward_imports(graph: &Graph) -> Vec<String> {
    let layer = |name: &str| LAYERS.iter().position(|layer| layer.contains(&name));
    imports_where(graph, |from, to| {
        from[0] != to[0] && layer(&from[0]).zip(layer(&to[0])).is_none_or(|(from, to)| from >= to)
    })
}

fn imports_in_cycles(graph: &Graph) -> Vec<String> {
    imports_where(graph, |from, to| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![to]);
        while let Some(path) = next.pop() {
            let targets = graph.get(path).into_iter().flatten().map(Vec::as_slice);
            next.extend(targets.filter(|target| seen.insert(*target)));
        }
        seen.contains(from)
    })
}

#[test]
fn imports_point_down() {
    assert_eq!(upward_imports(&library()), [""; 0]);
}

#[test]
fn no_files_import_each_other() {
    assert_eq!(imports_in_cycles(&library()), [""; 0]);
}

#[test]
fn the_unprivileged_half_of_capture_never_imports_the_collector() {
    let is_collector = |path: &[String]| path.len() > 1 && path[..2] == ["capture", "collector"];
    let entries = imports_where(&library(), |from, to| {
        from[0] == "capture" && !is_collector(from) && is_collector(to)
    });
    assert_eq!(entries, [""; 0]);
}

#[test]
fn the_checks_see_through_reexports_inline_paths_and_macros() {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir(root.path().join("ledger")).unwrap();
    for (file, text) in [
        ("lib.rs", "mod host; mod ledger; mod model;"),
        ("host.rs", "use crate::{ledger::A, model};"),
        ("model.rs", r#"fn f() { println!("{}", crate::host::NAME) }"#),
        ("ledger/mod.rs", "mod a; mod b; pub use self::{a::A, b::B};"),
        ("ledger/a.rs", "use super::B; #[cfg(test)] mod tests { use crate::host; }"),
        ("ledger/b.rs", "pub struct B(Box<super::a::A>);"),
    ] {
        fs::write(root.path().join(file), text).unwrap();
    }
    let graph = graph(root.path());

    assert_eq!(upward_imports(&graph), ["model -> host"]);
    assert_eq!(
        imports_in_cycles(&graph),
        ["host -> model", "ledger::a -> ledger::b", "ledger::b -> ledger::a", "model -> host"]
    );
}
