//! Replays the recorded settings, and compares the pool's totals with the recorded ones at each op.

use super::allocator::{SegmentOrder, Settings};
use super::job::{Card, Job, UNLIMITED};
use super::lane::{Lane, Rules};
use super::turn::Op;
use super::turn_builder::Evidence;
use crate::model::torch_release;

/// The last PyTorch that is known to break ties by address, and the first that is known not to.
const LAST_BY_ADDRESS: (u32, u32) = (2, 11);
const FIRST_BY_AGE: (u32, u32) = (2, 16);

pub(super) struct SelfCheck {
    /// The replays that agree so far, one for each order of segments that the version allows.
    lanes: Vec<(SegmentOrder, Lane)>,
    likeliest_order: SegmentOrder,
    /// How many requests agreed.
    pub agreed: u64,
}

impl SelfCheck {
    pub fn new(job: &Job, settings: &Settings) -> Self {
        let version = job.view.process.allocator_config.version.as_deref();
        let orders: &[_] = match version.and_then(torch_release) {
            Some(version) if version <= LAST_BY_ADDRESS => &[SegmentOrder::LowestAddress],
            Some(version) if version >= FIRST_BY_AGE => &[SegmentOrder::Oldest],
            _ => &[SegmentOrder::Oldest, SegmentOrder::LowestAddress],
        };
        let card = Card { room: UNLIMITED, ..job.own_card() };
        let lane = |&order: &SegmentOrder| {
            let rules = Rules { order, device_bytes: None, configured_limit: None, fatal: None };
            (order, Lane::new(settings.clone(), card, rules))
        };
        Self { lanes: orders.iter().map(lane).collect(), likeliest_order: orders[0], agreed: 0 }
    }

    pub fn has_passed(&self) -> bool {
        !self.lanes.is_empty()
    }

    pub fn order(&self) -> SegmentOrder {
        self.lanes.first().map_or(self.likeliest_order, |it| it.0)
    }

    /// The pool's size that the driver last refused.
    pub fn refused_total(&self) -> Option<u64> {
        self.lanes.first().map(|it| it.1.allocator.refused_total)
    }

    pub fn on_op(&mut self, op: &Op, evidence: Evidence) {
        self.lanes.retain_mut(|(_, lane)| {
            // The recording says when the driver refused, whatever other processes held.
            lane.allocator.refusals = evidence.refusals;
            lane.apply(0, op);
            let allocator = &lane.allocator;
            let totals = (allocator.allocated, allocator.reserved);
            evidence.totals.is_none_or(|it| (it.allocated, it.reserved) == totals)
                && !lane.has_ended()
                && !lane.has_diverged()
        });
        self.agreed += u64::from(self.has_passed() && op.request().is_some());
    }
}
