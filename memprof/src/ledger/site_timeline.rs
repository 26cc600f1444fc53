//! What the largest sites held over time: at the fullest moment of each stretch, so that they add up.

use crate::model::Nanos;

const MOST_MOMENTS: usize = 512;
const FINEST_SHIFT: u32 = 18;

#[derive(Clone, Debug)]
pub struct SiteSnapshot {
    pub time: Nanos,
    pub total: u64,
    /// By the number of the site's holding.
    pub sites: Vec<(u32, u64)>,
}

#[derive(Debug, Default)]
pub(super) struct SiteTimeline {
    pub moments: Vec<SiteSnapshot>,
    doublings: u32,
    /// The last change: when it was, and whether it was an allocation.
    last: Option<(Nanos, bool)>,
}

impl SiteTimeline {
    /// Call it before each change. `sites` is asked only at a local peak or before a pause.
    pub fn before_change(
        &mut self,
        time: Nanos,
        is_rising: bool,
        total: u64,
        sites: impl FnOnce() -> Vec<(u32, u64)>,
    ) {
        let Some((then, was_rising)) = self.last.replace((time, is_rising)) else { return };
        let gap = self.stretch(time).saturating_sub(self.stretch(then));
        let known = self
            .moments
            .last()
            .filter(|it| self.stretch(it.time) >= self.stretch(then))
            .map(|it| it.total);
        let is_peak =
            was_rising && (!is_rising || gap > 0) && known.is_none_or(|known| total > known);
        if is_peak || gap > 1 {
            // What stands during a pause must not hide the peak before it.
            let time = if is_peak {
                then
            } else {
                then.saturating_add(1 << (FINEST_SHIFT + self.doublings))
            };
            self.push(SiteSnapshot { time, total, sites: sites() });
        }
        while self.moments.len() > MOST_MOMENTS {
            self.doublings += 1;
            std::mem::take(&mut self.moments).into_iter().for_each(|moment| self.push(moment));
        }
    }

    pub fn last_change(&self) -> Option<Nanos> {
        self.last.map(|(time, _)| time)
    }

    fn stretch(&self, time: Nanos) -> u64 {
        time >> (FINEST_SHIFT + self.doublings)
    }

    fn push(&mut self, moment: SiteSnapshot) {
        match self.moments.last().filter(|it| self.stretch(it.time) >= self.stretch(moment.time)) {
            Some(last) if last.total >= moment.total => {}
            Some(_) => {
                self.moments.pop();
                self.moments.push(moment);
            }
            None => self.moments.push(moment),
        }
    }
}
