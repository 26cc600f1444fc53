//! Finds the lines whose blocks pile up from one turn of a loop to the next.

use crate::analysis::device_view::{BlockSet, DeviceView};
use crate::analysis::findings::growth::{self, Growth, MAX_PAUSE_FACTOR};
use crate::analysis::findings::growth_rate::TurnUnit;
use crate::analysis::holder_name::{container, holder_name, holder_of_site};
use crate::analysis::source_line;
use crate::ledger::{AllocationSite, Jump, LoopTurns, Stacks, Survivors, TrendPoint};
use crate::model::{HeapHolder, total};

/// A loop that keeps its last result and its best one has two survivors, so a leak needs three.
const MIN_TURNS: u64 = 3;
/// A loop that calls no model may be setting up buffers, unless it has this many turns or makes
/// this many allocations.
const MIN_IDLE_TURNS: u64 = 24;
const MIN_IDLE_ALLOCATIONS: u64 = 100;
/// A job that makes more allocations than this after it has freed the blocks has worked on.
const MAX_PARTING_ALLOCATIONS: u64 = 16;
/// A release is a fall to an eighth, from at least an eighth of the growth.
const MAX_RELEASE_DIVISOR: u64 = 8;
/// A line that runs a few times on its way through one statement is not in an inner loop.
const MIN_INNER_TURNS: u64 = 4;

/// One line, on one call path, whose live bytes grow with a loop's turns.
pub struct Surviving<'a> {
    pub set: BlockSet<'a>,
    pub line: &'a Survivors,
    pub site: &'a AllocationSite,
    pub turns: &'a LoopTurns,
    pub growth: Growth,
    pub unit: TurnUnit,
    /// How many of `unit` the growth spans.
    pub count: f64,
    /// The blocks get larger and not more, as when a tensor is joined onto.
    pub is_joined: bool,
    pub is_loading: bool,
    /// The blocks also outlive a whole inner loop.
    pub outlives_inner_loop: bool,
    /// The loop has ended, and the job has gone on to other work.
    pub has_ended: bool,
    pub was_freed: bool,
    /// The line has piled up blocks before, and the job has let go of them.
    pub was_released_before: bool,
}

pub fn find<'a>(view: &DeviceView<'a>) -> Vec<Surviving<'a>> {
    let of_set = |set: BlockSet<'a>| {
        set.attribution.survivors().iter().filter_map(move |line| Surviving::of(view, set, line))
    };
    let mut all: Vec<_> = view.block_sets().into_iter().flat_map(of_set).collect();
    // When inputs get longer, many lines' blocks get larger. That is no leak.
    let is_alone = all.iter().filter(|it| it.is_joined).count() == 1;
    all.retain(|it| {
        let text = source_line::of(&view.ledger.stacks, it.line.stack);
        let joins = source_line::joins(text) && (is_alone || source_line::may_feed_itself(text));
        !it.is_joined || joins || text.is_empty() && is_alone
    });
    all
}

impl<'a> Surviving<'a> {
    fn of(view: &DeviceView<'a>, set: BlockSet<'a>, line: &'a Survivors) -> Option<Self> {
        let (stacks, loops) = (&view.ledger.stacks, &view.process.loops);
        let (depth, growth) = growing_loop(line)?;
        let (turns, stack) = (&line.loops[depth], stacks.stack(line.stack));
        let was_freed = line.bytes < growth.base + growth.bytes / 2;
        let is_joined = turns.last_block_rise <= turns.turns - turns.turns.div_ceil(3);
        let is_released = was_freed
            && (line.was_freed_by_backward
                || view.process.end().is_none()
                    && !view.has_run_out()
                    && !view.ledger.is_imported()
                || view.has_run_out() && held_at_oom(view, &stack.site) < Some(growth.bytes / 2)
                || loops.tick - line.freed_at > MAX_PARTING_ALLOCATIONS
                || line.loops[..depth].iter().any(|outer| has_fallen(outer, growth.bytes)));
        let is_loading = stack.is_loading || is_constructing(stacks, line, turns.jump);
        if is_released || !is_work(view, turns, is_loading) || is_for_parameters(view, line, turns)
        {
            return None;
        }
        let (unit, count) = unit_and_count(line, turns, &growth, stack.is_loading, is_joined);
        let span = (line.last_tick - turns.trend.points()[0].at.clock) as f64;
        let max_pause = (span * MAX_PAUSE_FACTOR / turns.turns as f64).max(span / 4.0);
        let steps_since = view.process.training.step.saturating_sub(growth.to.at.step);
        let is_in_last_steps = unit == TurnUnit::Step && steps_since <= growth.steps() / 4;
        let has_next_loop = set.attribution.survivors().iter().any(|later| {
            later.first_tick() > Some(line.last_tick)
                && later.loops.iter().any(|it| it.turns_with.calls >= MIN_TURNS)
        });
        let innermost = line.loops.iter().map(|it| it.turns).max().unwrap_or(0);
        Some(Self {
            set,
            line,
            site: &stack.site,
            turns,
            growth,
            unit,
            count,
            is_joined,
            is_loading: stack.is_loading,
            outlives_inner_loop: innermost >= MIN_INNER_TURNS * turns.turns,
            has_ended: !is_in_last_steps
                && ((loops.tick - line.last_tick) as f64 > max_pause || has_next_loop),
            was_freed,
            was_released_before: turns.trend.points().array_windows().any(|[before, it]| {
                before.floor >= growth.bytes / MAX_RELEASE_DIVISOR
                    && it.floor < before.floor / MAX_RELEASE_DIVISOR
            }),
        })
    }

    /// Whether the blocks are a framework's, and not a library's own.
    pub fn is_tensor(&self, view: &DeviceView) -> bool {
        std::ptr::eq(self.set.attribution, &view.account.pool.tensors)
    }

    pub fn bytes_per_turn(&self) -> f64 {
        self.growth.fitted_bytes / self.count
    }

    /// What the line held when it last ran.
    pub fn held(&self) -> u64 {
        self.line.bytes.max(self.growth.to.floor)
    }
}

/// The outermost loop across whose turns the line grows, and its index. What an inner loop piles up
/// is no leak if an outer one releases it.
fn growing_loop(line: &Survivors) -> Option<(usize, Growth)> {
    for (depth, turns) in line.loops.iter().enumerate() {
        let points = turns.trend.points();
        let (Some(&last), MIN_TURNS..) = (points.last(), turns.turns) else { continue };
        // Jumps that only the first turns take look like an outer loop that never turns again.
        let usual = (turns.last_tick - points[0].at.clock) as f64 / (turns.turns - 1) as f64;
        if (line.last_tick - turns.last_tick) as f64 > MAX_PAUSE_FACTOR * usual {
            continue;
        }
        let growth = if turns.turns == MIN_TURNS {
            // The survivors of the last turn are the evidence that a fourth start would give.
            let end = TrendPoint { floor: line.bytes, index: last.index + 1, ..last };
            let fitted_bytes = last.floor.saturating_sub(points[0].floor) as f64;
            let growth = growth::of_turns(&[points, &[end]].concat());
            // A model that is still being replaced has one more set of blocks only at the end.
            let has_more = turns.block_rises + 1 == MIN_TURNS && line.blocks > turns.max_blocks;
            let growth = growth.filter(|_| has_more || line.blocks <= turns.max_blocks);
            growth.map(|it| Growth { from: points[0], to: last, fitted_bytes, ..it })
        } else {
            growth::of_turns(points)
        };
        if growth.is_some() || points[..points.len() - 1].iter().any(|it| it.floor >= last.floor) {
            return Some((depth, growth?));
        }
    }
    None
}

/// `None` if the site was not among the largest at the last OOM.
fn held_at_oom(view: &DeviceView, site: &AllocationSite) -> Option<u64> {
    let oom = view.process.incidents.kept.last()?;
    oom.tensors.iter().chain(&oom.libraries).find(|it| it.0 == *site).map(|it| it.1)
}

/// Whether a later turn of the loop began with little of what an inner loop piles up.
fn has_fallen(outer: &LoopTurns, bytes: u64) -> bool {
    let points = outer.trend.points();
    points.len() > 1 && points[points.len() - 1].floor < bytes / 10 && outer.turns_with.calls > 0
}

/// Gradients and an optimizer's state grow as layers are unfrozen, but only to the parameters' size.
fn is_for_parameters(view: &DeviceView, line: &Survivors, turns: &LoopTurns) -> bool {
    let (stacks, stack) = (&view.ledger.stacks, view.ledger.stacks.stack(line.stack));
    let mut files = stacks.frames(line.stack).filter_map(|it| it.file.as_deref());
    let is_own = |it: &HeapHolder| {
        let name = holder_name(&it.path);
        it.model.is_some() || container(view, &name).is_some_and(|it| it.ends_with(".state"))
    };
    let all = view.account.pool.tensors.survivors().iter();
    let parameters =
        || total(all.filter(|it| stacks.stack(it.stack).is_loading).map(|it| it.bytes));
    (stack.stack.in_backward || files.any(|it| it.contains("/optim/")))
        && 2 * turns.turns_with.loads < turns.turns
        && holder_of_site(view, &stack.site)
            .map_or_else(|| line.bytes <= parameters(), |it| is_own(it) && it.graph_bytes == 0)
}

/// Whether the loop is inside a constructor.
fn is_constructing(stacks: &Stacks, line: &Survivors, jump: Jump) -> bool {
    let frames = stacks.stack(line.stack).stack.frames.iter().rev();
    let mut around = frames.take(usize::from(jump.depth) + 1).filter_map(|&id| stacks.frame(id));
    around.any(|it| it.function.as_deref() == Some("__init__"))
}

/// Whether the loop repeats work, and is neither setup nor one pass through a model's layers.
fn is_work(view: &DeviceView, turns: &LoopTurns, is_loading: bool) -> bool {
    let (with, loops) = (turns.turns_with, &view.process.loops);
    let is_usual = |count: u64| 2 * count >= turns.turns;
    if is_usual(with.calls) {
        let is_ensemble = loops.models_called_since(turns.last_tick) as u64 >= turns.turns;
        return !is_usual(with.first_calls) || is_usual(with.loads) && !is_ensemble;
    }
    let allocations = turns.last_tick - turns.trend.points()[0].at.clock;
    let is_long = turns.turns >= MIN_IDLE_TURNS || allocations >= MIN_IDLE_ALLOCATIONS;
    // A loop with some calls may pass its line many times in each turn.
    let is_main = with.calls >= MIN_TURNS || 2 * allocations >= loops.tick || !loops.has_calls();
    is_long && is_main && (!is_loading || with.calls >= MIN_TURNS)
}

fn unit_and_count(
    line: &Survivors,
    turns: &LoopTurns,
    growth: &Growth,
    is_loading: bool,
    is_joined: bool,
) -> (TurnUnit, f64) {
    let (steps, mut count) = (f64::from(growth.steps()), growth.turns() as f64);
    // A trial builds its model, and an evaluation has its own place in an epoch.
    let is_trial = is_loading || 2 * turns.turns_with.loads >= turns.turns;
    let is_in_each_step =
        2.0 * f64::from(line.steps) >= steps && !(is_trial && steps > 2.0 * count);
    if steps >= (MIN_TURNS - 1) as f64 && (is_in_each_step || !is_trial) {
        let is_epoch = !is_in_each_step && line.is_evaluation;
        return if is_epoch { (TurnUnit::Epoch, count) } else { (TurnUnit::Step, steps) };
    }
    if turns.jump.is_within_a_line() && !is_joined {
        count *= turns.block_rises as f64 / (turns.turns - 1) as f64;
    }
    let passes = f64::from(growth.to.at.passes.saturating_sub(growth.from.at.passes));
    let unit = match turns.jump {
        _ if (passes - count).abs() <= 1.0 && passes > 0.0 => TurnUnit::Pass,
        Jump::REPEAT => TurnUnit::Allocation,
        _ => TurnUnit::Turn,
    };
    (unit, count.max(1.0))
}
