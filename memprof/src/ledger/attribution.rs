//! Attributes a set of blocks to sites, stacks, phases, functions and ranges: now, at the peak of
//! the whole set, and at each key's own peak.

mod block_group;
mod folded_blocks;
mod grouping;
mod journaling;
mod live_blocks;
mod peak_roles;
mod site_ranking;
mod stretches;

use rustc_hash::FxHashMap;

use self::block_group::BlockGroup;
use self::folded_blocks::FoldedBlocks;
pub(crate) use self::journaling::BlockChange;
use self::live_blocks::{LiveBlock, LiveBlocks};
use self::peak_roles::PeakRoles;
pub(crate) use self::peak_roles::RoleTally;
use self::site_ranking::SiteRanking;
use self::stretches::{EvaluationSplit, Stretches};
use super::attribution_stats::{AttributionKey, AttributionStats};
use super::call_path::CallPath;
use super::change_context::ChangeContext;
use super::downsampler::Downsampler;
use super::evaluation::Stretch;
use super::held_blocks::HeldBlocks;
use super::histogram::Log2Histogram;
use super::roles::Roles;
use super::site_history::SiteHistory;
use super::site_timeline::{SiteSnapshot, SiteTimeline};
use super::stacks::AllocationSite;
use super::steps::StepRow;
use super::survivors::Survivors;
use super::training::{Phase, RangePathId, Sequence, Training};
use crate::model::{DeviceHeap, HeapTensor, IN_COLLECTION, Nanos, StackId};

/// Folded blocks may have one tally for this many blocks of the limit.
const BLOCKS_PER_TALLY: usize = 8;

#[cfg(test)]
thread_local! {
    /// Replaces [`Attribution::MAX_LIVE_BLOCKS`] for one test.
    static TEST_MAX_LIVE_BLOCKS: std::cell::Cell<usize> =
        const { std::cell::Cell::new(Attribution::MAX_LIVE_BLOCKS) };
}

#[derive(Debug, Default)]
pub struct Attribution {
    /// How many allocations had a truncated stack.
    pub cut_stacks: u64,
    /// How many allocations had no stack.
    pub missing_stacks: u64,
    /// How many allocations were traced. Blocks found in a block table do not count.
    pub allocations: u64,
    pub sizes: Log2Histogram,
    pub lifetimes: Log2Histogram,
    /// Each site's history, by the site's index in `entries`.
    histories: FxHashMap<u32, SiteHistory>,
    survivors: Vec<Survivors>,
    /// The indices into `survivors`, by a site's index and the path to it.
    survivor_indices: FxHashMap<(u32, CallPath), u32>,
    /// The live blocks, by address or any other unique key.
    blocks: LiveBlocks,
    folded: FoldedBlocks,
    live: u64,
    peak: u64,
    peak_sequence: Sequence,
    entries: Vec<(AttributionKey, AttributionStats)>,
    entry_indices: FxHashMap<AttributionKey, u32>,
    /// Blocks with one stack, phase and range path share their keys, which are looked up once.
    groups: Vec<BlockGroup>,
    group_indices: FxHashMap<(StackId, Phase, RangePathId, Stretch), u32>,
    roles: PeakRoles,
    steps: Downsampler<StepRow>,
    stretches: Stretches,
    timeline: SiteTimeline,
    ranking: SiteRanking,
    /// The changes that a reader has yet to take, if there is a reader.
    journal: Option<Vec<BlockChange>>,
}

impl Attribution {
    /// A pool keeps this many live blocks one by one, and folds the rest.
    pub const MAX_LIVE_BLOCKS: usize = 3_500_000;

    /// Lowers the limit for the ledgers of the calling test.
    #[cfg(test)]
    pub(crate) fn set_max_live_blocks(limit: usize) {
        TEST_MAX_LIVE_BLOCKS.set(limit);
    }

    /// The keys and sizes of the live blocks, apart from the [folded](Self::folded_blocks) ones.
    pub fn blocks(&self) -> impl ExactSizeIterator<Item = (u64, u64)> {
        self.blocks.iter().map(|(key, block)| (key, block.size))
    }

    /// The live blocks whose addresses were dropped at [`Self::MAX_LIVE_BLOCKS`]. Each item is a
    /// stack, a number of blocks and their total bytes. A stack may have several items.
    pub fn folded_blocks(&self) -> impl Iterator<Item = (StackId, u64, u64)> {
        let stack = |block: &LiveBlock| self.groups[block.group as usize].stack;
        self.folded.tallies().map(move |tally| (stack(&tally.oldest), tally.count, tally.bytes))
    }

    /// The number of live blocks, including the folded ones.
    pub fn block_count(&self) -> usize {
        self.blocks.len() + self.folded.count as usize
    }

    /// Whether any block was ever folded.
    pub fn has_folded(&self) -> bool {
        self.folded.has_folded
    }

    /// Whether a folded block was freed, which makes the keys' live bytes estimates.
    pub fn has_freed_folded(&self) -> bool {
        self.folded.has_guessed
    }

    pub fn entries(&self) -> impl Iterator<Item = (&AttributionKey, AttributionStats)> {
        self.entries.iter().map(|(key, stats)| (key, *stats.clone().sync_peak(self.peak_sequence)))
    }

    pub fn stats(&self, key: &AttributionKey) -> Option<AttributionStats> {
        let mut stats = self.entries[*self.entry_indices.get(key)? as usize].1;
        Some(*stats.sync_peak(self.peak_sequence))
    }

    pub fn live(&self) -> u64 {
        self.live
    }

    pub fn sites(&self) -> impl Iterator<Item = (&AllocationSite, AttributionStats)> {
        self.entries().filter_map(|(key, stats)| Some((key.as_site()?, stats)))
    }

    /// The sites that have live bytes, largest first.
    pub fn live_sites(&self) -> Vec<(AllocationSite, u64)> {
        let live = self.sites().filter(|(_, stats)| stats.live > 0);
        let mut sites: Vec<_> = live.map(|(site, stats)| (site.clone(), stats.live)).collect();
        sites.sort_by_key(|&(_, live)| std::cmp::Reverse(live));
        sites
    }

    pub fn histories(
        &self,
    ) -> impl Iterator<Item = (&AllocationSite, AttributionStats, &SiteHistory)> {
        (0..).zip(self.entries()).filter_map(|(index, (key, stats))| {
            Some((key.as_site()?, stats, self.histories.get(&index)?))
        })
    }

    pub(crate) fn survivors(&self) -> &[Survivors] {
        &self.survivors
    }

    /// The largest sites' live bytes over time, with a final snapshot at `end`.
    pub fn site_timeline(&self, end: Nanos) -> Vec<SiteSnapshot> {
        let sites = self.ranking.peek_largest(|site| self.entries[site as usize].1.live);
        let times = self.timeline.last_change().into_iter().chain([end]);
        let last = times.map(|time| SiteSnapshot { time, total: self.live, sites: sites.clone() });
        let mut all: Vec<_> = self.timeline.snapshots().iter().cloned().chain(last).collect();
        all.sort_by_key(|snapshot| snapshot.time);
        all
    }

    pub fn site_by_index(&self, index: u32) -> Option<&AllocationSite> {
        self.entries.get(index as usize)?.0.as_site()
    }

    /// The size of the live block at `address`, unless it was folded.
    pub fn size_of(&self, address: u64) -> Option<u64> {
        Some(self.blocks.get(address)?.size)
    }

    pub fn stack_of(&self, key: u64) -> Option<StackId> {
        Some(self.groups[self.blocks.get(key)?.group as usize].stack)
    }

    pub fn site_of(&self, key: u64) -> Option<&AllocationSite> {
        let site = self.groups[self.blocks.get(key)?.group as usize].site;
        self.entries[site as usize].0.as_site()
    }

    pub(super) fn clear_trends(&mut self) {
        self.histories.clear();
        self.survivors.iter_mut().for_each(Survivors::restart);
    }

    pub fn steps(&self) -> &[StepRow] {
        self.steps.points()
    }

    /// `None` unless some of the blocks are an evaluation's.
    pub(crate) fn split_evaluation(&self, training: &Training) -> Option<EvaluationSplit> {
        self.stretches.split(training, self.steps(), self.peak_sequence)
    }

    /// The bytes at the peak, split by role.
    pub fn roles_at_peak(&self, training: &Training) -> Roles {
        self.tally_at_peak(training).roles
    }

    pub(crate) fn tally_at_peak(&self, training: &Training) -> RoleTally {
        let kept = self.blocks.iter().filter(|(_, block)| block.sequence <= self.peak_sequence);
        let folded = self.folded.tallies().map(|it| (it.bytes_at(self.peak_sequence), &it.oldest));
        self.roles.tally(
            kept.map(|(_, block)| (block.size, block)).chain(folded),
            &self.groups,
            training,
        )
    }

    /// The origin of a tensor that a heap walk saw, if its block has been live since `started`.
    pub(crate) fn origin_of_walked(
        &self,
        tensor: &HeapTensor,
        started: Nanos,
    ) -> Option<(&AllocationSite, HeldBlocks)> {
        let block = self.blocks.get(tensor.address)?;
        let group = &self.groups[block.group as usize];
        let site = self.site_of(tensor.address)?;
        peak_roles::is_walked(block, group, tensor, started).then_some((
            site,
            HeldBlocks { stack: group.stack, newest: block.allocated_at, step: block.step },
        ))
    }

    pub(super) fn apply_roles(&mut self, heap: &DeviceHeap, started: Nanos) {
        self.roles.apply(heap, started, &mut self.blocks, &self.groups);
    }

    /// `total` is the framework's own total afterwards, which includes blocks older than the trace.
    pub(super) fn allocate(&mut self, at: &ChangeContext, key: u64, size: u64, total: Option<u64>) {
        let total = total.unwrap_or(self.live.saturating_add(size));
        self.before_change(at, true);
        let group = self.group_index(at);
        let BlockGroup { site, is_in_pass, phase, survivors, .. } = self.groups[group as usize];
        self.survivors[survivors as usize].before_allocation(at);
        self.insert_block(at, group, key, size, total);
        let (history, live) =
            (self.histories.entry(site).or_default(), self.entries[site as usize].1.live);
        history.trend.record(at.progress(self.allocations), live.saturating_sub(size), live);
        history.garbage.end_run();
        history.is_in_pass |= is_in_pass;
        history.is_setup = phase == Phase::Setup;
        self.allocations += 1;
        self.sizes.record(size);
        self.update_peak(at, total);
        self.record_step(at, size, total);
    }

    /// Adds blocks whose allocation was not traced, each a key and a size.
    pub(super) fn add_untraced(
        &mut self,
        at: &ChangeContext,
        blocks: impl IntoIterator<Item = (u64, u64)>,
        total: u64,
    ) {
        self.before_change(at, true);
        for (key, size) in blocks {
            let group = self.group_index(at);
            self.insert_block(at, group, key, size, total);
        }
        self.update_peak(at, total);
    }

    /// `index` is that of the block's group.
    fn insert_block(&mut self, at: &ChangeContext, index: u32, key: u64, size: u64, total: u64) {
        let block = LiveBlock {
            size,
            sequence: at.sequence,
            group: index,
            step: at.training.step,
            passes: at.training.passes,
            allocated_at: at.time,
            label: 0,
        };
        self.note_change(key, &block, false);
        self.blocks.insert(key, block);
        self.live = self.live.saturating_add(size);

        let group = &self.groups[index as usize];
        self.ranking.before_change(group.site, self.entries[group.site as usize].1.live);
        self.survivors[group.survivors as usize].add(size);
        self.cut_stacks += u64::from(group.is_cut);
        self.missing_stacks += u64::from(group.is_missing);
        for &entry in &group.entries {
            let stats = self.entries[entry as usize].1.sync_peak(self.peak_sequence);
            stats.allocate(at.time, self.allocations, size, total);
        }
        let stats = self.stretches.stats(group.stretch, self.peak_sequence);
        stats.allocate(at.time, self.allocations, size, total);
    }

    /// Adds `count` blocks that were folded before a checkpoint.
    pub(super) fn add_folded(&mut self, at: &ChangeContext, count: u64, bytes: u64) {
        /// No block can have this address.
        const SCRATCH_KEY: u64 = u64::MAX;
        self.add_untraced(at, [(SCRATCH_KEY, bytes)], self.live.saturating_add(bytes));
        if let Some(all) = self.blocks.remove(SCRATCH_KEY) {
            self.folded.add_many(all, count);
        }
    }

    /// Folds half of the live blocks if there are too many. They keep counting under their keys.
    #[inline]
    pub(super) fn fold_excess(&mut self) {
        #[cfg(not(test))]
        let limit = Self::MAX_LIVE_BLOCKS;
        #[cfg(test)]
        let limit = TEST_MAX_LIVE_BLOCKS.get();
        while self.blocks.len() > limit {
            let (peak, max_tallies) = (self.peak_sequence, limit / BLOCKS_PER_TALLY);
            self.blocks.evict_half(|block| self.folded.add(block, peak, max_tallies));
        }
    }

    /// Returns the block's size, if the block is known.
    #[inline]
    pub(super) fn free(&mut self, at: &ChangeContext, key: u64, total: Option<u64>) -> Option<u64> {
        let block = self.blocks.remove(key)?;
        if self.groups[block.group as usize].phase != Phase::BeforeTracing {
            self.lifetimes.record(at.time.saturating_sub(block.allocated_at));
        }
        self.note_change(key, &block, true);
        self.release(at, block, block.sequence <= self.peak_sequence, total);
        Some(block.size)
    }

    /// Frees a folded block in place of one whose key is unknown. Returns its size, if any fits.
    pub(super) fn free_folded(
        &mut self,
        at: &ChangeContext,
        size: Option<u64>,
        total: Option<u64>,
    ) -> Option<u64> {
        let (block, was_at_peak) = self.folded.take(size, self.peak_sequence)?;
        self.folded.has_guessed = true;
        self.note_change(0, &block, true);
        self.release(at, block, was_at_peak, total);
        Some(size.unwrap_or(block.size))
    }

    fn release(
        &mut self,
        at: &ChangeContext,
        block: LiveBlock,
        was_at_peak: bool,
        total: Option<u64>,
    ) {
        self.before_change(at, false);
        self.live = self.live.saturating_sub(block.size);
        let BlockGroup { site, survivors, .. } = self.groups[block.group as usize];
        self.survivors[survivors as usize].remove(at, block.size);
        self.ranking.before_change(site, self.entries[site as usize].1.live);
        for &entry in &self.groups[block.group as usize].entries {
            let stats = self.entries[entry as usize].1.sync_peak(self.peak_sequence);
            stats.live = stats.live.saturating_sub(block.size);
        }
        if at.stack == IN_COLLECTION
            && let Some(history) = self.histories.get_mut(&site)
        {
            history.garbage.collect(block.size, at.training.passes.saturating_sub(block.passes));
        }
        self.roles.on_free(&block, &self.groups[block.group as usize], was_at_peak, at.training);
        let stats =
            self.stretches.stats(self.groups[block.group as usize].stretch, self.peak_sequence);
        stats.live = stats.live.saturating_sub(block.size);
        self.record_step(at, 0, total.unwrap_or(self.live));
    }

    #[inline]
    fn record_step(&mut self, at: &ChangeContext, allocated: u64, total: u64) {
        let row = StepRow::new(at.training.step, at.time, allocated, total);
        self.steps.push(row);
        self.stretches.push(at.training.stretch(), row);
    }

    /// Undoes the allocation of a block that was attributed here by mistake.
    pub(super) fn undo_allocate(&mut self, at: &ChangeContext, key: u64) {
        let Some(&LiveBlock { group, size, .. }) = self.blocks.get(key) else { return };
        self.free(at, key, None);
        for &entry in &self.groups[group as usize].entries {
            let stats = &mut self.entries[entry as usize].1;
            (stats.allocations, stats.allocated) =
                (stats.allocations - 1, stats.allocated.saturating_sub(size));
        }
        let stats = self.stretches.stats(self.groups[group as usize].stretch, self.peak_sequence);
        (stats.allocations, stats.allocated) =
            (stats.allocations - 1, stats.allocated.saturating_sub(size));
    }

    pub(super) fn free_all(&mut self, at: &ChangeContext) {
        for key in self.blocks.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            self.free(at, key, None);
        }
        while let Some((block, was_at_peak)) = self.folded.take(None, self.peak_sequence) {
            self.note_change(0, &block, true);
            self.release(at, block, was_at_peak, None);
        }
    }

    /// Makes `total` the peak if it is the highest so far.
    #[inline]
    pub(super) fn update_peak(&mut self, at: &ChangeContext, total: u64) {
        if total > self.peak {
            (self.peak, self.peak_sequence) = (total, at.sequence);
            self.roles.on_new_peak();
        }
    }

    #[inline]
    fn before_change(&mut self, at: &ChangeContext, is_rising: bool) {
        let sites = || self.ranking.largest(|site| self.entries[site as usize].1.live);
        self.timeline.before_change(at.time, is_rising, self.live, sites);
    }

    #[inline]
    fn group_index(&mut self, at: &ChangeContext) -> u32 {
        let key = (at.stack, at.phase, at.range_path, at.training.stretch());
        if let Some(&index) = self.group_indices.get(&key) {
            return index;
        }
        let (group, index) = (self.new_group(at), self.groups.len() as u32);
        self.groups.push(group);
        self.group_indices.insert(key, index);
        index
    }
}

#[cfg(test)]
mod tests;
