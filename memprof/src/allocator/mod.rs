//! Reads a framework's allocator out of a running process, with no probe and no pause.
//!
//! Nothing here knows a version. A structure is found by the invariants that it must obey, and a
//! reading counts only if it obeys them, so the answer is right or there is none. The memory may
//! hold anything: every walk is bounded.

pub mod bfc;
pub mod torch;

#[doc(hidden)]
pub use crate::compat::allocator::*;
use crate::host::ProcessMemory;
use crate::model::{Counts, Device, PeakStat};

const WORD: u64 = 8;

/// One pool's own figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Totals {
    pub device: Device,
    pub allocated: PeakStat,
    pub reserved: Option<PeakStat>,
    pub counts: Counts,
}

/// Memory that may change as it is read.
pub trait MemoryReader {
    /// The words of each span, given as address and count, end to end. They are read in order and
    /// close together in time. What is not mapped gives zeros.
    fn gather(&self, spans: &[(u64, usize)]) -> Vec<u64>;

    fn words(&self, address: u64, count: usize) -> Vec<u64> {
        self.gather(&[(address, count)])
    }

    fn word_at(&self, address: u64) -> u64 {
        self.words(address, 1)[0]
    }

    /// Up to 128 bytes of a C string.
    fn name_at(&self, address: u64) -> String {
        let words = self.words(address, 16);
        let bytes: &[u8] = bytemuck::cast_slice(&words);
        String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
    }
}

impl MemoryReader for ProcessMemory {
    fn gather(&self, spans: &[(u64, usize)]) -> Vec<u64> {
        let mut words = vec![0; spans.iter().map(|&(_, count)| count).sum()];
        let spans = spans.iter().map(|&(address, count)| (address, count * WORD as usize));
        self.read_spans(spans, bytemuck::cast_slice_mut(&mut words));
        words
    }
}

fn is_pointer(word: u64) -> bool {
    (1 << 12..1 << 56).contains(&word) && word.is_multiple_of(WORD)
}
