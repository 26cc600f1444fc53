//! One replay: a model allocator on one card, fed one stream of ops.

use rustc_hash::FxHashMap;

use super::allocator::{CachingAllocator, SegmentOrder, Settings, Shortfall, Slot};
use super::job::Card;
use super::turn::{Allocation, BlockId, Op, Origin};
use crate::model::Extension;

/// What a replay knows of the recorded job besides its ops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Rules {
    pub order: SegmentOrder,
    /// The recorded device's size, which scales a recorded limit to another card.
    pub device_bytes: Option<u64>,
    /// The limit that the recorded settings gave, which other settings replace.
    pub configured_limit: Option<u64>,
    /// The refused request that ended the job. The trace shows nothing of what would follow it.
    pub fatal: Option<BlockId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Outcome {
    pub peak_allocated: u64,
    pub peak_reserved: u64,
    /// The peak of the pool and the libraries together.
    pub peak_footprint: u64,
    pub retries: u64,
    pub failure: Option<Failure>,
    /// A request was granted that the job had been refused, and had done without.
    pub has_diverged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Failure {
    pub at: Origin,
    pub step: u32,
    /// `None` for a library's call.
    pub block: Option<BlockId>,
    pub requested: u64,
    pub shortfall: u64,
    /// The size that the pool would have had to reach.
    pub wanted: u64,
    pub allocated: u64,
    pub reserved: u64,
}

#[derive(Clone)]
pub(super) struct Lane {
    pub allocator: CachingAllocator,
    card: Card,
    rules: Rules,
    live: FxHashMap<BlockId, Slot>,
    libraries: u64,
    outcome: Outcome,
    has_ended: bool,
}

impl Lane {
    pub fn new(settings: Settings, card: Card, rules: Rules) -> Self {
        Self {
            allocator: CachingAllocator::new(settings, rules.order, card.device_bytes, card.room),
            card,
            rules,
            live: FxHashMap::default(),
            libraries: 0,
            outcome: Outcome::default(),
            has_ended: false,
        }
    }

    /// Whether the job has failed, or has reached the request that ended its trace.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn has_diverged(&self) -> bool {
        self.outcome.has_diverged
    }

    pub fn outcome(&self) -> Outcome {
        let CachingAllocator { peak_allocated, peak_reserved, retries, .. } = self.allocator;
        Outcome { peak_allocated, peak_reserved, retries, ..self.outcome }
    }

    pub fn run(&mut self, step: u32, ops: &[Op]) {
        for op in ops {
            if self.has_ended {
                return;
            }
            self.apply(step, op);
        }
    }

    pub fn apply(&mut self, step: u32, op: &Op) {
        match op {
            Op::Alloc(block) => match self.allocator.allocate(block.placement()) {
                Ok(slot) => self.live.insert(block.id, slot).into_iter().for_each(|replaced| {
                    self.allocator.free(replaced);
                }),
                Err(shortfall) => self.fail(step, block, shortfall),
            },
            // An edit may have freed the block earlier.
            Op::Free(id) => {
                return self.live.remove(id).into_iter().for_each(|it| self.allocator.free(it));
            }
            Op::Refused(block) => {
                let is_fatal = self.rules.fatal == Some(block.id);
                match self.allocator.allocate(block.placement()) {
                    Ok(slot) => {
                        self.allocator.free(slot);
                        self.outcome.has_diverged |= !is_fatal;
                    }
                    Err(shortfall) if is_fatal => self.fail(step, block, shortfall),
                    Err(_) => {}
                }
                self.has_ended |= is_fatal;
            }
            Op::EmptyCache => self.allocator.empty_cache(),
            Op::Settings(conf) => {
                if let Ok(settings) = self.allocator.settings.updated(conf) {
                    self.allocator.settings = settings;
                }
            }
            Op::Limit(Extension::NO_LIMIT) => self.allocator.limit = None,
            &Op::Limit(bytes) if self.rules.configured_limit.take() == Some(bytes) => {}
            Op::Limit(bytes) => {
                let recorded = self.rules.device_bytes.unwrap_or(self.card.device_bytes).max(1);
                let scaled = u128::from(*bytes) * u128::from(self.card.device_bytes.max(1))
                    / u128::from(recorded);
                self.allocator.limit = u64::try_from(scaled).ok();
            }
            &Op::Libraries { total, at } => self.set_libraries(step, total, at),
        }
        let footprint = self.allocator.reserved + self.libraries;
        self.outcome.peak_footprint = self.outcome.peak_footprint.max(footprint);
    }

    /// A library cannot make the pool give back its cache.
    fn set_libraries(&mut self, step: u32, total: u64, at: Origin) {
        let shortfall = (self.allocator.reserved + total).saturating_sub(self.card.room);
        if shortfall > 0 && total > self.libraries {
            return self.end(step, at, None, total - self.libraries, shortfall);
        }
        (self.libraries, self.allocator.room) = (total, self.card.room.saturating_sub(total));
    }

    fn fail(&mut self, step: u32, block: &Allocation, Shortfall(shortfall): Shortfall) {
        self.end(step, block.at, Some(block.id), block.size, shortfall);
    }

    fn end(&mut self, step: u32, at: Origin, block: Option<u64>, requested: u64, shortfall: u64) {
        let CachingAllocator { allocated, reserved, refused_total: wanted, .. } = self.allocator;
        self.outcome.failure =
            Some(Failure { at, step, block, requested, shortfall, wanted, allocated, reserved });
        self.has_ended = true;
    }
}
