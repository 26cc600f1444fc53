//! Tells from one run which requests grow with the batch, and which follow the parameters.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::model::Model;
use super::turn::{Allocation, Fate, Turn};
use crate::ledger::{Phase, Stacks};
use crate::model::{Origin, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sizing {
    Fixed,
    /// Autocast's 16-bit copy of a parameter.
    Cast,
    /// An input, an activation or a backward pass's temporary.
    PerSample,
}

pub(super) struct Sizer<'a> {
    stacks: &'a Stacks,
    model: &'a Model,
    /// The sizes of each module's parameters, by its address.
    owned: FxHashMap<u64, FxHashSet<u64>>,
    /// The sizes of the parameters whose modules are never called, and so are used by others.
    lent: FxHashSet<u64>,
}

impl<'a> Sizer<'a> {
    pub fn new(stacks: &'a Stacks, model: &'a Model) -> Self {
        let called: FxHashSet<u64> =
            model.stacks.keys().filter_map(|&id| Some(stacks.stack(id).module?.0)).collect();
        let (mut owned, mut lent) = (FxHashMap::<_, FxHashSet<_>>::default(), FxHashSet::default());
        for parameter in model.with_role(Role::Parameter) {
            let module = parameter.tensor.module.filter(|it| called.contains(it));
            module
                .map_or(&mut lent, |it| owned.entry(it).or_default())
                .insert(parameter.block.size);
        }
        Self { stacks, model, owned, lent }
    }

    /// One value for each op of the turn.
    pub fn sizings(&self, turn: &Turn) -> Vec<Sizing> {
        let mut sizings = vec![Sizing::Fixed; turn.ops.len()];
        let requests: Vec<_> = turn.requests().collect();
        for call in requests.chunk_by(|a, b| a.1.at.stack == b.1.at.stack) {
            let lasting = |&(index, block): &(usize, &Allocation)| {
                block.freed_at() != index + 1 && !turn.is_scratch(index)
            };
            let output = call.iter().rposition(lasting).unwrap_or(0);
            let mut cast = Vec::new();
            for (position, request @ &(index, block)) in call.iter().enumerate() {
                // An activation may have a cast's size too, but a call casts each weight only once.
                if position < output && !cast.contains(&block.size) && self.may_be_cast(block) {
                    cast.push(block.size);
                    sizings[index] = Sizing::Cast;
                } else if lasting(request) && self.is_per_sample(turn, block) {
                    sizings[index] = Sizing::PerSample;
                }
            }
        }
        self.spare_gradient_temporaries(turn, &mut sizings);
        sizings
    }

    pub fn is_gradient(&self, turn: &Turn, block: &Allocation) -> bool {
        self.model.is_gradient(turn, block)
    }

    fn may_be_cast(&self, block: &Allocation) -> bool {
        let (stack, weight) = (self.stacks.stack(block.at.stack), 2 * block.size);
        if stack.module_call.is_none() || !self.model.setup_sizes.contains(&weight) {
            return false;
        }
        match stack.module.and_then(|(module, _)| self.owned.get(&module)) {
            Some(sizes) if sizes.contains(&weight) => true,
            owned => {
                let mut frames = self.stacks.frames(block.at.stack);
                frames.next().is_some_and(|it| it.origin() == Origin::Framework)
                    && (owned.is_none() || self.lent.contains(&weight))
            }
        }
    }

    fn is_per_sample(&self, turn: &Turn, block: &Allocation) -> bool {
        let stack = self.stacks.stack(block.at.stack);
        match (block.phase, block.fate) {
            (Phase::BeforeTracing | Phase::Optimizer, _) => false,
            // The first batch is made before the loop shows itself.
            (Phase::Setup, Fate::InNextTurn { .. }) => !stack.is_loading,
            (Phase::Setup, Fate::InTurn(_)) => !stack.is_loading && !turn.is_whole,
            (Phase::Setup, Fate::Later) => false,
            (Phase::Backward, _) if turn.outlives_backward(block) => {
                !turn.is_whole && !self.model.setup_sizes.contains(&block.size)
            }
            // A workspace lasts, and is no tensor.
            (_, Fate::Later) if turn.is_whole => {
                self.model.stale_stacks.contains_key(&block.at.stack)
                    || self.model.tensor(block.id).is_some_and(|it| it.role.is_none())
            }
            // Clipping or averaging the weights makes temporaries of their sizes.
            (Phase::Forward | Phase::Other, Fate::InTurn(_)) if stack.module_call.is_none() => {
                turn.is_freed_by_backward(block) || !self.model.setup_sizes.contains(&block.size)
            }
            _ => true,
        }
    }

    /// A backward pass makes a gradient for each parameter and each cast. Those that it adds to an
    /// earlier one, or converts, are the shortest-lived blocks of their size.
    fn spare_gradient_temporaries(&self, turn: &Turn, sizings: &mut [Sizing]) {
        let gradients = &self.model.gradients;
        let (mut missing, mut casts) = (gradients.clone(), BTreeMap::<u64, usize>::new());
        let mut temporaries = Vec::new();
        for (index, block) in turn.requests() {
            match (sizings[index], block.phase) {
                (Sizing::Cast, Phase::Forward) if turn.is_freed_by_backward(block) => {
                    let trained = gradients.get(&(2 * block.size)).copied().unwrap_or(0);
                    let count = casts.entry(block.size).or_default();
                    *count = trained.min(*count + 1);
                }
                (_, Phase::Backward) if turn.outlives_backward(block) => {
                    missing.entry(block.size).and_modify(|count| *count = count.saturating_sub(1));
                }
                (Sizing::PerSample, Phase::Backward) => {
                    temporaries.push((block.freed_at() - index, index, block.size))
                }
                _ => {}
            }
        }
        casts.into_iter().for_each(|(size, count)| *missing.entry(size).or_default() += count);
        temporaries.sort_unstable();
        for (_, index, size) in temporaries {
            if let Some(count @ 1..) = missing.get_mut(&size) {
                *count -= 1;
                sizings[index] = Sizing::Fixed;
            }
        }
    }
}
