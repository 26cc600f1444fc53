//! Host memory that grows while the GPU's does not.

use std::collections::BTreeSet;

use super::finding::{Finding, Kind, Severity};
use super::growth;
use super::growth_rate::GrowthRate;
use crate::analysis::device_view::{DeviceView, device_views};
use crate::analysis::holder_name::{container, holder_name, holder_of_site};
use crate::analysis::source_line;
use crate::ledger::AllocationSite;
use crate::model::words::{counted, size};
use crate::model::{Library, total};

const MIB: u64 = 1 << 20;
/// The smallest block that PyTorch gives on a GPU.
const MAX_SCALAR_BYTES: u64 = 512;
/// After this many steps, imports and kernel loading are a small part of the run.
const MIN_WARM_STEPS: u32 = 50;
const MIN_PINNED_SIZES: usize = 3;
const MIN_PINNED_BYTES: u64 = 96 * MIB;

pub fn growth(view: &DeviceView, has_gpu_leak: bool) -> Option<Finding> {
    pinned_cache(view).or_else(|| private_growth(view, has_gpu_leak))
}

/// PyTorch rounds a pinned buffer up to a power of two, and caches it for another of that size.
fn pinned_cache(view: &DeviceView) -> Option<Finding> {
    let pinned = &view.account.library_calls;
    let rounded = || pinned.blocks().filter(|&(_, size)| size.is_power_of_two() && size >= MIB);
    let sizes: BTreeSet<_> = rounded().map(|(_, size)| size).collect();
    let bytes = total(rounded().map(|(_, size)| size));
    let has_torch = view.has(|library| library == Library::Torch);
    if sizes.len() < MIN_PINNED_SIZES || bytes < MIN_PINNED_BYTES || !has_torch {
        return None;
    }
    let summary = format!(
        "{} of host memory is pinned and cached, in {} of {} sizes. Each is rounded up to a power \
         of two, and none is released.",
        size(bytes),
        counted(rounded().count() as u64, "buffer", "buffers"),
        sizes.len()
    );
    let advice =
        "Pin one buffer of the largest size and use slices of it, or pad batches to one size.";
    let (largest_address, largest_size) = rounded().max_by_key(|&(_, size)| size)?;
    let wasted = bytes - largest_size / 2;
    let finding = Finding::new(Kind::HostMemoryGrowth, Severity::Warning, view, wasted)
        .with_site(view.ledger, pinned.site_of(largest_address))
        .with_text(summary, advice)
        .with_evidence("pinned_bytes", bytes);
    Some(finding)
}

fn private_growth(view: &DeviceView, has_gpu_leak: bool) -> Option<Finding> {
    let process = view.process;
    let has_framework = process.framework.is_some() || view.has(Library::is_framework);
    // A framework's imports take hundreds of megabytes, and some come only with the first step.
    let min_growth = match (has_framework, process.is_at_work) {
        (true, false) => 1536 * MIB,
        // What leaks on a GPU has its objects on the host.
        (true, true) if process.training.step >= MIN_WARM_STEPS && !has_gpu_leak => 128 * MIB,
        (true, true) => 384 * MIB,
        (false, _) => 256 * MIB,
    };
    let growth = growth::of_samples(&process.usage.private_trend, view.ledger.end_of(process))?;
    // The tensors on the host have been judged already, line by line.
    let tensors = view.account.pool.allocated.bytes.highest_since(growth.from.at.time);
    let traced =
        view.account.pool.trend.points().iter().rfind(|it| it.at.time <= growth.from.at.time);
    let in_tensors = tensors.unwrap_or(0).saturating_sub(traced.map_or(0, |it| it.floor));
    if growth.bytes.saturating_sub(in_tensors) < min_growth {
        return None;
    }
    let rate = GrowthRate::of_counter(&growth);
    let mut summary = format!(
        "The process's private host memory rises {}: from {} to {}.",
        rate.describe(view),
        size(growth.base),
        size(growth.base.saturating_add(growth.bytes))
    );
    let kept = kept_loss(view);
    let advice = match &kept {
        Some((_, name)) => {
            summary += &format!(
                " `{name}` collects a tensor from each step. If that is a loss, its graph's nodes \
                 stay on the host."
            );
            format!("Detach what goes into `{name}`, with .item() or .detach().")
        }
        None => "The growth is not in tensors that memprof traces. Look for a list or cache of \
                 Python or NumPy objects; memray or tracemalloc will name it."
            .into(),
    };
    let finding = Finding::new(Kind::HostMemoryGrowth, Severity::Info, view, growth.bytes)
        .with_site(view.ledger, kept.as_ref().map(|it| it.0))
        .with_text(summary, advice)
        .with_holder(kept.map(|it| it.1));
    Some(rate.forecast(finding, view, 1.0))
}

/// A running sum or a list of scalars in a training loop, with its site. After a backward pass, a
/// graph holds nothing on the GPU, so only this shows that one is kept.
fn kept_loss<'a>(view: &DeviceView<'a>) -> Option<(&'a AllocationSite, String)> {
    let (stacks, steps) = (&view.ledger.stacks, u64::from(view.process.training.step));
    let of_device = |device: DeviceView<'a>| {
        let mut scalars = device.account.pool.tensors.survivors().iter();
        scalars.find_map(|line| {
            let site = &stacks.stack(line.stack).site;
            let is_scalar = line.bytes <= line.blocks * MAX_SCALAR_BYTES;
            let text = source_line::of(stacks, line.stack);
            let is_detached =
                ["item(", "detach(", "float(", ".data"].iter().any(|it| text.contains(it));
            let sum = source_line::running_sum(text).filter(|_| !is_detached).map(str::to_owned);
            let list = || {
                let name = holder_name(&holder_of_site(&device, site)?.path);
                container(&device, &name).filter(|_| 2 * line.blocks >= steps).map(str::to_owned)
            };
            Some((site, sum.or_else(list)?)).filter(|_| is_scalar && line.steps > 0 && !is_detached)
        })
    };
    let mut devices = device_views(view.ledger, view.process);
    devices.find_map(of_device).filter(|_| view.process.training.has_backward())
}
