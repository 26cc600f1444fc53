//! The table of `torch.cuda.memory_summary()`.

use std::sync::LazyLock;

use regex::Regex;

use super::patterns::{bytes, pattern};
use crate::import::session::MAX_GPUS;
use crate::model::PeakStat;

/// Any of the rows that are read. A notebook shows the whole table on one line.
static ROW: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r"memory summary, device ID +([0-9]+)",
        r"|OOMs: +([0-9]+)[ |]+[a-z]+ retries: +([0-9]+)",
        r"|\| *(Allocated|GPU reserved|Non-releasable) memory *\| *SIZE *\| *SIZE *\|",
        r"|\| *Allocations *\|[^|]*\|[^|]*\| *([0-9]{1,12}) *([KM]?) *\|",
    ))
});

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemorySummary {
    pub gpu: u8,
    pub ooms: Option<u64>,
    pub retries: Option<u64>,
    pub allocated: Option<PeakStat>,
    pub reserved: Option<PeakStat>,
    /// The idle bytes in segments that also have live blocks.
    pub non_releasable: Option<u64>,
    /// How many there have been in all.
    pub allocations: Option<u64>,
}

pub fn may_have_row(line: &str) -> bool {
    line.contains('|') && ROW.is_match(line)
}

/// Adds a line's rows to the `open` table. Returns the tables that it completes.
pub fn add_line(open: &mut Option<MemorySummary>, line: &str) -> Vec<MemorySummary> {
    let mut complete = Vec::new();
    for row in ROW.captures_iter(line) {
        let number = |group| row.get(group)?.as_str().parse::<u64>().ok();
        let size = |group| bytes(row.get(group)?.as_str());
        if row.get(1).is_some() {
            let gpu = number(1).filter(|&it| it < MAX_GPUS as u64);
            complete.extend(std::mem::replace(
                open,
                gpu.map(|it| MemorySummary { gpu: it as u8, ..<_>::default() }),
            ));
        }
        let Some(table) = open else { continue };
        (table.ooms, table.retries) = (table.ooms.or(number(2)), table.retries.or(number(3)));
        let stat = size(5)
            .zip(size(6))
            .map(|(current, peak)| PeakStat { current, peak: peak.max(current) });
        match row.get(4).map(|it| it.as_str().to_lowercase()).as_deref() {
            Some("allocated") => table.allocated = stat,
            Some("gpu reserved") => table.reserved = stat,
            Some(_) => table.non_releasable = size(5),
            None => {}
        }
        if let Some(count) = number(7) {
            let scale = ["", "K", "M"].iter().position(|it| it.eq_ignore_ascii_case(&row[8]));
            table.allocations = Some(count * 1000_u64.pow(scale.unwrap_or(0) as u32));
            complete.extend(open.take());
        }
    }
    complete
}
