//! Finds where a job begins to fit. Fitting is not monotone, so this scans, and does not bisect.

use anyhow::Result;

/// The first value on the way from `from` to `to` that fits, where `to` is known to. Each round
/// gives up to `width` evenly spaced values to `first_fit`, which returns the index of the first
/// that fits, and the next round scans the gap before that one.
pub(super) fn first_that_fits(
    mut from: u64,
    mut to: u64,
    width: u64,
    mut first_fit: impl FnMut(&[u64]) -> Result<Option<usize>>,
) -> Result<u64> {
    let is_upward = from < to;
    let advance = |value: u64, by: u64| if is_upward { value + by } else { value - by };
    while from != to {
        let span = from.abs_diff(to);
        let stride = (span + 1).div_ceil(width + 1).max(1);
        let offsets = (stride - 1..span).step_by(stride as usize);
        let values: Vec<u64> = offsets.map(|offset| advance(from, offset)).collect();
        let found = first_fit(&values)?;
        to = found.map_or(to, |index| values[index]);
        let failed = values[..found.unwrap_or(values.len())].last();
        from = failed.map_or(from, |&value| advance(value, 1));
    }
    Ok(to)
}
