//! A GPU that is nearly full of what is really in use. A pool's idle cache does not count.

use std::collections::BTreeSet;

use super::finding::{Finding, Kind, Severity};
use crate::analysis::device_view::DeviceView;
use crate::analysis::{DeviceName, seconds};
use crate::ledger::TimeSeries;
use crate::model::words::{percent, size};
use crate::model::{Thresholds, title, total};

const PARTS: usize = 200;
/// Above the level for less than both of these, it was a passing spike.
const LASTING_SHARE: f64 = 0.35;
const LASTING_SECONDS: f64 = 5.0;
const BRIEF_SECONDS: f64 = 0.25;

struct InUse {
    /// The highest in each part of the trace in which a traced process held anything.
    parts: Vec<u64>,
    at_the_end: u64,
}

pub fn find<'a>(
    all: &'a [DeviceView],
    thresholds: Thresholds,
) -> impl Iterator<Item = Finding> + 'a {
    let gpus: BTreeSet<_> =
        all.iter().filter(|row| row.gpu().is_some()).map(|row| row.name).collect();
    gpus.into_iter().filter_map(move |name| judge(&on(all, name), thresholds))
}

/// The largest share of any GPU that was in use.
pub fn peak_in_use(all: &[DeviceView]) -> Option<f64> {
    let gpus: BTreeSet<_> = all
        .iter()
        .filter(|row| row.gpu().is_some() && row.capacity().is_some())
        .map(|row| row.name)
        .collect();
    let peak = |rows: Vec<&DeviceView>| Some(rows[0].share(in_use(&rows).parts.into_iter().max()?));
    gpus.into_iter().filter_map(|name| peak(on(all, name))).reduce(f64::max)
}

fn on<'a, 'b>(all: &'a [DeviceView<'b>], name: DeviceName) -> Vec<&'a DeviceView<'b>> {
    all.iter().filter(|row| row.name == name).collect()
}

/// What moves, which is the tensors where there is a pool, and what is taken to stay as it ended.
fn parts_of<'a>(row: &DeviceView<'a>) -> (Option<&'a TimeSeries>, u64) {
    let (pool, used) = (&row.account.pool, row.used());
    match row.allocated_bytes().series() {
        Some(allocated) if pool.is_known() || used.series().is_none() => {
            let inside = pool.reserved.current().or(allocated.current()).unwrap_or(0);
            (Some(allocated), used.value(TimeSeries::current).unwrap_or(0).saturating_sub(inside))
        }
        _ => (used.series(), 0),
    }
}

fn in_use(rows: &[&DeviceView]) -> InUse {
    let ledger = rows[0].ledger;
    let card = rows[0].gpu().and_then(|gpu| ledger.cards.at_the_end(gpu));
    let tenants = card.into_iter().flat_map(|(_, card)| &card.tenants);
    let untraced = total(
        tenants.filter(|it| ledger.process_with_pid(it.pid).is_none()).filter_map(|it| it.used),
    );
    let (mut parts, mut at_the_end) = (vec![None; PARTS], untraced);
    let last_end = rows.iter().map(|row| ledger.end_of(row.process)).max().unwrap_or(0);
    for row in rows {
        let (Some(gauge), fixed) = parts_of(row) else { continue };
        let end = ledger.end_of(row.process);
        let last = (u128::from(end) * PARTS as u128 / (u128::from(last_end) + 1)) as usize;
        for (sum, value) in parts.iter_mut().zip(gauge.history(0, last_end, PARTS)).take(last + 1) {
            if let Some(value) = value.filter(|&value| value > 0) {
                *sum = Some(total([sum.unwrap_or(untraced), value, fixed]));
            }
        }
        if last + 1 == PARTS || end == last_end {
            at_the_end = total([at_the_end, gauge.current().unwrap_or(0), fixed]);
        }
    }
    InUse { parts: parts.into_iter().flatten().collect(), at_the_end }
}

fn judge(rows: &[&DeviceView], thresholds: Thresholds) -> Option<Finding> {
    let (ledger, capacity) = (rows[0].ledger, rows[0].capacity()?);
    let [warning, critical] =
        [thresholds.warning, thresholds.critical].map(|it| capacity / 1000 * u64::from(it));
    let InUse { parts, at_the_end } = in_use(rows);
    let lasts_above = |level: u64| {
        let above = parts.iter().filter(|&&part| part >= level).count() as f64;
        let time = above / PARTS as f64 * seconds(ledger.duration);
        let is_usual = above >= LASTING_SHARE * parts.len() as f64 && time >= BRIEF_SECONDS;
        at_the_end >= level || above >= 3.0 && (is_usual || time >= LASTING_SECONDS)
    };
    let peak = parts.iter().copied().fold(at_the_end, u64::max);
    let severity = if lasts_above(critical) {
        Severity::Critical
    } else if lasts_above(warning) || peak >= critical {
        Severity::Warning
    } else {
        return None;
    };

    let most = |row: &DeviceView| {
        let (gauge, fixed) = parts_of(row);
        gauge.and_then(TimeSeries::traced_peak).unwrap_or(0).saturating_add(fixed)
    };
    let largest = rows.iter().max_by_key(|row| most(row))?;
    let tenants = largest
        .gpu()
        .and_then(|gpu| ledger.cards.at_the_end(gpu))
        .into_iter()
        .flat_map(|(_, card)| &card.tenants);
    let untraced = tenants
        .filter(|it| ledger.process_with_pid(it.pid).is_none())
        .map(|it| (it.used.unwrap_or(0), it.pid, it.title.clone()));
    let mut holders: Vec<_> = rows
        .iter()
        .map(|row| (most(row), row.process.id.pid(), title(&row.process.command)))
        .chain(untraced)
        .collect();
    holders.sort_by(|a, b| b.cmp(a));
    let named: Vec<_> = holders
        .iter()
        .take(3)
        .map(|(bytes, pid, title)| format!("{} by process {pid} ({title})", size(*bytes)))
        .collect();
    let summary = format!(
        "{} of {} is really in use ({} of {}): {}.",
        percent(largest.share(peak)),
        largest.name,
        size(peak),
        size(capacity),
        named.join(", ")
    );
    let advice = if most(largest) >= peak / 2 {
        "A larger batch or a longer input will fail. `memprof analyze --optimize` ranks what would save the most."
    } else {
        "Move one of these processes to another GPU."
    };
    let tables = largest.block_sets();
    let site = tables
        .iter()
        .flat_map(|table| table.attribution.sites())
        .max_by_key(|(_, holding)| holding.at_peak);
    let finding = Finding::new(Kind::HighMemoryPressure, severity, largest, 0)
        .with_site(ledger, site.map(|it| it.0));
    let pids = holders.iter().map(|it| it.1).collect();
    Some(Finding {
        pids,
        ..finding
            .with_text(summary, advice)
            .with_evidence("in_use_bytes", peak)
            .with_evidence("total_bytes", capacity)
    })
}
