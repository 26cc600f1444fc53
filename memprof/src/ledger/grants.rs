//! The rule for whether a job has recovered from a failed request.

use crate::model::MAX_SMALL_BLOCK_BYTES;

/// A handler that only logs and gives up makes a few small tensors at most.
pub(super) const MIN_GRANTS_TO_RECOVER: u64 = 100;

/// What a job has been granted since a request failed.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Grants {
    pub(super) count: u64,
    pub(super) has_large: bool,
}

impl Grants {
    pub fn add(&mut self, size: u64) {
        self.count = self.count.saturating_add(1);
        self.has_large |= size > MAX_SMALL_BLOCK_BYTES;
    }

    /// A job has recovered once it is granted a large block, or many of any size.
    pub fn is_recovery(self) -> bool {
        self.has_large || self.count >= MIN_GRANTS_TO_RECOVER
    }
}
