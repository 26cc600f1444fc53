//! Tensors that only Python's garbage collector frees, as it does those in a reference cycle.

use super::finding::{Finding, Kind, MIN_WARNING_SHARE, Severity};
use crate::analysis::device_view::DeviceView;
use crate::model::words::{counted, size};

const MIN_BURST_BLOCKS: u64 = 3;

pub fn find(view: &DeviceView) -> Vec<Finding> {
    let findings = view.account.pool.tensors.histories().filter_map(|(site, stats, history)| {
        let (collected, burst) = (history.garbage, history.garbage.largest);
        // A job that collects after each pass has its memory back in time.
        let has_piled_up =
            burst.blocks >= MIN_BURST_BLOCKS && (!history.is_in_pass || burst.passes >= 2);
        if !has_piled_up || view.ledger.stacks.stack(stats.stack).is_loading {
            return None;
        }
        let summary = format!(
            "Blocks from this line are freed late and in bursts, by the garbage collector: up to \
             {} in {} at once.",
            size(burst.bytes),
            counted(burst.blocks, "block", "blocks")
        );
        let advice = "They are held by a reference cycle, such as an object that points to itself \
                      or a stored exception. Break it with weakref or del, or call gc.collect() at \
                      each step.";
        let severity = Severity::warning_if(view.share(burst.bytes) >= MIN_WARNING_SHARE);
        let finding = Finding::new(Kind::DelayedRelease, severity, view, burst.bytes)
            .with_site(view.ledger, Some(site))
            .with_text(summary, advice)
            .with_evidence("collections", collected.collections)
            .with_evidence("collected_bytes", collected.bytes)
            .with_evidence("largest_burst_blocks", burst.blocks);
        Some(finding)
    });
    findings.collect()
}
