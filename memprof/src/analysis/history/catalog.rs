//! The call sites, stacks and variables that a history's bytes count under.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::Serialize;

use super::sightings::{Origin, Sightings};
use crate::analysis::device_view::DeviceView;
use crate::analysis::plot_data::site_name;
use crate::ledger::{AllocationSite, AttributionKey, BlockKind, Stacks};
use crate::model::words::shortened;
use crate::model::{self, Frame, FrameId, Keys, StackId};

/// The sites that have a layer in the chart. One more layer has all the others.
pub(super) const MAX_LAYERS: usize = 9;
pub(super) const MAX_SITES: usize = 2000;
const MAX_FRAMES: usize = 8000;
const MAX_TEXT_CHARS: usize = 240;

#[derive(Clone, Serialize)]
pub(crate) struct StackFrame {
    /// As in `train.py:12 in step`.
    pub name: String,
    pub path: Option<String>,
    pub source: Option<String>,
    /// "user", "package", "framework", or "native" for any frame below Python's.
    pub origin: &'static str,
}

#[derive(Clone, Serialize)]
pub(super) struct Site {
    pub name: String,
    pub source: Option<String>,
    /// The user's line that led to it, if that is another.
    pub caller: Option<String>,
    /// The library that made a driver call.
    pub owner: Option<String>,
    pub is_allocated: bool,
    pub layer: Option<usize>,
}

#[derive(Clone, Serialize)]
pub(super) struct WholeStack {
    /// Indices into the catalog's frames, outermost first.
    pub frames: Vec<usize>,
    pub is_cut: bool,
}

/// What bytes count under: indices into a catalog's lists. A part that is too small to list is `None`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub(super) struct Source {
    pub site: Option<usize>,
    pub stack: Option<usize>,
    pub holder: Option<usize>,
    pub is_allocated: bool,
}

/// Sites and stacks are in order of their own peaks, highest first.
#[derive(Clone, Default, Serialize)]
pub(super) struct Catalog {
    pub frames: Vec<StackFrame>,
    pub stacks: Vec<WholeStack>,
    pub sites: Vec<Site>,
    pub holders: Vec<String>,
    pub layers: Vec<String>,
}

/// Finds a block's source.
#[derive(Default)]
pub(super) struct Index {
    by_stack: FxHashMap<(BlockKind, StackId), Source>,
    holders: FxHashMap<Origin, usize>,
}

impl StackFrame {
    pub fn of(frame: &Frame, is_under_python: bool) -> Self {
        let text = |text: &String| shortened(text, MAX_TEXT_CHARS);
        Self {
            name: text(&frame.location()),
            path: frame.file.as_ref().or(frame.library.as_ref()).map(text),
            source: frame.source.as_ref().map(text),
            origin: match frame.origin() {
                _ if is_under_python && !frame.is_python() => "native",
                model::Origin::User => "user",
                model::Origin::Package => "package",
                _ => "framework",
            },
        }
    }
}

impl Index {
    /// `None` for a block that is not the device's to show, such as a pool's segment.
    #[inline]
    pub fn source(&self, kind: BlockKind, stack: StackId, size: u64) -> Option<Source> {
        let source = *self.by_stack.get(&(kind, stack))?;
        let holder = self.holders.get(&(stack, size)).filter(|_| kind == BlockKind::Tensor);
        Some(Source { holder: holder.copied(), ..source })
    }
}

pub(super) fn catalog(view: &DeviceView, seen: Option<&Sightings>, keys: Keys) -> (Catalog, Index) {
    let all = &view.ledger.stacks;
    // Each stack that allocated, with its kind of block, whether that counts as allocated, and its peak.
    let mut used = Vec::new();
    let mut site_peaks = Vec::new();
    for set in view.block_sets() {
        let is_own = |kind: &BlockKind| std::ptr::eq(kind.of(view.account), set.attribution);
        let Some(kind) = BlockKind::ALL.into_iter().find(is_own) else { continue };
        for (key, stats) in set.attribution.entries() {
            match key {
                &AttributionKey::Stack(id) => used.push((kind, id, set.is_allocated, stats.peak)),
                AttributionKey::Site(site) => {
                    site_peaks.push(((site, set.is_allocated), stats.peak))
                }
                _ => {}
            }
        }
    }
    let mut catalog = Catalog::default();
    let sites = largest(site_peaks.iter().copied());
    let named = site_peaks.iter().filter(|it| it.0.1 && sites.contains(&it.0));
    let layers = largest(named.map(|&((site, _), peak)| (label(view, site), peak)));
    catalog.layers = layers.into_iter().take(MAX_LAYERS).collect();
    catalog.sites = sites.iter().map(|&(site, counts)| catalog.site(view, site, counts)).collect();

    // Layers share their source lines, so their stacks are one here.
    let plain = |id: StackId| all.stack(id).module.map_or(id, |(_, plain)| plain);
    let stacks = largest(used.iter().map(|&(_, id, _, peak)| (plain(id), peak)));
    let examples: FxHashMap<_, _> = used.iter().map(|it| (plain(it.1), it.1)).collect();
    catalog.add_stacks(all, stacks.iter().map(|id| examples[id]));

    let by_stack = used.iter().map(|&(kind, id, is_allocated, _)| {
        let site = sites.get_index_of(&(&all.stack(id).site, is_allocated));
        let stack = stacks.get_index_of(&plain(id)).filter(|&it| it < catalog.stacks.len());
        ((kind, id), Source { site, stack: site.and(stack), holder: None, is_allocated })
    });
    let by_stack = by_stack.collect();
    let held = BTreeMap::from_iter(seen.into_iter().flat_map(|it| &it.holders));
    let bytes = |(&(_, size), (path, count)): (&Origin, &(_, u64))| {
        (keys.text(path), size.saturating_mul(*count))
    };
    let names = largest(held.iter().map(|(&origin, &it)| bytes((origin, it))));
    let holders = held
        .into_iter()
        .filter_map(|(&origin, (path, _))| Some((origin, names.get_index_of(&keys.text(path))?)));
    let index = Index { by_stack, holders: holders.collect() };
    catalog.holders = names.into_iter().collect();
    (catalog, index)
}

/// The keys with the highest sums, highest first.
fn largest<Key: std::hash::Hash + Eq>(
    items: impl Iterator<Item = (Key, u64)>,
) -> IndexSet<Key, FxBuildHasher> {
    let mut sums = indexmap::IndexMap::<Key, u64, FxBuildHasher>::default();
    for (key, bytes) in items {
        let sum = sums.entry(key).or_default();
        *sum = sum.saturating_add(bytes);
    }
    sums.sort_by_key(|_, &sum| Reverse(sum));
    sums.into_keys().take(MAX_SITES).collect()
}

fn label(view: &DeviceView, site: &AllocationSite) -> String {
    shortened(&site_name(view.ledger, Some(site)), MAX_TEXT_CHARS)
}

impl Catalog {
    fn site(&self, view: &DeviceView, site: &AllocationSite, is_allocated: bool) -> Site {
        let frame =
            |id: Option<FrameId>| Some(StackFrame::of(view.ledger.stacks.frame(id?)?, false));
        let name = label(view, site);
        Site {
            source: frame(site.frame).and_then(|it| it.source),
            caller: frame(site.user_frame).map(|it| it.name).filter(|it| *it != name),
            owner: site.owner.as_ref().filter(|_| !is_allocated).map(|it| it.name().into()),
            is_allocated,
            layer: self.layers.iter().position(|it| *it == name).filter(|_| is_allocated),
            name,
        }
    }

    /// Stops when there are too many frames.
    fn add_stacks(&mut self, all: &Stacks, ids: impl Iterator<Item = StackId>) {
        let mut numbers = FxHashMap::default();
        for id in ids {
            if self.frames.len() > MAX_FRAMES {
                break;
            }
            let stack = &all.stack(id).stack;
            let has_python = all.frames(id).any(Frame::is_python);
            let known = stack.frames.iter().rev().filter_map(|&id| Some((id, all.frame(id)?)));
            let frames = known.map(|(id, frame)| {
                *numbers.entry((id, has_python)).or_insert_with(|| {
                    self.frames.push(StackFrame::of(frame, has_python));
                    self.frames.len() - 1
                })
            });
            self.stacks.push(WholeStack { frames: frames.collect(), is_cut: stack.is_cut });
        }
    }

    /// Keeps the `count` largest sites and stacks.
    pub fn truncate(&mut self, count: usize) {
        self.sites.truncate(count);
        self.stacks.truncate(count);
        let last_frame = self.stacks.iter().flat_map(|it| &it.frames).max();
        self.frames.truncate(last_frame.map_or(0, |last| last + 1));
    }

    /// `source`, without the parts that [`Self::truncate`] has dropped.
    pub fn listed(&self, source: Source) -> Source {
        let site = source.site.filter(|&it| it < self.sites.len());
        let stack = site.and(source.stack).filter(|&it| it < self.stacks.len());
        Source { site, stack, ..source }
    }

    /// `None` for what is not allocated memory.
    pub fn layer_of(&self, source: Source) -> Option<usize> {
        let own = source.site.and_then(|site| self.sites[site].layer);
        source.is_allocated.then(|| own.unwrap_or(MAX_LAYERS))
    }
}
