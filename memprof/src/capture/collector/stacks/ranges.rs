//! Finds the ends of PyTorch's ranges in a stripped libtorch_cpu, where the function that ends one
//! has no symbol. Operators have `RecordFunction`s too, and each is ended again by its destructor,
//! so a range's end is told by its object.

use rustc_hash::FxHashMap;

/// The ledger takes any range outside this many to have ended.
const MAX_DEPTH: usize = 64;

#[derive(Debug, Default)]
pub(super) struct RangeObjects {
    threads: FxHashMap<u32, ThreadRanges>,
}

#[derive(Debug, Default)]
struct ThreadRanges {
    /// The next object that the thread creates is that of the range which it has just entered.
    awaits_object: bool,
    open: Vec<u64>,
}

impl RangeObjects {
    pub fn on_enter(&mut self, thread: u32) {
        self.threads.entry(thread).or_default().awaits_object = true;
    }

    pub fn on_created(&mut self, thread: u32, object: u64) {
        if let Some(ranges) = self.threads.get_mut(&thread)
            && std::mem::take(&mut ranges.awaits_object)
        {
            if ranges.open.len() == MAX_DEPTH {
                ranges.open.remove(0);
            }
            ranges.open.push(object);
        }
    }

    /// Returns whether this ends one of the thread's ranges.
    pub fn on_ended(&mut self, thread: u32, object: u64) -> bool {
        let Some(ThreadRanges { open, .. }) = self.threads.get_mut(&thread) else { return false };
        open.iter().rposition(|&it| it == object).map(|index| open.remove(index)).is_some()
    }

    pub fn forget_thread(&mut self, thread: u32) {
        self.threads.remove(&thread);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_ends_once_and_only_with_its_own_object() {
        let (mut objects, range, operator) = (RangeObjects::default(), 0xa0, 0xb0);
        objects.on_enter(1);
        objects.on_created(2, operator);
        objects.on_created(1, range);
        objects.on_created(1, operator);
        let ends = [(1, operator), (2, operator), (1, range), (1, range)];
        assert_eq!(
            ends.map(|(thread, object)| objects.on_ended(thread, object)),
            [false, false, true, false]
        );
    }
}
