//! The largest batch that fits: learns how each request grows, and replays other sizes.

pub(super) mod alignment;
pub(super) mod growth;

use anyhow::Result;
use rustc_hash::FxHashMap;

use self::growth::Growth;
use super::allocator::Settings;
use super::job::Card;
use super::lane::Outcome;
use super::search::first_that_fits;
use super::sizing::{Sizer, Sizing};
use super::tape::Tape;
use super::turn::{Allocation, Op, Turn};
use crate::ledger::Phase;
use crate::model::total;

pub(super) const MAX_BATCH: u64 = 1 << 40;
/// How many ops one round of the search may replay.
const OPS_PER_ROUND: u64 = 8_000_000;
const MIN_WIDTH: u64 = 16;
const MAX_WIDTH: u64 = 512;
/// Smaller batches are tried down to this share of the largest, since some of them may fail.
const MIN_SCANNED_SHARE: f64 = 0.9;

/// Reports how many replays of about how many are done.
pub type Progress<'a> = dyn Fn(u64, u64) + 'a;

/// A run's first turns, which can be replayed at any batch.
pub(super) struct Scalable<'a> {
    tape: &'a Tape<'a>,
    batch: u64,
    /// For each turn, how each op's size grows.
    growth: Vec<Vec<Growth>>,
}

pub(super) struct LargestBatch {
    /// 0 if not even a batch of 1 fits.
    pub size: u64,
    pub outcome: Option<Outcome>,
    /// Smaller batches that fail, because their blocks fall into the segments in another way.
    pub failing: Vec<u64>,
}

impl<'a> Scalable<'a> {
    /// Guesses from each block's phase and lifetime.
    pub fn from_one_run(tape: &'a Tape<'a>, batch: u64) -> Self {
        let model = &tape.survey.model;
        let sizer = Sizer::new(&tape.job.view.ledger.stacks, model);
        // A script may make one batch before its loop, and use it at every step.
        let is_fixed_input = |block: &Allocation| {
            let tensor = model.tensor(block.id).filter(|it| it.role.is_none());
            let first = tensor.and_then(|it| it.shape.as_ref()?.first());
            block.phase == Phase::Setup && first == Some(&batch)
        };
        let growth = |turn: &Turn| {
            let of_op = |(op, sizing): (&Op, Sizing)| match op.request() {
                Some(block) if sizing == Sizing::PerSample || is_fixed_input(block) => {
                    if block.size.is_multiple_of(batch) {
                        Growth::Power(1)
                    } else {
                        Growth::Power(0)
                    }
                }
                _ => Growth::Power(0),
            };
            turn.ops.iter().zip(sizer.sizings(turn)).map(of_op).collect()
        };
        Self::new(tape, batch, tape.survey.turns.iter().map(growth).collect())
    }

    /// Pairs the blocks of `tape` with those of a run with a smaller batch.
    pub fn from_two_runs(
        tape: &'a Tape<'a>,
        batch: u64,
        other: &Tape,
        other_batch: u64,
    ) -> Result<Self> {
        Ok(Self::new(tape, batch, alignment::growth(tape, batch, other, other_batch)?))
    }

    fn new(tape: &'a Tape<'a>, batch: u64, mut growth: Vec<Vec<Growth>>) -> Self {
        for (turn, growth) in tape.survey.turns.iter().zip(&mut growth) {
            for index in (0..growth.len()).filter(|&it| turn.is_scratch_buffer(it)) {
                growth[index..][..2].copy_from_slice(&[Growth::Scratch, Growth::Power(0)]);
            }
        }
        Self { tape, batch, growth }
    }

    /// Whether more of the requests grow with the batch than shrink.
    pub fn grows(&self) -> bool {
        self.bytes(|it, _| it.is_rising()) > self.bytes(|it, _| it == Growth::Irregular(0.0))
    }

    /// The share of the changing requests' bytes that follow no power of the batch.
    pub fn irregular_share(&self) -> f64 {
        let irregular = self.bytes(|it, size| it.is_irregular(size, self.batch));
        let changing = self.bytes(|it, _| it.is_rising() || it == Growth::Irregular(0.0));
        irregular as f64 / changing.max(1) as f64
    }

    /// The sum of the requests whose growth and size pass `test`.
    fn bytes(&self, test: impl Fn(Growth, u64) -> bool) -> u64 {
        let ops = self.turns().flat_map(|(turn, growth)| turn.ops.iter().zip(growth));
        total(
            ops.filter_map(|(op, &growth)| Some(op.request()?.size).filter(|&it| test(growth, it))),
        )
    }

    pub fn largest(
        &self,
        settings: &Settings,
        card: Card,
        progress: &Progress,
    ) -> Result<LargestBatch> {
        // No allocator fits a batch whose requests alone exceed the room.
        let (mut bound, mut too_large) = (0, MAX_BATCH);
        while bound + 1 < too_large {
            let middle = (2 * bound + 1).min(bound.midpoint(too_large)).max(bound + 1);
            *if self.requested_peak(middle) <= card.room { &mut bound } else { &mut too_large } =
                middle;
        }
        let ops = total(self.turns().map(|it| it.0.ops.len() as u64));
        let width = (OPS_PER_ROUND / ops.max(1)).clamp(MIN_WIDTH, MAX_WIDTH);
        let mut replays = 0;
        let mut fits = |batch: u64| {
            replays += 1;
            progress(replays, replays.max(2 * width));
            self.replay(batch, settings, card).failure.is_none()
        };
        let size = first_that_fits(bound, 0, width, |all| Ok(all.iter().position(|&it| fits(it))))?;
        let lowest = ((size as f64 * MIN_SCANNED_SHARE) as u64).max(1);
        let stride = size.saturating_sub(lowest).div_ceil(width / 2).max(1);
        let failing = (lowest..size).step_by(stride as usize).filter(|&it| !fits(it)).collect();
        let outcome = (size > 0).then(|| self.replay(size, settings, card));
        Ok(LargestBatch { size, outcome, failing })
    }

    fn turns(&self) -> impl Iterator<Item = (&Turn, &[Growth])> {
        self.tape.survey.turns.iter().zip(self.growth.iter().map(Vec::as_slice))
    }

    fn ops_at(&self, batch: u64) -> impl Iterator<Item = (u32, Op)> {
        self.turns().flat_map(move |(turn, growth)| {
            turn.ops.iter().zip(growth).map(move |(op, growth)| {
                (turn.step, op.resized(|block| growth.size_at(block.size, self.batch, batch)))
            })
        })
    }

    fn replay(&self, batch: u64, settings: &Settings, card: Card) -> Outcome {
        let mut lane = self.tape.lane(settings, card);
        self.ops_at(batch).any(|(step, op)| {
            lane.apply(step, &op);
            lane.has_ended()
        });
        lane.outcome()
    }

    fn requested_peak(&self, batch: u64) -> u64 {
        let (mut live, mut bytes, mut peak) = (FxHashMap::default(), 0_u128, 0);
        for (_, op) in self.ops_at(batch) {
            match op {
                Op::Alloc(block) => {
                    live.insert(block.id, block.size);
                    bytes += u128::from(block.size);
                    peak = bytes.max(peak);
                }
                Op::Free(id) => bytes -= u128::from(live.remove(&id).unwrap_or(0)),
                _ => {}
            }
        }
        peak.try_into().unwrap_or(u64::MAX)
    }
}
