//! Reads a request from PyTorch's `struct Block` (`c10/cuda/CUDACachingAllocator.cpp`).
//!
//! The hook that reports an allocation is not given its block, but its caller has just used it, so
//! a register or a word of the caller's frame still points there. Which one is up to the compiler,
//! so a candidate counts only if its fields repeat the hook's arguments.

/// How many words of a block hold the fields that are read, in any layout.
pub const WORDS: usize = MAX_SIZE_INDEX + PTR_AFTER_SIZE + 1;

/// The words of `Block.device` and `Block.stream`.
const DEVICE: usize = 0;
const STREAM: usize = 1;
/// `Block.size` is word 6 up to PyTorch 2.6, 7 in 2.11 and 8 in 2.16. With word 10, a stale pointer
/// to malloc's header could be taken for the block that follows it.
const MIN_SIZE_INDEX: usize = 6;
const MAX_SIZE_INDEX: usize = 9;
/// `Block.requested_size` and `Block.ptr`, counted from `Block.size`.
const REQUESTED_AFTER_SIZE: usize = 1;
const PTR_AFTER_SIZE: usize = 3;
/// What `operator new` guarantees.
const ALIGNMENT: u64 = 16;
/// User addresses on x86-64 are below this, even with five-level paging.
const MAX_ADDRESS: u64 = 1 << 56;
const PAGE_BYTES: u64 = 4096;
/// A `c10::Device` takes this much of its register: a type, of which 0 is the CPU, and an index.
const DEVICE_BITS: u32 = 16;

/// The arguments of `reportMemoryUsageToProfiler(ptr, size, allocated, reserved, device)`.
type Arguments = [u64; 6];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockRequest {
    /// 0 if the request is unknown.
    pub size: u64,
    pub stream: u64,
}

impl BlockRequest {
    /// The request in `words`, if they are the block that `arguments` report.
    #[inline(always)]
    pub fn find(words: &[u64; WORDS], arguments: &Arguments) -> Option<Self> {
        let [address, block_size, _, _, device, _] = *arguments;
        let stream = words[STREAM];
        if words[DEVICE] as u8 != (device >> 8) as u8 || stream >= MAX_ADDRESS {
            return None;
        }
        for index in MIN_SIZE_INDEX..MAX_SIZE_INDEX + 1 {
            if words[index] == block_size && words[index + PTR_AFTER_SIZE] == address {
                let size = words[index + REQUESTED_AFTER_SIZE];
                return (size != 0 && size <= block_size).then_some(Self { size, stream });
            }
        }
        None
    }

    /// Puts the request in the bits that the hook's arguments leave unused.
    #[inline(always)]
    pub fn store(self, arguments: &mut Arguments) {
        arguments[4] = self.size << DEVICE_BITS | u64::from(arguments[4] as u16);
        arguments[5] = self.stream;
    }

    /// What [`Self::store`] put there, unless that is unknown.
    pub fn load(arguments: &Arguments) -> Option<Self> {
        let size = arguments[4] >> DEVICE_BITS;
        (size != 0).then_some(Self { size, stream: arguments[5] })
    }
}

#[inline(always)]
pub fn is_gpu_allocation(arguments: &Arguments) -> bool {
    arguments[1] as i64 > 0 && arguments[4] as u8 != 0
}

/// Reading any other word would only cost a page fault.
#[inline(always)]
pub fn may_point_to_block(word: u64) -> bool {
    (PAGE_BYTES..MAX_ADDRESS).contains(&word) && word.is_multiple_of(ALIGNMENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: u64 = 0x7f00_0000_0200;
    const REQUEST: BlockRequest = BlockRequest { size: 1000, stream: 0x5570_1230 };
    /// 1,024 bytes on `cuda:2`, with garbage in the bits that are unused.
    const ARGUMENTS: Arguments = [ADDRESS, 1024, 4096, 8192, 0xdead_beef_0201, 77];

    fn block(size_index: usize) -> [u64; WORDS] {
        let mut words = [0x9000; WORDS];
        words[..2].copy_from_slice(&[0xaa02, REQUEST.stream]);
        words[size_index..][..4].copy_from_slice(&[1024, REQUEST.size, 0x5000, ADDRESS]);
        words
    }

    #[test]
    fn a_request_is_found_in_each_versions_layout() {
        for size_index in [6, 7, 8] {
            assert_eq!(BlockRequest::find(&block(size_index), &ARGUMENTS), Some(REQUEST));
        }
    }

    #[test]
    fn a_block_that_disagrees_with_the_arguments_has_no_request() {
        let changes = [(0, 3), (1, u64::MAX), (8, 512), (9, 0), (9, 1025), (11, ADDRESS + 512)];
        for (index, value) in changes {
            let mut words = block(8);
            words[index] = value;
            assert_eq!(BlockRequest::find(&words, &ARGUMENTS), None, "word {index}");
        }
    }

    #[test]
    fn mallocs_header_before_a_block_is_not_the_block() {
        let mut words = [2; WORDS];
        words[2..].copy_from_slice(&block(8)[..WORDS - 2]);
        assert_eq!(BlockRequest::find(&words, &ARGUMENTS), None);
    }

    #[test]
    fn a_stored_request_replaces_the_garbage_and_keeps_the_arguments() {
        for (stored, loaded) in [(REQUEST, Some(REQUEST)), (BlockRequest::default(), None)] {
            let mut arguments = ARGUMENTS;
            stored.store(&mut arguments);
            assert_eq!(BlockRequest::load(&arguments), loaded);
            assert_eq!((&arguments[..4], arguments[4] as u16), (&ARGUMENTS[..4], 0x0201));
        }
    }

    #[test]
    fn frees_and_host_blocks_are_not_gpu_allocations() {
        let is_wanted = |size: i64, device| is_gpu_allocation(&[0, size as u64, 0, 0, device, 0]);
        assert!(is_wanted(512, 0x0001));
        assert!(!is_wanted(-512, 0x0001) && !is_wanted(512, 0xff00));
    }
}
