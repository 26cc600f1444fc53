//! The sums that say where a GPU's memory is.

use super::format::{self, bytes, plain, signed_bytes};
use crate::analysis::{Breakdown, DeviceName, GpuBreakdown};

const BAR_WIDTH: usize = 20;

/// `inside` gives a process's own sum, where it is known.
pub fn card<'a>(
    device: DeviceName,
    card: &GpuBreakdown,
    inside: impl Fn(u32) -> Option<&'a Breakdown>,
) -> String {
    let row = |size: i64, label: String| {
        vec![
            signed_bytes(size),
            format::bar(size as f64 / card.total_bytes.max(1) as f64, BAR_WIDTH),
            label,
        ]
    };
    let mut rows = Vec::new();
    for process in &card.processes {
        let label =
            format!("process {}: {}", process.pid, format::shortened(&plain(&process.title), 40));
        let Some(used) = process.used_bytes else {
            rows.push(vec![bytes(None), String::new(), label]);
            continue;
        };
        rows.push(row(used as i64, label));
        let parts = inside(process.pid).map(parts).unwrap_or_default();
        // They are of the process's end, and this may be another moment.
        if parts.len() > 1
            && parts.iter().map(|&(size, _)| i128::from(size)).sum::<i128>() == used.into()
        {
            rows.extend(parts.into_iter().map(|(size, label)| {
                vec![String::new(), String::new(), format!("{:>11}  {label}", signed_bytes(size))]
            }));
        }
    }
    let others = [
        (card.rest_bytes, "not listed by the driver"),
        (card.driver_reserved_bytes.unwrap_or(0) as i64, "reserved by the driver"),
    ];
    rows.extend(
        others
            .into_iter()
            .filter(|&(size, _)| size != 0)
            .map(|(size, label)| row(size, label.into())),
    );
    rows.push(row(card.free_bytes as i64, "free".into()));
    format::table(&[&bytes(Some(card.total_bytes)), &format!("on {device}"), ""], &[1, 2], rows)
}

fn parts(breakdown: &Breakdown) -> Vec<(i64, String)> {
    let pool =
        [(breakdown.tensors_bytes, "live tensors"), (breakdown.idle_cache_bytes, "idle cache")];
    let pool = pool.into_iter().filter_map(|(size, label)| Some((size? as i64, label.into())));
    let libraries = breakdown.libraries.iter().map(|it| (it.bytes as i64, plain(&it.name)));
    let managed = (breakdown.managed_bytes > 0).then(|| {
        ((breakdown.managed_bytes as i64).saturating_neg(), "managed, which is not charged".into())
    });
    let rest = (breakdown.rest_bytes, "context and unattributed".into());
    pool.chain(libraries).chain(managed).chain([rest]).collect()
}
