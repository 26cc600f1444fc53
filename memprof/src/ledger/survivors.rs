//! What one line, reached by one call path, still holds at each turn of the loops around it.

use super::change_context::ChangeContext;
use super::jump::Jump;
use super::loops::{Tick, Work};
use super::trend::Trend;
use crate::model::StackId;

/// Programs nest fewer loops than this. The innermost are the ones to drop.
const MAX_LOOPS: usize = 6;

#[derive(Debug, Default)]
pub(crate) struct Survivors {
    /// The stack of the first block.
    pub stack: StackId,
    pub bytes: u64,
    pub blocks: u64,
    pub last_tick: Tick,
    /// In how many optimizer steps the line has allocated.
    pub steps: u32,
    last_step: Option<u32>,
    pub is_evaluation: bool,
    /// When the last block went, and whether by a backward pass, which had a use for it.
    pub freed_at: Tick,
    pub was_freed_by_backward: bool,
    /// Outermost first. The first stands for the program, which has one turn for each thread.
    pub loops: Vec<LoopTurns>,
}

#[derive(Clone, Debug)]
pub(crate) struct LoopTurns {
    pub jump: Jump,
    /// The live bytes at the start of each turn, against [`Tick`]s.
    pub trend: Trend,
    pub turns: u64,
    /// When the last turn began.
    pub last_tick: Tick,
    /// How many turns began with more live blocks than any before, and the last that did.
    pub block_rises: u64,
    pub last_block_rise: u64,
    pub max_blocks: u64,
    /// The live blocks as the first turn began, which are from before a checkpoint.
    pub first_blocks: u64,
    /// How many turns had each kind of work.
    pub turns_with: Work,
    work: Work,
}

impl Survivors {
    pub(super) fn new(stack: StackId) -> Self {
        Self { stack, ..Self::default() }
    }

    pub fn first_tick(&self) -> Option<Tick> {
        Some(self.loops.first()?.trend.points().first()?.at.clock)
    }

    /// Call this before the new block is counted.
    pub(super) fn before_allocation(&mut self, at: &ChangeContext) {
        let step = at.training.step;
        self.steps += u32::from(self.last_step.replace(step) != Some(step));
        self.is_evaluation = at.training.is_evaluating();
        let since = std::mem::replace(&mut self.last_tick, at.loops.tick);
        if self.loops.is_empty() {
            self.loops = vec![LoopTurns::new(at, self.blocks)];
            return self.loops[0].begin_turn(at, self.bytes, self.blocks);
        }
        let Some(jump) = at.loops.outermost_since(since) else { return };
        let position = self.loops.binary_search_by_key(&jump, |it| it.jump).unwrap_or_else(|gap| {
            // Each turn of an outer loop has been one of this loop too.
            if gap < MAX_LOOPS {
                self.loops.truncate(MAX_LOOPS - 1);
                self.loops.reserve_exact(1);
                self.loops.insert(gap, LoopTurns { jump, ..self.loops[gap - 1].clone() });
            }
            gap
        });
        for turns in &mut self.loops[position..] {
            turns.begin_turn(at, self.bytes, self.blocks);
        }
    }

    pub(super) fn add(&mut self, size: u64) {
        (self.bytes, self.blocks) = (self.bytes.saturating_add(size), self.blocks + 1);
    }

    pub(super) fn remove(&mut self, at: &ChangeContext, size: u64) {
        (self.bytes, self.blocks) =
            (self.bytes.saturating_sub(size), self.blocks.saturating_sub(1));
        (self.freed_at, self.was_freed_by_backward) = (at.loops.tick, at.loops.is_in_backward);
    }

    pub(super) fn restart(&mut self) {
        *self = Self { bytes: self.bytes, blocks: self.blocks, ..Self::new(self.stack) };
    }
}

impl LoopTurns {
    fn new(at: &ChangeContext, blocks: u64) -> Self {
        let (trend, turns, last_tick, block_rises, last_block_rise, turns_with) = <_>::default();
        Self {
            jump: Jump::OUTERMOST,
            trend,
            turns,
            last_tick,
            block_rises,
            last_block_rise,
            max_blocks: blocks,
            first_blocks: blocks,
            turns_with,
            work: at.loops.work,
        }
    }

    fn begin_turn(&mut self, at: &ChangeContext, bytes: u64, blocks: u64) {
        self.trend.record(at.progress(at.loops.tick), bytes, bytes);
        (self.turns, self.last_tick) = (self.turns + 1, at.loops.tick);
        if blocks > self.max_blocks {
            (self.max_blocks, self.last_block_rise) = (blocks, self.turns);
            self.block_rises += 1;
        }
        let (now, before) = (at.loops.work, std::mem::replace(&mut self.work, at.loops.work));
        self.turns_with.calls += u64::from(now.calls > before.calls);
        self.turns_with.backwards += u64::from(now.backwards > before.backwards);
        self.turns_with.first_calls += u64::from(now.first_calls > before.first_calls);
        self.turns_with.loads += u64::from(now.loads > before.loads);
    }
}
