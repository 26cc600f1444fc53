//! Reads the library's source, and finds which module uses which.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Expr, Item, Token, UseTree};

/// A path from the crate's root, such as `["capture", "sampler"]`.
pub type ModulePath = Vec<String>;

#[derive(Default)]
struct Module {
    /// The names that `use` brings in, each with its path as written.
    imports: BTreeMap<String, Vec<String>>,
    /// Every path that the module's code needs, as written. A re-export is not among them.
    uses: Vec<Vec<String>>,
    is_inline: bool,
}

/// Every module but those under `#[cfg(test)]`.
#[derive(Default)]
pub struct Source(BTreeMap<ModulePath, Module>);

impl Source {
    pub fn read(root: &Path) -> Self {
        let mut source = Self::default();
        source.add_file(&root.join("lib.rs"), root, Vec::new());
        source
    }

    /// For each file's module, the other files that define what it uses.
    pub fn dependencies(&self) -> BTreeMap<ModulePath, BTreeSet<ModulePath>> {
        let mut all = BTreeMap::<_, BTreeSet<_>>::new();
        for (path, module) in &self.0 {
            let used = module.uses.iter().filter_map(|written| self.resolve(path, written));
            let file = self.file_of(path.clone());
            let others = used.map(|it| self.file_of(it)).filter(|it| *it != file);
            all.entry(file.clone()).or_default().extend(others);
        }
        all
    }

    fn file_of(&self, mut path: ModulePath) -> ModulePath {
        while self.0[&path].is_inline {
            path.pop();
        }
        path
    }

    /// The module that defines `written`, through any re-exports. `None` outside this crate.
    fn resolve(&self, from: &ModulePath, written: &[String]) -> Option<ModulePath> {
        let (name, rest) = written.split_first()?;
        let child = [from.clone(), vec![name.clone()]].concat();
        let next = match name.as_str() {
            "crate" => Vec::new(),
            "self" => from.clone(),
            "super" => from.split_last()?.1.to_vec(),
            _ if self.0.contains_key(&child) => child,
            _ => {
                // `use anyhow::anyhow` must not resolve through itself.
                let import = self.0[from].imports.get(name).filter(|it| it[0] != *name)?;
                return self.resolve(from, &[import, rest].concat());
            }
        };
        self.resolve(&next, rest).or(Some(next))
    }

    fn add_file(&mut self, file: &Path, directory: &Path, path: ModulePath) {
        let items = syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap().items;
        self.add(&items, directory, path, false);
    }

    fn add(&mut self, items: &[Item], directory: &Path, path: ModulePath, is_inline: bool) {
        let mut module = Module { is_inline, ..Module::default() };
        for item in items {
            let Item::Mod(child) = item else {
                module.visit_item(item);
                continue;
            };
            if child.attrs.iter().any(is_cfg_test) {
                continue;
            }
            let name = child.ident.to_string();
            let (directory, path) = (directory.join(&name), [path.clone(), vec![name]].concat());
            match &child.content {
                Some((_, items)) => self.add(items, &directory, path, true),
                None => {
                    let files = [directory.with_extension("rs"), directory.join("mod.rs")];
                    self.add_file(files.iter().find(|it| it.exists()).unwrap(), &directory, path);
                }
            }
        }
        self.0.insert(path, module);
    }
}

fn is_cfg_test(attribute: &syn::Attribute) -> bool {
    attribute.path().is_ident("cfg")
        && attribute.parse_args::<syn::Ident>().is_ok_and(|it| it == "test")
}

impl Module {
    fn add_use(&mut self, mut prefix: Vec<String>, tree: &UseTree, is_reexport: bool) {
        let (name, alias) = match tree {
            UseTree::Path(it) => {
                prefix.push(it.ident.to_string());
                return self.add_use(prefix, &it.tree, is_reexport);
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|it| self.add_use(prefix.clone(), it, is_reexport));
            }
            UseTree::Glob(_) => ("self".into(), Some("*".into())),
            UseTree::Name(it) => (it.ident.to_string(), None),
            UseTree::Rename(it) => (it.ident.to_string(), Some(it.rename.to_string())),
        };
        prefix.extend((name != "self").then_some(name));
        self.imports
            .insert(alias.unwrap_or_else(|| prefix.last().unwrap().clone()), prefix.clone());
        self.uses.extend((!is_reexport).then_some(prefix));
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(Vec::new(), &item.tree, !matches!(item.vis, syn::Visibility::Inherited));
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        // A single name is a local, or has a `use` of its own.
        if path.segments.len() > 1 {
            self.uses.push(path.segments.iter().map(|it| it.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        let arguments = syn::punctuated::Punctuated::<Expr, Token![,]>::parse_terminated;
        call.parse_body_with(arguments).iter().flatten().for_each(|it| self.visit_expr(it));
    }
}
