//! How one request's size depends on the batch, or on a sequence length.

use crate::analysis::whatif::turn_builder::MAX_REQUEST_BYTES;

/// Sizes that grow faster than this power of the batch are not put on a line.
const MIN_CURVED_EXPONENT: f64 = 1.5;

/// A reduction takes 64 KiB for each thread block that the GPU runs at once. This is for an A100.
const MAX_SCRATCH_BYTES: u64 = 108 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Growth {
    /// In proportion to the batch to this power, which is at most 2.
    Power(u32),
    /// By this many bytes for each unit of the batch, as a shifted sequence does.
    Line(u64),
    /// As a reduction's scratch buffer does: with the batch, until it keeps the whole GPU busy.
    Scratch,
    /// By about this power of the batch, as a padded or a ragged size does.
    Irregular(f32),
}

impl Growth {
    /// From a size at `batch`, and one at a smaller batch.
    pub fn between((size, batch): (u64, u64), (other_size, other_batch): (u64, u64)) -> Self {
        if let Some(power) = Self::power((size, batch), (other_size, other_batch)) {
            return power;
        }
        let exponent =
            (size as f64 / other_size as f64).ln() / (batch as f64 / other_batch as f64).ln();
        let (rise, run) = (size.saturating_sub(other_size), batch - other_batch);
        if rise > 0 && rise.is_multiple_of(run) && exponent < MIN_CURVED_EXPONENT {
            Self::Line(rise / run)
        } else {
            Self::Irregular(exponent.clamp(0.0, 2.0) as f32)
        }
    }

    pub fn power((size, batch): (u64, u64), (other_size, other_batch): (u64, u64)) -> Option<Self> {
        let scaled = |size: u64, by: u64, power| u128::from(size) * u128::from(by).pow(power);
        (0..=2)
            .find(|&it| scaled(size, other_batch, it) == scaled(other_size, batch, it))
            .map(Self::Power)
    }

    pub fn is_rising(self) -> bool {
        matches!(self, Self::Power(1..) | Self::Line(_))
            || matches!(self, Self::Irregular(it) if it > 0.0)
    }

    /// A line is regular if it misses zero by at most one unit, as with a shift or a class token.
    pub fn is_irregular(self, size: u64, batch: u64) -> bool {
        match self {
            Self::Line(slope) => size.abs_diff(slope.saturating_mul(batch)) > slope,
            other => matches!(other, Self::Irregular(_)),
        }
    }

    /// `size` is the size at the `recorded` batch.
    pub fn size_at(self, size: u64, recorded: u64, batch: u64) -> u64 {
        let size = match self {
            Self::Power(0) => return size,
            Self::Power(power) => {
                let [batch, recorded] = [batch, recorded].map(|it| u128::from(it).pow(power));
                (u128::from(size) * batch).div_ceil(recorded)
            }
            Self::Line(slope) => (u128::from(size) + u128::from(slope) * u128::from(batch))
                .saturating_sub(u128::from(slope) * u128::from(recorded)),
            Self::Scratch => Self::Power(1)
                .size_at(size, recorded, batch)
                .min(size.max(MAX_SCRATCH_BYTES))
                .into(),
            Self::Irregular(exponent) => {
                (size as f64 * (batch as f64 / recorded as f64).powf(exponent.into())) as u128
            }
        };
        size.clamp(1, MAX_REQUEST_BYTES.into()) as u64
    }
}
