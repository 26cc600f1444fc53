//! The smallest card that a job fits, and the settings under which that is smallest.

use anyhow::Result;

use super::allocator::Settings;
use super::job::{Card, UNLIMITED};
use super::search::first_that_fits;
use super::tape::Tape;

const MIB: u64 = 1 << 20;
/// How many ops one round of a search may replay.
const OPS_PER_ROUND: u64 = 4_000_000;
/// A round tries at least this many cards, since a long trace is read again for each.
const MIN_WIDTH: u64 = 3;
const MAX_WIDTH: u64 = 64;
/// A memory fraction multiplies the card that a job needs, by up to two to this power.
const MAX_DOUBLINGS: usize = 10;

/// The changes to the settings that are tried, in order of preference.
const TRIED: [&str; 5] = [
    "expandable_segments:True",
    "max_split_size_mb:512",
    "max_split_size_mb:128",
    "max_split_size_mb:32",
    "roundup_power2_divisions:4",
];

impl Tape<'_> {
    /// Other settings that may help: each change on top of the recorded ones, then in their place.
    pub fn other_settings(&self) -> Vec<(String, Settings)> {
        let recorded = self.survey.conf.as_deref().unwrap_or_default().trim_matches([',', ' ']);
        let added = TRIED
            .map(|it| if recorded.is_empty() { it.into() } else { format!("{recorded},{it}") });
        let mut all: Vec<(String, Settings)> = Vec::new();
        for conf in added.into_iter().chain([TRIED[0].into(), String::new()]) {
            if let Ok(settings) = conf.parse::<Settings>()
                && settings != self.survey.settings
                && settings.memory_fraction == self.survey.settings.memory_fraction
                && all.iter().all(|it| it.1 != settings)
            {
                all.push((conf, settings));
            }
        }
        all.retain(|_| self.job.has_caching_allocator());
        all
    }

    /// In bytes, and a whole number of MiB. `None` if a memory fraction is too small for any card.
    pub fn smallest_capacity(&self, settings: &Settings) -> Result<Option<u64>> {
        let roomy = self.run(vec![self.lane(settings, Card::ROOMY)])?[0];
        let mut enough = (self.job.overhead() + roomy.peak_footprint).div_ceil(MIB);
        if self.survey.has_limit || settings.memory_fraction.is_some() {
            let doubled: Vec<u64> =
                (0..=MAX_DOUBLINGS).map(|it| (enough << it).min(UNLIMITED / MIB)).collect();
            let Some(index) = self.first_fit(settings, &doubled)? else { return Ok(None) };
            enough = doubled[index];
        }
        self.smallest_below(settings, enough * MIB).map(Some)
    }

    /// The tried settings that need the smallest card, if it is below `capacity`.
    pub fn best_settings(&self, mut capacity: u64) -> Result<Option<(String, u64)>> {
        let (mut candidates, mut best) = (self.other_settings(), None);
        // A setting must save a hundredth of the card to be worth a change.
        let target = |capacity: u64| (capacity - capacity.div_ceil(100)) / MIB * MIB;
        while !candidates.is_empty() && target(capacity) >= self.least_capacity() {
            let card = self.job.card(target(capacity));
            let outcomes =
                self.run(candidates.iter().map(|it| self.lane(&it.1, card)).collect())?;
            let mut outcomes = outcomes.iter();
            candidates.retain(|_| outcomes.next().is_some_and(|it| it.failure.is_none()));
            if !candidates.is_empty() {
                let (conf, settings) = candidates.remove(0);
                capacity = self.smallest_below(&settings, target(capacity))?;
                best = Some((conf, capacity));
            }
        }
        Ok(best)
    }

    /// No smaller card holds the requested bytes.
    fn least_capacity(&self) -> u64 {
        self.job.overhead().saturating_add(self.survey.peak_requested)
    }

    /// The job is known to fit in `enough`.
    fn smallest_below(&self, settings: &Settings, enough: u64) -> Result<u64> {
        let width = (OPS_PER_ROUND / self.survey.ops.max(1)).clamp(MIN_WIDTH, MAX_WIDTH);
        let (from, to) = (self.least_capacity().min(enough) / MIB, enough / MIB);
        Ok(MIB * first_that_fits(from, to, width, |mebibytes| self.first_fit(settings, mebibytes))?)
    }

    fn first_fit(&self, settings: &Settings, mebibytes: &[u64]) -> Result<Option<usize>> {
        let lanes =
            mebibytes.iter().map(|it| self.lane(settings, self.job.card(it.saturating_mul(MIB))));
        Ok(self.run(lanes.collect())?.iter().position(|it| it.failure.is_none()))
    }
}
