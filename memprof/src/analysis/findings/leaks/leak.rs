//! One leak: all the lines whose blocks one holder keeps.

use std::cmp::Reverse;

use super::surviving::Surviving;
use crate::analysis::device_view::DeviceView;
use crate::analysis::findings::growth_rate::TurnUnit;
use crate::analysis::holder_name::{holder_name, holder_of_site, variable};
use crate::analysis::source_line;
use crate::model::{HeapHolder, KeptBy, Origin, total};

/// A model returns fewer tensors than this, unless it returns one for each layer.
const MIN_GRAPH_BLOCKS: u64 = 4;

pub struct Leak<'a> {
    /// Never empty. Those that build a model come first, and then the largest.
    pub lines: Vec<Surviving<'a>>,
    pub holder: Option<&'a HeapHolder>,
    pub bytes: u64,
    /// Each turn leaves many of a model's blocks, as a graph does.
    has_activations: bool,
}

impl<'a> Leak<'a> {
    pub fn group(view: &DeviceView<'a>, mut lines: Vec<Surviving<'a>>) -> Vec<Self> {
        let holder_of =
            |it: &Surviving| holder_of_site(view, it.site).filter(|_| it.is_tensor(view));
        lines.sort_by_key(|it| (holder_of(it).is_none(), Reverse(it.growth.bytes)));
        let mut leaks: Vec<Self> = Vec::new();
        for line in lines {
            let holder = holder_of(&line);
            let is_same = |leak: &&mut Self| {
                let first = leak.first();
                let root = |it: &HeapHolder| variable(&holder_name(it.group())).to_owned();
                match (holder, leak.holder) {
                    _ if line.is_tensor(view) != first.is_tensor(view) => false,
                    _ if line.site == first.site => true,
                    (Some(one), Some(other)) => root(one) == root(other),
                    // A walk lists only some of a holder's blocks, and there may have been none.
                    _ => line.is_tensor(view) && line.turns.jump == first.turns.jump,
                }
            };
            match leaks.iter_mut().find(is_same) {
                Some(leak) => {
                    leak.bytes = leak.bytes.saturating_add(line.growth.bytes);
                    // A model is the better name for a trial than its optimizer's state is.
                    if line.is_loading && !leak.is_loading() {
                        leak.holder = holder.or(leak.holder);
                    }
                    leak.lines.push(line);
                }
                None => leaks.push(Self {
                    bytes: line.growth.bytes,
                    holder,
                    lines: vec![line],
                    has_activations: false,
                }),
            }
        }
        for leak in &mut leaks {
            leak.lines.sort_by_key(|it| (!it.is_loading, Reverse(it.growth.bytes)));
            let in_model = leak.lines.iter().filter(|it| {
                !it.is_joined && view.ledger.stacks.stack(it.line.stack).module_call.is_some()
            });
            let blocks_per_turn = in_model.map(|it| {
                (it.turns.max_blocks - it.turns.first_blocks) / it.turns.block_rises.max(1)
            });
            leak.has_activations =
                !source_line::is_without_grad(&view.ledger.stacks, leak.first().line.stack)
                    && total(blocks_per_turn) >= MIN_GRAPH_BLOCKS
                    && !leak.is_loading();
        }
        leaks
    }

    pub fn first(&self) -> &Surviving<'a> {
        &self.lines[0]
    }

    pub fn is_loading(&self) -> bool {
        self.lines.iter().any(|it| it.is_loading)
    }

    /// A graph counts even if the tensors that have it are as large.
    pub fn kept_by(&self) -> Option<KeptBy> {
        let Some(holder) = self.holder else {
            return self.has_activations.then_some(KeptBy::Graph);
        };
        holder.kept_by.or((holder.graph_bytes >= holder.bytes / 4).then_some(KeptBy::Graph))
    }

    /// A KV cache has a tensor for each layer, which is joined onto with each token.
    pub fn is_kv_cache(&self, view: &DeviceView) -> bool {
        let (first, stacks) = (self.first(), &view.ledger.stacks);
        let name = self.holder.map(|it| holder_name(&it.path)).unwrap_or_default();
        let text = format!("{name} {}", source_line::of(stacks, first.line.stack));
        let is_named = source_line::names_kv_cache(&name)
            || source_line::is_in_kv_cache(stacks, first.line.stack);
        let is_in_model = stacks.stack(first.line.stack).module_call.is_some();
        first.is_joined
            && (is_named
                || first.unit != TurnUnit::Step
                    && (is_in_model || text.contains("cache") || text.contains("past")))
    }

    /// The list or the sum that one of the leak's lines names.
    pub fn collector<'v>(&self, view: &DeviceView<'v>) -> Option<&'v str> {
        let stacks = &view.ledger.stacks;
        let frames = self.lines.iter().flat_map(|it| stacks.frames(it.line.stack));
        let own = frames.filter(|it| it.origin() == Origin::User);
        own.filter_map(|it| it.source.as_deref()).find_map(source_line::collector)
    }

    /// The sum over the lines, in the largest one's turns.
    pub fn bytes_per_turn(&self) -> f64 {
        let first = self.first();
        let share = |it: &Surviving| {
            let is_in_step = (it.unit, it.turns.jump) == (first.unit, first.turns.jump);
            if is_in_step { it.bytes_per_turn() } else { it.growth.fitted_bytes / first.count }
        };
        self.lines.iter().map(share).sum()
    }
}
