//! A pool's free blocks, in the order in which the allocator prefers them.
//!
//! Every request changes this set up to four times, and one B-tree took most of a replay's time.
//! So sizes fall into narrow classes, and most classes hold one block, which needs no tree.

use std::collections::BTreeSet;

/// Size, segment, offset and slot.
pub type Entry = (u64, u64, u64, u32);

const MIN_CLASS_BYTES: u64 = 512;
/// Each power of two has two to this power of classes.
const CLASS_BITS: u32 = 2;

#[derive(Clone, Debug, Default)]
pub struct FreeSet {
    classes: Vec<Class>,
    /// A bit for each class that has an entry.
    occupied: u128,
}

#[derive(Clone, Debug, Default)]
struct Class {
    first: Option<Entry>,
    rest: BTreeSet<Entry>,
}

fn class_of(size: u64) -> usize {
    let size = size.max(MIN_CLASS_BYTES);
    let (power, fraction) =
        (size.ilog2(), (size >> (size.ilog2() - CLASS_BITS)) as u32 % (1 << CLASS_BITS));
    (((power - MIN_CLASS_BYTES.ilog2()) << CLASS_BITS) + fraction).min(u128::BITS - 1) as usize
}

impl FreeSet {
    pub fn insert(&mut self, entry: Entry) {
        let index = class_of(entry.0);
        if self.classes.len() <= index {
            self.classes.resize_with(index + 1, Class::default);
        }
        let class = &mut self.classes[index];
        if let Some(first) = class.first.replace(entry) {
            class.first = Some(first.min(entry));
            class.rest.insert(first.max(entry));
        }
        self.occupied |= 1 << index;
    }

    pub fn remove(&mut self, entry: &Entry) {
        let index = class_of(entry.0);
        let class = &mut self.classes[index];
        if class.first != Some(*entry) {
            class.rest.remove(entry);
        } else if class.rest.is_empty() {
            class.first = None;
            self.occupied &= !(1 << index);
        } else {
            class.first = class.rest.pop_first();
        }
    }

    /// The first entry from `start` on.
    pub fn first_from(&self, start: Entry) -> Option<Entry> {
        let index = class_of(start.0);
        let Class { first, rest } = self.classes.get(index)?;
        match *first {
            Some(first) if first >= start => Some(first),
            _ if rest.last().is_some_and(|last| *last >= start) => {
                rest.range(start..).next().copied()
            }
            _ => {
                let higher = (self.occupied >> index >> 1).trailing_zeros();
                self.classes.get(index + 1 + higher as usize)?.first
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn size() -> impl Strategy<Value = u64> {
        (1..16_u64, 0..50_u32).prop_map(|(factor, bits)| factor << bits)
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn it_finds_what_one_tree_would(steps in prop::collection::vec((size(), 0..3_u64, size(), any::<bool>()), 1..400)) {
            let (mut set, mut tree) = (FreeSet::default(), BTreeSet::new());
            for (size, segment, wanted, takes) in steps {
                if tree.insert((size, segment, 0, 0)) {
                    set.insert((size, segment, 0, 0));
                }
                let found = set.first_from((wanted, 1, 0, 0));
                prop_assert_eq!(found.as_ref(), tree.range((wanted, 1, 0, 0)..).next());
                if let Some(found) = found.filter(|_| takes) {
                    tree.remove(&found);
                    set.remove(&found);
                }
            }
        }
    }
}
