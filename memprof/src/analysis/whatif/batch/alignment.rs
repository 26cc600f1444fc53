//! Pairs the requests of two runs of one job. Their number changes with the batch, and a whole
//! backward pass has one stack, so each turn is aligned as a weighted longest common subsequence.

use std::hash::BuildHasher as _;

use anyhow::{Result, ensure};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::growth::Growth;
use crate::analysis::whatif::tape::Tape;
use crate::analysis::whatif::turn::{Fate, Turn};
use crate::model::{Frame, Origin, StackId};

/// The weights of a pair whose sizes go as a power of the batch, and of any other.
const POWER_WEIGHT: u32 = 4;
const OTHER_WEIGHT: u32 = 1;
/// A pair's positions differ by at most this, plus a share of the turn and the difference in length.
const MIN_DRIFT: usize = 64;
const DRIFT_DIVISOR: usize = 32;
/// The drift is cut so that an alignment's table has at most this many cells.
const MAX_CELLS: usize = 1 << 26;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Item {
    /// What two requests must share to be a pair: the stack, the phase and the fate.
    pub key: u64,
    pub size: u64,
}

/// For each turn of `tape`, how each op grows. An op with no partner stays constant.
pub fn growth(tape: &Tape, batch: u64, other: &Tape, other_batch: u64) -> Result<Vec<Vec<Growth>>> {
    let (own_stacks, other_stacks) = (stack_hashes(tape), stack_hashes(other));
    let known: FxHashSet<_> = other_stacks.values().collect();
    ensure!(
        2 * own_stacks.values().filter(|it| known.contains(it)).count() >= own_stacks.len(),
        "the two recordings run different code. Give two runs of one job that differ only in the batch"
    );
    let (own_items, other_items) = (items(tape, &own_stacks), items(other, &other_stacks));
    let mut partners: FxHashMap<_, Vec<&[Item]>> = FxHashMap::default();
    for (turn, items) in other.survey.turns.iter().zip(&other_items) {
        partners.entry(kind(turn)).or_default().push(items);
    }
    let (mut counts, mut aligned) = (FxHashMap::<_, usize>::default(), FxHashMap::default());
    let mut all = Vec::new();
    for (turn, items) in tape.survey.turns.iter().zip(&own_items) {
        let (like, count) = (partners.get(&kind(turn)), counts.entry(kind(turn)).or_default());
        // The turn in the same place may be an epoch's short last batch, or be missing.
        let candidates = like.into_iter().flat_map(|it| [it.get(*count), it.get(1), it.last()]);
        let scored = candidates.flatten().map(|&partner| {
            let pairs = aligned.entry((&items[..], partner));
            pairs.or_insert_with(|| align(items, batch, partner, other_batch)).clone()
        });
        let best = scored.reduce(|best, it| if it.0 > best.0 { it } else { best });
        *count += 1;
        let mut growth = vec![Growth::Power(0); turn.ops.len()];
        for ((index, _), found) in turn.requests().zip(best.into_iter().flat_map(|it| it.1)) {
            growth[index] = found;
        }
        all.push(growth);
    }
    Ok(all)
}

fn kind(turn: &Turn) -> (bool, bool, bool) {
    (turn.step == 0, turn.backward.is_some(), turn.ends_step)
}

/// Ids differ between recordings, and the user may have edited the script to change the batch.
fn stack_hashes(tape: &Tape) -> FxHashMap<StackId, u64> {
    let stacks = &tape.job.view.ledger.stacks;
    let hash = |id| {
        let line = |frame: &Frame| frame.line.filter(|_| frame.origin() != Origin::User);
        let frames = stacks.frames(id).map(|it| (it.function.as_deref(), line(it)));
        (id, FxBuildHasher.hash_one(frames.collect::<Vec<_>>()))
    };
    tape.survey.model.stacks.keys().copied().map(hash).collect()
}

fn items(tape: &Tape, hashes: &FxHashMap<StackId, u64>) -> Vec<Vec<Item>> {
    let of_turn = |turn: &Turn| {
        let items = turn.requests().map(|(index, block)| {
            // A run's last turns have no next one, so all longer fates count as one.
            let fate = matches!(block.fate, Fate::InTurn(_))
                .then(|| (block.freed_at() == index + 1, turn.is_freed_by_backward(block)));
            let key = FxBuildHasher.hash_one((hashes.get(&block.at.stack), block.phase, fate));
            Item { key, size: block.size }
        });
        items.collect()
    };
    tape.survey.turns.iter().map(of_turn).collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Move {
    SkipOwn,
    SkipOther,
    Pair,
}

/// The alignment's weight, and how each of `own` grows.
pub fn align(own: &[Item], batch: u64, other: &[Item], other_batch: u64) -> (u32, Vec<Growth>) {
    let weight = |own: Item, other: Item| match own.key == other.key {
        false => 0,
        true if Growth::power((own.size, batch), (other.size, other_batch)).is_some() => {
            POWER_WEIGHT
        }
        true => OTHER_WEIGHT,
    };
    let drift = MIN_DRIFT + own.len() / DRIFT_DIVISOR + own.len().abs_diff(other.len());
    let drift = drift.min(MAX_CELLS / (2 * own.len() + 1));
    let band = |row: usize| {
        let middle = row * other.len() / own.len();
        middle.saturating_sub(drift)..(middle + drift + 1).min(other.len())
    };
    // `best[column]` is the weight of the rows so far with the first `column` of `other`.
    let (mut best, mut moves, mut filled) = (vec![0; other.len() + 1], Vec::new(), 0);
    for (row, &item) in own.iter().enumerate() {
        let band = band(row);
        let edge = best[filled];
        best[filled..=band.end].fill(edge);
        filled = band.end;
        let mut diagonal = best[band.start];
        let cells = band.map(|column| {
            let gain = weight(item, other[column]);
            let paired = if gain > 0 { diagonal + gain } else { 0 };
            let (up, left) = (best[column + 1], best[column]);
            (diagonal, best[column + 1]) = (up, paired.max(up).max(left));
            match best[column + 1] {
                chosen if gain > 0 && chosen == paired => Move::Pair,
                chosen if chosen == up => Move::SkipOwn,
                _ => Move::SkipOther,
            }
        });
        moves.push(cells.collect::<Vec<_>>());
    }
    let mut growth = vec![Growth::Power(0); own.len()];
    let (mut rows, mut columns) = (own.len(), other.len());
    while rows > 0 && columns > 0 {
        let band = band(rows - 1);
        columns = columns.min(band.end);
        match columns.checked_sub(band.start + 1).map_or(Move::SkipOwn, |it| moves[rows - 1][it]) {
            Move::SkipOwn => rows -= 1,
            Move::SkipOther => columns -= 1,
            Move::Pair => {
                (rows, columns) = (rows - 1, columns - 1);
                growth[rows] =
                    Growth::between((own[rows].size, batch), (other[columns].size, other_batch));
            }
        }
    }
    (best[filled], growth)
}
