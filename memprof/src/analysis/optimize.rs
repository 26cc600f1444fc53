//! Scores out of 10, and what would save the most. `docs/findings.md` gives the formulas.

use super::devices::DeviceSummary;
use super::findings::{Finding, Kind, Severity};
use super::optimization::{Optimization, Recommendation, Scores};
use super::process_summary::ProcessSummary;
use super::summary::Summary;
use crate::ledger::Phase;
use crate::model::total;
use crate::model::words::size;

/// An estimated saving is recommended only if it exceeds the peak divided by this.
const MIN_SAVING_DIVISOR: u64 = 10;

pub fn optimize(summary: &Summary) -> Optimization {
    let fixes =
        summary.findings.iter().filter(|it| it.wasted_bytes > 0 && it.kind != Kind::OutOfMemory);
    let fix = |it: &Finding| Recommendation {
        saves_bytes: it.wasted_bytes,
        is_measured: true,
        pid: it.pid,
        device: it.device,
        site: it.site.clone(),
        action: it.advice.clone(),
    };
    let largest = summary.main_devices().max_by_key(|(_, device)| device.peak());
    let leaked = total(
        summary
            .findings
            .iter()
            .filter(|it| it.kind == Kind::LeakSuspected)
            .map(|it| it.wasted_bytes),
    );
    let estimates = largest.map(|(process, device)| estimated_savings(process, device, leaked));
    let mut recommendations: Vec<_> =
        fixes.map(fix).chain(estimates.into_iter().flatten()).collect();
    recommendations.sort_by_key(|it| std::cmp::Reverse(it.saves_bytes));
    Optimization { scores: score(summary), recommendations }
}

/// The standard ways to save memory, sized by the inferred roles at the peak.
fn estimated_savings(
    process: &ProcessSummary,
    device: &DeviceSummary,
    leaked: u64,
) -> Vec<Recommendation> {
    let training = process.training.iter().find(|training| training.device == device.device);
    let mut roles = training.map(|training| training.inferred_peak_bytes).unwrap_or_default();
    // Leaked memory has a recommendation of its own.
    roles.activations = roles.activations.saturating_sub(leaked);
    let has_backward =
        training.is_some_and(|it| it.phases.iter().any(|it| it.phase == Phase::Backward));
    let (peak, pool) = (device.peak().unwrap_or(0), device.peak_reserved_bytes.unwrap_or(0));
    let is_not_expandable = device.cache.is_some_and(|cache| !cache.is_expandable);
    let for_activations = if has_backward {
        "Halve the batch and accumulate gradients, or use activation checkpointing"
    } else {
        "Halve the batch or the sequence, and check that it runs under torch.inference_mode()"
    };
    let savings = [
        (
            roles.activations / 2,
            format!("{for_activations}: activations take {}.", size(roles.activations)),
        ),
        (
            roles.optimizer_state / 4 * 3,
            format!(
                "Use an 8-bit optimizer, or shard its state: it takes {}.",
                size(roles.optimizer_state)
            ),
        ),
        (
            roles.parameters / 2,
            format!(
                "If the parameters are float32, keep them in bfloat16: they take {}.",
                size(roles.parameters)
            ),
        ),
        (
            if is_not_expandable { pool.saturating_sub(peak) } else { 0 },
            format!(
                "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True: the pool reserved {} for a peak of {}.",
                size(pool),
                size(peak)
            ),
        ),
    ];
    let recommend = |(saves_bytes, action)| Recommendation {
        saves_bytes,
        is_measured: false,
        pid: process.pid,
        device: device.device,
        site: None,
        action,
    };
    savings.into_iter().filter(|it| it.0 > peak / MIN_SAVING_DIVISOR).map(recommend).collect()
}

fn score(summary: &Summary) -> Scores {
    let devices = || summary.main_devices().map(|(_, device)| device);
    let peak = devices().filter_map(DeviceSummary::peak).map(|it| it as f64).sum::<f64>();
    let with_pool = || {
        devices().filter_map(|it| {
            Some((it.peak_allocated_bytes? as f64, it.peak_reserved_bytes? as f64))
        })
    };
    let (allocated, reserved) =
        with_pool().fold((0.0, 0.0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
    let of = |kinds: fn(Kind) -> bool| summary.findings.iter().filter(move |it| kinds(it.kind));
    let wasted = |kinds| of(kinds).map(|it| it.wasted_bytes as f64).sum::<f64>();
    let is_pattern = |kind| {
        matches!(kind, Kind::FragmentationDetected | Kind::StrandedCache | Kind::DelayedRelease)
    };
    let retries = devices().filter_map(|it| it.retries).sum::<u64>().min(5) as f64;
    let has_history = summary.recordings.iter().any(|it| it.has_history) && peak > 0.0;
    let has_oom = of(|kind| kind == Kind::OutOfMemory).next().is_some();
    let max_growth_score = if of(Kind::is_growth).any(Finding::is_risk) { 3.0 } else { 10.0 };
    let in_use = summary.recordings.iter().filter_map(|it| it.peak_share_in_use).reduce(f64::max);

    let out_of_ten = |score: f64| (score.clamp(0.0, 10.0) * 10.0).round() / 10.0;
    let parts = [
        (reserved > 0.0).then(|| 10.0 * allocated / reserved),
        has_history.then(|| 10.0 * (1.0 - wasted(is_pattern) / reserved.max(peak)) - retries),
        if has_oom { Some(0.0) } else { in_use.map(|share| 10.0 * (1.0 - share) / 0.3) },
        has_history.then(|| max_growth_score * (1.0 - wasted(Kind::is_growth) / peak)),
    ]
    .map(|score| score.map(out_of_ten));
    let known: Vec<_> = parts.into_iter().flatten().collect();
    let is_severe = max_growth_score < 10.0
        || summary.findings.iter().any(|it| it.severity == Severity::Critical);
    let mean = (!known.is_empty()).then(|| known.iter().sum::<f64>() / known.len() as f64);
    let [memory_efficiency, allocation_pattern, peak_usage, memory_growth] = parts;
    let overall = mean.map(|mean| out_of_ten(if is_severe { mean.min(4.0) } else { mean }));
    Scores { memory_efficiency, allocation_pattern, peak_usage, memory_growth, overall }
}
