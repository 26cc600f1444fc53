//! Recognizes the two kinds of container that hold blocks, wherever they are in an object.

use rustc_hash::FxHashSet;

use crate::allocator::{MemoryReader, WORD, is_pointer};

pub const MOST_ITEMS: usize = 1 << 20;
/// A `std::set` of libstdc++: a comparator, and a header of colour, root, first, last and count.
const SET_WORDS: usize = 6;
/// Colour, parent, left, right and the value.
const NODE_WORDS: usize = 5;

/// A copy of the start of an object, and perhaps of what follows it.
pub struct Object {
    pub address: u64,
    pub words: Vec<u64>,
}

/// A `ska::flat_hash_set` or `flat_hash_map`.
pub struct HashTable {
    entries: u64,
    slots: usize,
    pub len: u64,
}

impl Object {
    pub fn read(memory: &impl MemoryReader, address: u64, count: usize) -> Self {
        Self { address, words: memory.words(address, count) }
    }

    pub fn index_of(&self, address: u64) -> Option<usize> {
        Some((address.checked_sub(self.address)? / WORD) as usize).filter(|&i| i < self.words.len())
    }

    /// Where each `std::set` starts.
    pub fn sets(&self) -> impl Iterator<Item = usize> {
        (0..self.words.len()).filter(|&index| self.has_set_at(index))
    }

    /// The two words after the sets that follow one another from `index` on, if there are any.
    pub fn after_sets(&self, index: usize) -> Option<[u64; 2]> {
        let end = (index..).step_by(SET_WORDS).find(|&place| !self.has_set_at(place))?;
        self.words.get(end..)?.first_chunk().copied().filter(|_| end > index)
    }

    pub fn hash_tables(&self) -> impl Iterator<Item = HashTable> {
        (0..self.words.len()).filter_map(|index| HashTable::at(&self.words[index..]))
    }

    fn has_set_at(&self, index: usize) -> bool {
        let Some(&[_, colour, root, first, last, count]) =
            self.words.get(index..).and_then(<[u64]>::first_chunk)
        else {
            return false;
        };
        let header = self.address.wrapping_add((index as u64 + 1) * WORD);
        let is_empty = [root, first, last, count] == [0, header, header, 0];
        let is_filled = [root, first, last].into_iter().all(is_pointer)
            && (1..=MOST_ITEMS as u64).contains(&count);
        colour as u32 == 0 && (is_empty || is_filled)
    }
}

/// The values in all the sets of `objects`. A tree that changes meanwhile may give too few.
pub fn set_values(memory: &impl MemoryReader, objects: &[&Object]) -> Vec<u64> {
    let roots = objects.iter().flat_map(|object| {
        object.sets().map(|index| {
            (object.words[index + 2], object.address.wrapping_add((index as u64 + 1) * WORD))
        })
    });
    let mut level: Vec<(u64, u64)> = roots.collect();
    let (mut seen, mut values) = (FxHashSet::default(), Vec::new());
    // A red-black tree is at most twice as deep as a full one.
    for _ in 0..2 * (MOST_ITEMS.ilog2() + 1) {
        level.retain(|&(node, _)| is_pointer(node) && seen.len() < MOST_ITEMS && seen.insert(node));
        let spans: Vec<_> = level.iter().map(|&(node, _)| (node, NODE_WORDS)).collect();
        let words = memory.gather(&spans);
        let mut next = Vec::new();
        for (&(node, parent), fields) in level.iter().zip(words.chunks(NODE_WORDS)) {
            if fields[1] == parent {
                values.push(fields[4]);
                next.extend([(fields[2], node), (fields[3], node)]);
            }
        }
        level = next;
    }
    values
}

impl HashTable {
    /// Its words are the entries, the slots less one, the probe limit and load factor, and the count.
    pub fn at(words: &[u64]) -> Option<Self> {
        let &[entries, mask, policy, len] = words.first_chunk()?;
        let slots = mask.checked_add(1).filter(|slots| slots.is_power_of_two())?;
        let overflow = usize::from((policy >> 8) as u8);
        let is_table = is_pointer(entries)
            && (policy >> 32) as u32 == 0.5_f32.to_bits()
            && len <= slots
            && slots <= 4 * MOST_ITEMS as u64;
        is_table.then(|| Self { entries, slots: slots as usize + overflow, len })
    }

    /// The address of its entries and how many words they take, if each item is of `item_words`.
    pub fn span(&self, item_words: usize) -> (u64, usize) {
        (self.entries, (self.slots - 1) * (item_words + 1))
    }

    /// Nothing unless entries of `N` words explain its count, give or take a change under way.
    pub fn items<const N: usize>(&self, memory: &impl MemoryReader) -> Vec<[u64; N]> {
        if self.len == 0 {
            return Vec::new();
        }
        let words = memory.gather(&[self.span(N)]);
        // Each opens with its distance from its own slot, or -1 if it is empty.
        let distances = || words.chunks(N + 1).map(|entry| entry[0] as i8);
        if distances().any(|distance| distance < -1) {
            return Vec::new();
        }
        let filled = words.chunks(N + 1).filter(|entry| entry[0] as i8 >= 0);
        let items: Vec<_> = filled.filter_map(|entry| entry.last_chunk().copied()).collect();
        if (items.len() as u64).abs_diff(self.len) <= self.len / 2 { items } else { Vec::new() }
    }
}
