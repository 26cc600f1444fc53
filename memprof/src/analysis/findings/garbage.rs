//! Tensors that only Python's garbage collector frees, as it does those in a reference cycle.

use super::{Finding, Kind, REAL_SHARE, Severity};
use crate::analysis::device_view::DeviceView;
use crate::model::words::{counted, size};

const FEWEST_BLOCKS: u64 = 3;

pub fn find(row: &DeviceView) -> Vec<Finding> {
    let late = row.account.pool.tensors.histories().filter_map(|(site, holding, history)| {
        let (garbage, burst) = (history.garbage, history.garbage.largest);
        // A job that collects after each pass has its memory back in time.
        let has_piled_up = burst.blocks >= FEWEST_BLOCKS && (!history.is_in_pass || burst.passes >= 2);
        let is_model = row.ledger.stacks.stack(holding.stack).is_loading;
        let summary = format!(
            "Blocks from this line are freed late and in bursts, by the garbage collector: up to {} in {} at once.",
            size(burst.bytes),
            counted(burst.blocks, "block", "blocks")
        );
        let advice = "They are held by a reference cycle, such as an object that points to itself or a kept exception. \
                      Break it with weakref or del, or call gc.collect() at each step.";
        (has_piled_up && !is_model).then(|| {
            Finding::new(Kind::DelayedRelease, Severity::warning_if(row.share(burst.bytes) >= REAL_SHARE), row, burst.bytes)
                .at(row.ledger, Some(site))
                .saying(summary, advice)
                .with("collections", garbage.collections)
                .with("collected_bytes", garbage.bytes)
                .with("largest_burst_blocks", burst.blocks)
        })
    });
    late.collect()
}
