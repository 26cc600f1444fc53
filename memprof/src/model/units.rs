//! Time and bytes.

/// Nanoseconds since the recording began, on the node's monotonic clock.
pub type Nanos = u64;

/// A sum of bytes. A recording may hold any numbers, so it saturates.
pub fn total(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}
