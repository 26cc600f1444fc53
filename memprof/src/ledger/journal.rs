//! The changes to a device's blocks, for a reader that follows a ledger event by event.

use super::account::Account;
use super::attribution::{Attribution, BlockChange};

/// One of an [`Account`]'s sets of blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum BlockKind {
    Tensor,
    FrameworkCall,
    LibraryCall,
}

impl BlockKind {
    pub const ALL: [Self; 3] = [Self::Tensor, Self::FrameworkCall, Self::LibraryCall];

    pub fn of(self, account: &Account) -> &Attribution {
        match self {
            Self::Tensor => &account.pool.tensors,
            Self::FrameworkCall => &account.framework_calls,
            Self::LibraryCall => &account.library_calls,
        }
    }
}

impl Account {
    pub(super) fn drain_changes(&mut self, mut take: impl FnMut(BlockKind, BlockChange)) {
        let sets = [&mut self.pool.tensors, &mut self.framework_calls, &mut self.library_calls];
        for (kind, set) in BlockKind::ALL.into_iter().zip(sets) {
            set.drain_changes(|change| take(kind, change));
        }
    }
}
