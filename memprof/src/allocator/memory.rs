//! Reads a process's memory as 64-bit words.

use crate::host::{ProcessMemory, confinement};

pub const WORD: u64 = 8;

/// Memory that may change as it is read.
pub trait MemoryReader {
    /// Reads the words of each span (an address and a count), end to end. The spans are read in
    /// order and close together in time. Unmapped memory reads as zeros.
    fn gather(&self, spans: &[(u64, usize)]) -> Vec<u64>;

    fn words(&self, address: u64, count: usize) -> Vec<u64> {
        self.gather(&[(address, count)])
    }

    /// Like [`Self::words`], into a buffer.
    fn fill(&self, address: u64, words: &mut [u64]) {
        words.copy_from_slice(&self.words(address, words.len()));
    }

    /// Whether each call costs far more than the bytes that it copies.
    fn has_costly_calls(&self) -> bool {
        false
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

    fn fill(&self, address: u64, words: &mut [u64]) {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(words);
        bytes.fill(0);
        self.read_spans([(address, bytes.len())].into_iter(), bytes);
    }

    fn has_costly_calls(&self) -> bool {
        confinement::is_in_gvisor()
    }
}

/// Whether `word` could be an aligned user-space address: above the null page, and below the
/// limit of five-level paging.
pub fn is_pointer(word: u64) -> bool {
    (1 << 12..1 << 56).contains(&word) && word.is_multiple_of(WORD)
}
