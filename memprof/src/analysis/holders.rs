//! The variables that hold one device's memory, by a process's heap walks.

use std::collections::BTreeMap;

use serde::Serialize;

use super::device_view::DeviceView;
use super::module_tree::{ModuleTree, module_tree};
use super::units::seconds;
use crate::ledger::{AllocationSite, OomEvent};
use crate::model::{
    Device, DeviceHeap, Frame, HeapHolder, HeapPath, HeapWalk, KeptBy, Keys, Nanos, Role,
    WalkReason, total,
};

/// A walk that starts this long after an OOM no longer describes it.
const OOM_WINDOW: Nanos = 10_000_000_000;
/// An OOM that was only counted is stamped a little after the poll that saw it.
const OOM_SLACK: Nanos = 100_000_000;
/// Two walks that are closer may both fall between two of a leak's allocations.
const MIN_GROWTH_GAP: Nanos = 1_000_000_000;
const MAX_OOM_HOLDERS: usize = 8;

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct HolderSummary {
    pub path: String,
    pub bytes: u64,
    pub tensors: u64,
    pub dtype: Option<String>,
    pub shape: Option<Vec<u64>>,
    pub kept_by: Option<KeptBy>,
    pub graph_bytes: u64,
    pub view_bytes: Option<u64>,
    pub model: Option<String>,
    pub owner: Option<String>,
    pub freed_bytes: Option<u64>,
    pub also_held_by: Vec<String>,
}

/// When a device's holders were read, and how much they explain.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct WalkSummary {
    pub seconds: f64,
    pub reason: WalkReason,
    pub objects: u64,
    pub is_cut: bool,
    pub was_busy: bool,
    pub explained_bytes: u64,
    /// The part of `explained_bytes` whose holders are too small to be listed.
    pub omitted_bytes: u64,
    /// Null if the pool's block table is unknown, as it is for the host.
    pub unexplained_bytes: Option<u64>,
    /// The holder that has gained the most between two walks.
    pub growing: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorSummary {
    pub name: String,
    pub bytes: u64,
    pub dtype: Option<String>,
    pub shape: Option<Vec<u64>>,
    pub role: Option<Role>,
    /// Null unless the allocation was traced.
    pub site: Option<Frame>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ShapeSummary {
    pub dtype: Option<String>,
    pub shape: Vec<u64>,
    pub blocks: u64,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SiteHolders {
    pub held_by: Option<String>,
    pub shapes: Vec<ShapeSummary>,
}

/// The places of a site's frame and of its user's frame.
type SiteKey = [Option<(Option<String>, Option<u32>, Option<String>)>; 2];

/// One walk's holders of a device, largest first.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Holdings {
    pub held_by: Vec<HolderSummary>,
    #[serde(flatten)]
    pub walk: WalkSummary,
}

#[derive(Clone, Debug)]
pub struct DeviceHolders {
    pub last: Holdings,
    /// The walk that explained the most, if the job had freed nearly all of that by its end.
    pub fullest: Option<Holdings>,
    /// The largest tensors of [`Self::shown`].
    pub tensors: Vec<TensorSummary>,
    pub modules: Option<ModuleTree>,
    sites: BTreeMap<SiteKey, SiteHolders>,
    /// The time of each OOM, and the largest holders then.
    ooms: Vec<(f64, Vec<HolderSummary>)>,
}

impl DeviceHolders {
    /// `None` if no walk has covered the device.
    pub(super) fn of(view: &DeviceView, keys: Keys) -> Option<Self> {
        let (history, device) = (&view.process.heap, view.device());
        let walks = walks_of(view);
        let walk = history.walks.last().filter(|_| device == Device::Cpu || !walks.is_empty())?;
        let none = DeviceHeap::empty(device);
        let heap = walk.device(device).unwrap_or(&none);
        let frame = |id: Option<_>| view.ledger.stacks.frame(id?);
        let key = |site: &AllocationSite| site_key(frame(site.frame), frame(site.user_frame));

        let fullest = walks.iter().copied().max_by_key(|(_, heap)| heap.explained());
        let fullest = fullest.filter(|it| {
            walk.reason == WalkReason::End && heap.explained() < it.1.explained() / 10
        });
        let (shown_walk, shown) = fullest.unwrap_or((walk, heap));
        let tensors = shown.tensors.iter().map(|tensor| TensorSummary {
            name: tensor.name.as_ref().map(|name| keys.text(name)).unwrap_or_default(),
            bytes: tensor.bytes,
            dtype: tensor.dtype.clone(),
            shape: tensor.shape.clone(),
            role: tensor.role,
            site: history
                .tensor_sites
                .get(&(shown_walk.started, device, tensor.address))
                .and_then(|it| frame(it.frame))
                .cloned(),
        });
        let sites =
            history.sites.iter().filter(|((on, site), _)| *on == device && site.frame.is_some());
        let sites = sites.map(|((_, site), seen)| {
            let shapes = seen.shapes.iter().cloned().map(|(dtype, shape, blocks)| ShapeSummary {
                dtype,
                shape,
                blocks,
            });
            (
                key(site),
                SiteHolders {
                    held_by: seen.holder.as_ref().map(|it| keys.text(it.group())),
                    shapes: shapes.collect(),
                },
            )
        });
        let kept = &view.process.incidents.kept;
        let ooms = kept.iter().enumerate().filter_map(|(index, oom)| {
            let mut largest =
                by_model(&summarize(at_oom(&walks, oom, kept.get(index + 1))?.1, keys));
            largest.truncate(MAX_OOM_HOLDERS);
            Some((seconds(oom.request.time), largest))
        });
        let holdings = |walk, heap| holdings(walk, heap, growing(&walks), keys);
        Some(Self {
            last: holdings(walk, heap),
            fullest: fullest.map(|(walk, heap)| holdings(walk, heap)),
            tensors: tensors.collect(),
            modules: module_tree(view, &walks, keys),
            sites: sites.collect(),
            ooms: ooms.collect(),
        })
    }

    /// What a report shows.
    pub fn shown(&self) -> &Holdings {
        self.fullest.as_ref().unwrap_or(&self.last)
    }

    /// Keeps only the largest holders.
    pub(super) fn make_brief(&mut self, max_holders: usize) {
        let Holdings { held_by, walk } = &mut self.last;
        let rest = held_by.split_off(max_holders.min(held_by.len()));
        walk.omitted_bytes = total(rest.iter().map(|it| it.bytes).chain([walk.omitted_bytes]));
        held_by.shrink_to_fit();
        (self.fullest, self.tensors, self.modules) = Default::default();
        self.sites.values_mut().for_each(|site| site.shapes = Vec::new());
    }

    pub fn site(&self, frame: Option<&Frame>, user_frame: Option<&Frame>) -> Option<&SiteHolders> {
        self.sites.get(&site_key(frame, user_frame))
    }

    /// The largest holders at the OOM of this time, with each model as one.
    pub fn at_oom(&self, seconds: f64) -> Option<&[HolderSummary]> {
        self.ooms.iter().find(|it| it.0 == seconds).map(|it| &it.1[..])
    }
}

/// What each walk that has covered the device found, oldest first.
pub(super) fn all_holdings(view: &DeviceView, keys: Keys) -> Vec<Holdings> {
    walks_of(view).into_iter().map(|(walk, heap)| holdings(walk, heap, None, keys)).collect()
}

fn holdings(
    walk: &HeapWalk,
    heap: &DeviceHeap,
    growing: Option<&HeapPath>,
    keys: Keys,
) -> Holdings {
    Holdings {
        held_by: summarize(heap, keys),
        walk: WalkSummary {
            seconds: seconds(walk.started),
            reason: walk.reason,
            objects: walk.objects,
            is_cut: walk.is_cut,
            was_busy: walk.was_busy,
            explained_bytes: heap.explained(),
            omitted_bytes: heap.omitted,
            unexplained_bytes: heap.allocated.map(|all| all.saturating_sub(heap.explained())),
            growing: growing.map(|path| keys.text(path)),
        },
    }
}

/// The holders, with those of each model merged into one, largest first.
pub fn by_model(holders: &[HolderSummary]) -> Vec<HolderSummary> {
    let mut merged: Vec<HolderSummary> = Vec::new();
    for holder in holders {
        let Some(model) =
            merged.iter_mut().find(|it| it.model.is_some() && it.model == holder.model)
        else {
            let path = holder.model.as_ref().unwrap_or(&holder.path).clone();
            merged.push(HolderSummary { path, ..holder.clone() });
            continue;
        };
        model.bytes = model.bytes.saturating_add(holder.bytes);
        model.tensors = model.tensors.saturating_add(holder.tensors);
        model.dtype.take_if(|it| Some(&*it) != holder.dtype.as_ref());
        model.shape.take_if(|it| Some(&*it) != holder.shape.as_ref());
    }
    merged.sort_by_key(|holder| std::cmp::Reverse(holder.bytes));
    merged
}

fn summarize(heap: &DeviceHeap, keys: Keys) -> Vec<HolderSummary> {
    let text = |path: &HeapPath| keys.text(path);
    let summarize = |holder: &HeapHolder| HolderSummary {
        path: text(&holder.path),
        bytes: holder.bytes,
        tensors: holder.tensors,
        dtype: holder.dtype.clone(),
        shape: holder.shape.clone(),
        kept_by: holder.kept_by,
        graph_bytes: holder.graph_bytes,
        view_bytes: holder.view_bytes,
        model: holder.model.as_ref().map(text),
        owner: holder.owner.as_ref().map(text),
        freed_bytes: holder.freed_bytes,
        also_held_by: holder.also_held_by.iter().map(text).collect(),
    };
    heap.holders.iter().map(summarize).collect()
}

fn site_key(frame: Option<&Frame>, user_frame: Option<&Frame>) -> SiteKey {
    [frame, user_frame].map(|it| {
        it.map(|it| (it.file.clone().or(it.library.clone()), it.line, it.function.clone()))
    })
}

/// The walks that have covered the device, oldest first.
pub(super) fn walks_of<'a>(view: &DeviceView<'a>) -> Vec<(&'a HeapWalk, &'a DeviceHeap)> {
    let walks = view.process.heap.walks.iter();
    walks.filter_map(|it| Some((it, it.device(view.device())?))).collect()
}

pub(super) fn walk_at_last_oom<'a>(view: &DeviceView<'a>) -> Option<&'a HeapWalk> {
    Some(at_oom(&walks_of(view), view.process.incidents.kept.last()?, None)?.0)
}

pub(super) fn growing_holder<'a>(view: &DeviceView<'a>) -> Option<&'a HeapPath> {
    growing(&walks_of(view))
}

/// An OOM's own walk, if that saw the job at rest. Otherwise the one that explains the most before
/// the `next` OOM. A walk at the job's end counts, as a traceback keeps the frames that failed.
fn at_oom<'a>(
    walks: &[(&'a HeapWalk, &'a DeviceHeap)],
    oom: &OomEvent,
    next: Option<&OomEvent>,
) -> Option<(&'a HeapWalk, &'a DeviceHeap)> {
    let (time, end) = (oom.request.time, next.map_or(Nanos::MAX, |it| it.request.time));
    let window = time.saturating_sub(OOM_SLACK)..time.saturating_add(OOM_WINDOW).min(end);
    let held = oom.at_the_peak().map_or(oom.allocated, |it| it.allocated);
    let close = walks.iter().filter(|(walk, heap)| {
        matches!(walk.reason, WalkReason::OutOfMemory | WalkReason::End)
            && window.contains(&walk.started)
            && held.is_none_or(|held| heap.explained() <= held.saturating_add(held / 20))
    });
    let own = close
        .clone()
        .find(|(it, _)| it.reason == WalkReason::OutOfMemory && !it.is_cut && !it.was_busy);
    let is_whole =
        |(_, heap): &&(_, &DeviceHeap)| held.is_none_or(|held| heap.explained() >= held / 2);
    own.filter(is_whole)
        .or(close.rev().max_by_key(|(walk, heap)| (heap.explained() >> 20, !walk.is_cut)))
        .copied()
}

/// The holder with the largest gain from the first walk to a later one. Gradients come and go.
fn growing<'a>(walks: &[(&HeapWalk, &'a DeviceHeap)]) -> Option<&'a HeapPath> {
    let sizes = |heap: &'a DeviceHeap| {
        let mut sizes: BTreeMap<&HeapPath, u64> = BTreeMap::new();
        for holder in heap
            .holders
            .iter()
            .filter(|it| it.model.is_none() || !it.path.as_str().ends_with(".grad"))
        {
            let size = sizes.entry(holder.group()).or_default();
            *size = size.saturating_add(holder.bytes);
        }
        sizes
    };
    let later = |first: usize| {
        walks[first + 1..].iter().filter(move |it| it.0.is_cut == walks[first].0.is_cut)
    };
    let since = |first: usize| {
        let before = sizes(walks.get(first)?.1);
        // A holder that the first walk lacks is as likely a step's own tensor, or a variable renamed.
        let gains = later(first)
            .flat_map(|(_, heap)| sizes(heap))
            .filter_map(|(path, bytes)| Some((bytes.checked_sub(*before.get(path)?)?, path)));
        gains.filter(|&(gain, _)| gain > 0).max().map(|(_, path)| path)
    };
    // A walk from before the growth was seen may precede the model, and so is the last resort.
    let first = walks.iter().position(|(walk, _)| walk.reason == WalkReason::Growth).unwrap_or(0);
    let enough = walks.get(first)?.0.started.saturating_add(MIN_GROWTH_GAP);
    let had_time = later(first).any(|(walk, _)| walk.started >= enough);
    match since(first) {
        None if first > 0 && !had_time => since(0),
        holder => holder,
    }
}
