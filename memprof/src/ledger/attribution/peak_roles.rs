//! Splits the bytes at the peak by role and by `nn.Module`. A heap walk overrides what is inferred.

use rustc_hash::FxHashMap;

use super::block_group::BlockGroup;
use super::live_blocks::{LiveBlock, LiveBlocks};
use crate::ledger::roles::{BlockOrigin, Roles};
use crate::ledger::training::{Phase, Training};
use crate::model::{DeviceHeap, HeapTensor, Nanos, Role, RoleBytes};

/// Stands for no module.
const NO_MODULE: u64 = 0;

#[derive(Clone, Debug, Default)]
pub struct RoleTally {
    pub roles: Roles,
    /// By the module's address.
    pub by_module: FxHashMap<u64, RoleBytes>,
    /// How many gradients of each size belong to no module.
    pub gradient_sizes: FxHashMap<u64, u64>,
    /// The bytes that count as parameters only for having been made in setup, as a first batch is.
    doubtful_parameters: u64,
}

#[derive(Debug, Default)]
pub(super) struct PeakRoles {
    /// The blocks that were live at the peak and have been freed since.
    freed: RoleTally,
    renews_gradients: bool,
    /// The roles and modules that heap walks have given to blocks. A block has an index, from 1.
    labels: Vec<(Role, u64)>,
    label_indices: FxHashMap<(Role, u64), u32>,
}

impl RoleTally {
    fn dismiss_doubtful_parameters(&mut self) {
        let bytes = std::mem::take(&mut self.doubtful_parameters);
        let outside = &mut self.by_module.entry(NO_MODULE).or_default().parameters;
        for sum in [outside, &mut self.roles.parameters] {
            *sum = sum.saturating_sub(bytes);
        }
        self.add(bytes, (Some(Role::Other), NO_MODULE));
    }

    /// A role of `None` is that of a block from before the trace.
    fn add(&mut self, bytes: u64, (role, module): (Option<Role>, u64)) {
        self.roles.add(role, bytes);
        if (role, module) == (Some(Role::Gradient), NO_MODULE) {
            *self.gradient_sizes.entry(bytes).or_default() += 1;
        }
        self.by_module.entry(module).or_default().add(role.unwrap_or(Role::Other), bytes);
    }
}

impl PeakRoles {
    pub fn on_new_peak(&mut self) {
        (self.freed.roles, self.freed.doubtful_parameters) = Default::default();
        self.freed.by_module.clear();
        self.freed.gradient_sizes.clear();
    }

    pub fn on_free(
        &mut self,
        block: &LiveBlock,
        group: &BlockGroup,
        was_at_peak: bool,
        training: &Training,
    ) {
        self.renews_gradients |= origin(block, group).outlived_its_backward_pass(training);
        if !was_at_peak {
            return;
        }
        let label = self.role_and_module(block, group, false, training);
        self.freed.add(block.size, label);
        if label.0 == Some(Role::Parameter) && block.label == 0 && !group.is_loading {
            self.freed.doubtful_parameters =
                self.freed.doubtful_parameters.saturating_add(block.size);
        }
    }

    /// `kept` has the blocks of the peak that are still live, each with its bytes.
    pub fn tally<'a>(
        &self,
        kept: impl Iterator<Item = (u64, &'a LiveBlock)>,
        groups: &[BlockGroup],
        training: &Training,
    ) -> RoleTally {
        let mut tally = self.freed.clone();
        for (bytes, block) in kept {
            tally.add(
                bytes,
                self.role_and_module(block, &groups[block.group as usize], true, training),
            );
        }
        tally
    }

    /// Labels the blocks that a walk has seen, which started at `started`.
    pub fn apply(
        &mut self,
        heap: &DeviceHeap,
        started: Nanos,
        blocks: &mut LiveBlocks,
        groups: &[BlockGroup],
    ) {
        // All parameters and state are known, so the rest of setup and the optimizer is neither.
        if heap.has_all_roles && heap.tensors.iter().any(|it| it.role == Some(Role::Parameter)) {
            self.freed.dismiss_doubtful_parameters();
            let other = self.label((Role::Other, NO_MODULE));
            for block in
                blocks.values_mut().filter(|it| it.label == 0 && it.allocated_at <= started)
            {
                if matches!(groups[block.group as usize].phase, Phase::Setup | Phase::Optimizer) {
                    block.label = other;
                }
            }
        }
        for tensor in &heap.tensors {
            if let Some((role, block)) = tensor.role.zip(blocks.get_mut(tensor.address))
                && is_walked(block, &groups[block.group as usize], tensor, started)
            {
                block.label = self.label((role, tensor.module.unwrap_or(NO_MODULE)));
            }
        }
    }

    fn label(&mut self, label: (Role, u64)) -> u32 {
        *self.label_indices.entry(label).or_insert_with(|| {
            self.labels.push(label);
            self.labels.len() as u32
        })
    }

    /// `is_live` says that the block was never freed.
    fn role_and_module(
        &self,
        block: &LiveBlock,
        group: &BlockGroup,
        is_live: bool,
        training: &Training,
    ) -> (Option<Role>, u64) {
        match self.labels.get((block.label as usize).wrapping_sub(1)) {
            Some(&(role, module)) => (Some(role), module),
            None => {
                (origin(block, group).role(is_live, self.renews_gradients, training), group.module)
            }
        }
    }
}

/// Whether `block` is the one that a walk saw as `tensor`, and not a later one at its address.
pub(super) fn is_walked(
    block: &LiveBlock,
    group: &BlockGroup,
    tensor: &HeapTensor,
    started: Nanos,
) -> bool {
    block.size == tensor.bytes
        && (block.allocated_at <= started || group.phase == Phase::BeforeTracing)
}

fn origin(block: &LiveBlock, group: &BlockGroup) -> BlockOrigin {
    BlockOrigin { phase: group.phase, step: block.step, sequence: block.sequence }
}
