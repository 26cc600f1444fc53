//! Who holds a set of blocks: now, at their joint peak, and each at its own most.

use rustc_hash::FxHashMap;

use super::downsampler::Downsampler;
use super::history::{Log2Histogram, SiteHistory};
use super::holding::{AttributionKey, AttributionStats};
use super::moment::Moment;
use super::roles::{Birth, Roles};
use super::site_timeline::{SiteSnapshot, SiteTimeline};
use super::stacks::AllocationSite;
use super::steps::StepRow;
use super::training::{Nest, Phase, Sequence, Training};
use crate::model::{IN_COLLECTION, Nanos, StackId};

const MOST_STRATA: usize = 12;

#[derive(Debug, Default)]
pub struct Attribution {
    /// How many allocations had a stack that was cut, or none.
    pub cut_stacks: u64,
    pub missing_stacks: u64,
    /// Of the blocks that were seen being allocated, and of those the ones that were freed.
    pub allocations: u64,
    pub sizes: Log2Histogram,
    pub lifetimes: Log2Histogram,
    /// By the number of the site's holding.
    histories: FxHashMap<u32, SiteHistory>,
    /// By address, or any other key.
    blocks: FxHashMap<u64, Block>,
    live: u64,
    peak: u64,
    peak_sequence: Sequence,
    holdings: Vec<(AttributionKey, AttributionStats)>,
    holding_numbers: FxHashMap<AttributionKey, u32>,
    /// Blocks made in the same circumstances have the same holders, which are looked up once.
    circumstances: Vec<Circumstances>,
    circumstance_numbers: FxHashMap<(StackId, Phase, Nest), u32>,
    /// Of the blocks that were live at the peak, and have been freed since.
    freed_since_peak: Roles,
    renews_gradients: bool,
    steps: Downsampler<StepRow>,
    strata: SiteTimeline,
    /// The numbers of the sites' holdings.
    site_numbers: Vec<u32>,
}

#[derive(Clone, Copy, Debug)]
struct Block {
    size: u64,
    sequence: Sequence,
    circumstances: u32,
    step: u32,
    passes: u32,
    born: Nanos,
}

#[derive(Debug)]
struct Circumstances {
    phase: Phase,
    is_cut: bool,
    is_missing: bool,
    is_in_pass: bool,
    site: u32,
    stack: StackId,
    holdings: Vec<u32>,
}

impl Attribution {
    /// The keys and sizes of the live blocks.
    pub fn blocks(&self) -> impl ExactSizeIterator<Item = (u64, u64)> {
        self.blocks.iter().map(|(&key, block)| (key, block.size))
    }

    pub fn entries(&self) -> impl Iterator<Item = (&AttributionKey, AttributionStats)> {
        self.holdings
            .iter()
            .map(|(holder, holding)| (holder, *holding.clone().settle(self.peak_sequence)))
    }

    pub fn stats(&self, holder: &AttributionKey) -> Option<AttributionStats> {
        let mut holding = self.holdings[*self.holding_numbers.get(holder)? as usize].1;
        Some(*holding.settle(self.peak_sequence))
    }

    pub fn live(&self) -> u64 {
        self.live
    }

    pub fn sites(&self) -> impl Iterator<Item = (&AllocationSite, AttributionStats)> {
        self.entries().filter_map(|(holder, holding)| Some((holder.as_site()?, holding)))
    }

    /// Those that hold anything now, largest first.
    pub fn live_sites(&self) -> Vec<(AllocationSite, u64)> {
        let live = self.sites().filter(|(_, holding)| holding.live > 0);
        let mut sites: Vec<_> = live.map(|(site, holding)| (site.clone(), holding.live)).collect();
        sites.sort_by_key(|&(_, live)| std::cmp::Reverse(live));
        sites
    }

    pub fn histories(
        &self,
    ) -> impl Iterator<Item = (&AllocationSite, AttributionStats, &SiteHistory)> {
        (0..).zip(self.entries()).filter_map(|(number, (holder, holding))| {
            Some((holder.as_site()?, holding, self.histories.get(&number)?))
        })
    }

    /// Ended by how things stand at `end`.
    pub fn site_timeline(&self, end: Nanos) -> Vec<SiteSnapshot> {
        let sites = largest(&self.site_numbers, &self.holdings);
        let times = self.strata.last_change().into_iter().chain([end]);
        let last = times.map(|time| SiteSnapshot { time, total: self.live, sites: sites.clone() });
        let mut all: Vec<_> = self.strata.snapshots().iter().cloned().chain(last).collect();
        all.sort_by_key(|stratum| stratum.time);
        all
    }

    pub fn site_by_index(&self, number: u32) -> Option<&AllocationSite> {
        self.holdings.get(number as usize)?.0.as_site()
    }

    pub fn stack_of(&self, key: u64) -> Option<StackId> {
        Some(self.circumstances[self.blocks.get(&key)?.circumstances as usize].stack)
    }

    pub fn site_of(&self, key: u64) -> Option<&AllocationSite> {
        let site = self.circumstances[self.blocks.get(&key)?.circumstances as usize].site;
        self.holdings[site as usize].0.as_site()
    }

    pub(super) fn forget_histories(&mut self) {
        self.histories.clear();
    }

    pub fn steps(&self) -> &[StepRow] {
        self.steps.points()
    }

    /// The peak by role.
    pub fn roles_at_peak(&self, training: &Training) -> Roles {
        let mut roles = self.freed_since_peak;
        for block in self.blocks.values().filter(|block| block.sequence <= self.peak_sequence) {
            roles.add(block.size, self.birth(block), true, self.renews_gradients, training);
        }
        roles
    }

    /// `total` is the framework's own figure afterwards, which includes blocks older than the trace.
    pub(super) fn take(&mut self, at: &Moment, key: u64, size: u64, total: Option<u64>) {
        let total = total.unwrap_or(self.live.saturating_add(size));
        self.before_change(at, true);
        let circumstances = self.add(at, key, size, total);
        let Circumstances { site, is_in_pass, phase, .. } =
            self.circumstances[circumstances as usize];
        let (history, live) =
            (self.histories.entry(site).or_default(), self.holdings[site as usize].1.live);
        history.trend.record(at.progress(self.allocations), live.saturating_sub(size), live);
        history.garbage.end_burst();
        history.is_in_pass |= is_in_pass;
        history.is_setup = phase == Phase::Setup;
        self.allocations += 1;
        self.sizes.record(size);
        self.observe(at, total);
        self.steps.push(StepRow::new(at.training.step, at.time, size, total));
    }

    /// Takes blocks, by key and size, that were allocated unseen.
    pub(super) fn inherit(
        &mut self,
        at: &Moment,
        blocks: impl IntoIterator<Item = (u64, u64)>,
        total: u64,
    ) {
        self.before_change(at, true);
        for (key, size) in blocks {
            self.add(at, key, size, total);
        }
        self.observe(at, total);
    }

    /// Returns the number of its circumstances.
    fn add(&mut self, at: &Moment, key: u64, size: u64, total: u64) -> u32 {
        let number = self.circumstances(at);
        self.blocks.insert(
            key,
            Block {
                size,
                sequence: at.sequence,
                circumstances: number,
                step: at.training.step,
                passes: at.training.passes,
                born: at.time,
            },
        );
        self.live = self.live.saturating_add(size);

        let circumstances = &self.circumstances[number as usize];
        self.cut_stacks += u64::from(circumstances.is_cut);
        self.missing_stacks += u64::from(circumstances.is_missing);
        for &holding in &circumstances.holdings {
            let holding = self.holdings[holding as usize].1.settle(self.peak_sequence);
            holding.take(at.time, self.allocations, size, total);
        }
        number
    }

    /// The block's size, if it is known.
    pub(super) fn give_back(&mut self, at: &Moment, key: u64, total: Option<u64>) -> Option<u64> {
        let block = self.blocks.remove(&key)?;
        self.before_change(at, false);
        self.live = self.live.saturating_sub(block.size);
        for &holding in &self.circumstances[block.circumstances as usize].holdings {
            let holding = self.holdings[holding as usize].1.settle(self.peak_sequence);
            holding.live = holding.live.saturating_sub(block.size);
        }
        let Circumstances { site, phase, .. } = self.circumstances[block.circumstances as usize];
        if phase != Phase::BeforeTracing {
            self.lifetimes.record(at.time.saturating_sub(block.born));
        }
        if at.stack == IN_COLLECTION
            && let Some(history) = self.histories.get_mut(&site)
        {
            history.garbage.collect(block.size, at.training.passes.saturating_sub(block.passes));
        }
        let birth = self.birth(&block);
        self.renews_gradients |= birth.outlived_its_backward_pass(at.training);
        if block.sequence <= self.peak_sequence {
            self.freed_since_peak.add(block.size, birth, false, self.renews_gradients, at.training);
        }
        self.steps.push(StepRow::new(at.training.step, at.time, 0, total.unwrap_or(self.live)));
        Some(block.size)
    }

    /// Takes back a block that should never have been counted here.
    pub(super) fn retract(&mut self, at: &Moment, key: u64) {
        let Some(&Block { circumstances, size, .. }) = self.blocks.get(&key) else { return };
        self.give_back(at, key, None);
        for &holding in &self.circumstances[circumstances as usize].holdings {
            let holding = &mut self.holdings[holding as usize].1;
            (holding.allocations, holding.allocated) =
                (holding.allocations - 1, holding.allocated.saturating_sub(size));
        }
    }

    pub(super) fn give_back_all(&mut self, at: &Moment) {
        for key in self.blocks.keys().copied().collect::<Vec<_>>() {
            self.give_back(at, key, None);
        }
    }

    /// Notes the total as it is now.
    pub(super) fn observe(&mut self, at: &Moment, total: u64) {
        if total > self.peak {
            (self.peak, self.peak_sequence, self.freed_since_peak) =
                (total, at.sequence, Roles::default());
        }
    }

    fn before_change(&mut self, at: &Moment, is_rising: bool) {
        let sites = || largest(&self.site_numbers, &self.holdings);
        self.strata.before_change(at.time, is_rising, self.live, sites);
    }

    fn birth(&self, block: &Block) -> Birth {
        Birth {
            phase: self.circumstances[block.circumstances as usize].phase,
            step: block.step,
            sequence: block.sequence,
        }
    }

    fn circumstances(&mut self, at: &Moment) -> u32 {
        *self.circumstance_numbers.entry((at.stack, at.phase, at.nest)).or_insert_with(|| {
            let known = at.stacks.stack(at.stack);
            let holders = [
                AttributionKey::Site(known.site.clone()),
                AttributionKey::Stack(at.stack),
                AttributionKey::Phase(at.phase),
            ]
            .into_iter();
            let holders = holders
                .chain(known.functions.iter().copied().map(AttributionKey::Function))
                .chain(at.training.ranges_in(at.nest).map(AttributionKey::Range));
            let number = |holder: AttributionKey| {
                *self.holding_numbers.entry(holder).or_insert_with_key(|holder| {
                    self.holdings.push((holder.clone(), AttributionStats::new(at.stack)));
                    self.holdings.len() as u32 - 1
                })
            };
            let mut holdings: Vec<_> = holders.map(number).collect();
            let site = holdings[0];
            if self.site_numbers.last() < Some(&site) {
                self.site_numbers.push(site);
            }
            holdings.sort_unstable();
            holdings.dedup();
            self.circumstances.push(Circumstances {
                phase: at.phase,
                site,
                stack: at.stack,
                is_in_pass: known.module_call.is_some()
                    || matches!(at.phase, Phase::Backward | Phase::Optimizer),
                is_cut: known.stack.is_cut,
                is_missing: known.site.frame.is_none() && !known.site.is_before_tracing,
                holdings,
            });
            self.circumstances.len() as u32 - 1
        })
    }
}

fn largest(sites: &[u32], holdings: &[(AttributionKey, AttributionStats)]) -> Vec<(u32, u64)> {
    let mut live: Vec<_> = sites
        .iter()
        .map(|&site| (site, holdings[site as usize].1.live))
        .filter(|it| it.1 > 0)
        .collect();
    live.sort_unstable_by_key(|&(_, live)| std::cmp::Reverse(live));
    live.truncate(MOST_STRATA);
    live
}
