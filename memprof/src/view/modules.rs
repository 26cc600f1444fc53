//! The tree of `nn.Module`s as text.

use std::fmt::{self, Formatter};

use super::format::{self, count, plain, size};
use crate::analysis::{DeviceName, ModuleBytes, ModuleSummary, ModuleTree};
use crate::model::total;

const MAX_ROWS: usize = 20;
/// A module of less than this share of the device gets no row.
const MIN_SHARE: u64 = 100;

pub(super) const COLUMNS: [&str; 6] =
    ["Parameters", "Gradients", "Optimizer state", "Activations", "Other", "Module"];

pub(super) struct ModuleRow<'a> {
    pub bytes: ModuleBytes,
    pub depth: usize,
    pub label: String,
    /// `None` for what is outside any module.
    pub path: Option<&'a str>,
}

pub(super) fn write_modules(
    out: &mut Formatter,
    device: DeviceName,
    tree: &ModuleTree,
) -> fmt::Result {
    let rows = rows(tree).into_iter().map(|ModuleRow { bytes, depth, label, .. }| {
        let cells =
            bytes.columns().map(|bytes| if bytes == 0 { String::new() } else { size(bytes) });
        cells.into_iter().chain(["  ".repeat(depth) + &label]).collect()
    });
    let title = if tree.is_at_peak {
        format!("The peak of {device} by module")
    } else {
        format!("{device} by module")
    };
    write!(out, "\n  {title}\n{}", format::table(&COLUMNS, &[5], rows))
}

/// The largest modules. An only child joins its parent's row.
pub(super) fn rows(tree: &ModuleTree) -> Vec<ModuleRow<'_>> {
    let mut merged: Vec<(&ModuleSummary, String, usize)> = Vec::new();
    // The row of the last module at each depth.
    let mut ancestors: Vec<usize> = Vec::new();
    for module in &tree.modules {
        ancestors.truncate(module.depth);
        match ancestors.last().map(|&row| (row, &mut merged[row])) {
            Some((row, (last, name, _))) if last.bytes == module.bytes => {
                *name += &module.name;
                *last = module;
                ancestors.push(row);
            }
            parent => {
                let depth = parent.map_or(0, |(_, (.., depth))| *depth + 1);
                ancestors.push(merged.len());
                merged.push((module, module.name.trim_start_matches('.').into(), depth));
            }
        }
    }
    let roots = tree.modules.iter().filter(|it| it.depth == 0).map(|it| it.bytes.total());
    let mut sizes: Vec<_> = merged.iter().map(|(module, ..)| module.bytes.total()).collect();
    sizes.sort_unstable_by_key(|&bytes| std::cmp::Reverse(bytes));
    let least = (total(roots) / MIN_SHARE).max(sizes.get(MAX_ROWS - 1).copied().unwrap_or(0));
    let shown =
        merged.into_iter().filter(|(module, ..)| module.bytes.total() >= least).take(2 * MAX_ROWS);
    let rows = shown.map(|(module, name, depth)| {
        let times = if module.count > 1 {
            format!("{} × ", count(module.count as u64))
        } else {
            String::new()
        };
        let label = format!("{} ({times}{})", plain(&name), plain(&module.class));
        ModuleRow { bytes: module.bytes, depth, label, path: Some(&module.path) }
    });
    let outside =
        ModuleRow { bytes: tree.outside, depth: 0, label: "outside any module".into(), path: None };
    rows.chain((tree.outside.total() > 0).then_some(outside)).collect()
}
