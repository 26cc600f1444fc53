//! Reports each change to the live blocks, once a reader has asked for them.

use super::Attribution;
use super::live_blocks::LiveBlock;
use crate::model::StackId;

#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockChange {
    /// 0 for a folded block.
    pub address: u64,
    pub size: u64,
    pub stack: StackId,
    pub is_freed: bool,
}

impl Attribution {
    /// The changes since the last call. The first call gives all live blocks, and starts the journal.
    #[inline]
    pub(in crate::ledger) fn drain_changes(&mut self, take: impl FnMut(BlockChange)) {
        match &mut self.journal {
            Some(journal) => journal.drain(..).for_each(take),
            None => self.start_journal(take),
        }
    }

    #[cold]
    fn start_journal(&mut self, take: impl FnMut(BlockChange)) {
        let kept = self.blocks.iter().map(|(address, block)| self.change(address, block, false));
        let folded = self.folded_blocks().map(|(stack, _, size)| BlockChange {
            address: 0,
            size,
            stack,
            is_freed: false,
        });
        kept.chain(folded).for_each(take);
        self.journal = Some(Vec::new());
    }

    #[inline]
    pub(super) fn note_change(&mut self, address: u64, block: &LiveBlock, is_freed: bool) {
        if self.journal.is_some() {
            let change = self.change(address, block, is_freed);
            self.journal.get_or_insert_default().push(change);
        }
    }

    fn change(&self, address: u64, block: &LiveBlock, is_freed: bool) -> BlockChange {
        let stack = self.groups[block.group as usize].stack;
        BlockChange { address, size: block.size, stack, is_freed }
    }
}
