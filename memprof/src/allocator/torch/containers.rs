//! Recognizes the two kinds of container that hold blocks, wherever they are in an object.

use rustc_hash::FxHashSet;

use crate::allocator::{MemoryReader, WORD, is_pointer};

pub const MAX_ITEMS: usize = 1 << 20;

// libstdc++'s `std::set` (`bits/stl_tree.h`, as of GCC 12). Positions are in words.
/// The comparator, a header node of `_M_color`, `_M_parent` (the root), `_M_left` (the first) and
/// `_M_right` (the last), and `_M_node_count`.
const SET_WORDS: usize = 6;
/// `_Rb_tree_header._M_header`.
const SET_HEADER: usize = 1;
/// `_Rb_tree_node_base._M_parent`, `._M_left` and `._M_right`.
const NODE_PARENT: usize = 1;
const NODE_LEFT: usize = 2;
const NODE_RIGHT: usize = 3;
/// `_Rb_tree_node._M_storage`, which holds a `Block*`.
const NODE_VALUE: usize = 4;
const NODE_WORDS: usize = 5;
/// `_S_red`, the `_M_color` of every header node.
const RED: u32 = 0;

// `sherwood_v3_table` (`c10/util/flat_hash_map.h`, as of PyTorch 2.16).
/// `entries`, `num_slots_minus_one`, a word that packs `hash_policy`, `max_lookups` and
/// `_max_load_factor`, and `num_elements`.
pub const HASH_TABLE_WORDS: usize = 4;
const MAX_LOOKUPS_SHIFT: u32 = 8;
const MAX_LOAD_FACTOR_SHIFT: u32 = 32;
const DEFAULT_MAX_LOAD_FACTOR: f32 = 0.5;
/// `sherwood_v3_entry.distance_from_desired`, an entry's first byte, in an empty slot.
const EMPTY_DISTANCE: i8 = -1;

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

    /// The word index of each `std::set`.
    pub fn sets(&self) -> impl Iterator<Item = usize> {
        (0..self.words.len()).filter(|&index| self.has_set_at(index))
    }

    /// The two words after the sets that follow one another from `index` on, if there are any.
    pub fn after_sets(&self, index: usize) -> Option<[u64; 2]> {
        let end = (index..).step_by(SET_WORDS).find(|&set| !self.has_set_at(set))?;
        self.words.get(end..)?.first_chunk().copied().filter(|_| end > index)
    }

    pub fn hash_tables(&self) -> impl Iterator<Item = HashTable> {
        (0..self.words.len()).filter_map(|index| HashTable::at(&self.words[index..]))
    }

    fn header_address(&self, set: usize) -> u64 {
        self.address.wrapping_add((set + SET_HEADER) as u64 * WORD)
    }

    fn has_set_at(&self, index: usize) -> bool {
        let Some(&[_, color, root, first, last, count]) =
            self.words.get(index..).and_then(<[u64]>::first_chunk)
        else {
            return false;
        };
        let header = self.header_address(index);
        let is_empty = [root, first, last, count] == [0, header, header, 0];
        let is_filled = [root, first, last].into_iter().all(is_pointer)
            && (1..=MAX_ITEMS as u64).contains(&count);
        color as u32 == RED && (is_empty || is_filled)
    }
}

/// The values in all the sets of `objects`. A tree that changes meanwhile may give too few.
pub fn set_values(memory: &impl MemoryReader, objects: &[&Object]) -> Vec<u64> {
    let roots = objects.iter().flat_map(|object| {
        object.sets().map(|index| {
            (object.words[index + SET_HEADER + NODE_PARENT], object.header_address(index))
        })
    });
    let mut level: Vec<(u64, u64)> = roots.collect();
    let (mut seen, mut values) = (FxHashSet::default(), Vec::new());
    // A red-black tree is at most twice as deep as a full one.
    for _ in 0..2 * (MAX_ITEMS.ilog2() + 1) {
        level.retain(|&(node, _)| is_pointer(node) && seen.len() < MAX_ITEMS && seen.insert(node));
        let spans: Vec<_> = level.iter().map(|&(node, _)| (node, NODE_WORDS)).collect();
        let words = memory.gather(&spans);
        let mut next = Vec::new();
        for (&(node, parent), fields) in level.iter().zip(words.chunks(NODE_WORDS)) {
            if fields[NODE_PARENT] == parent {
                values.push(fields[NODE_VALUE]);
                next.extend([(fields[NODE_LEFT], node), (fields[NODE_RIGHT], node)]);
            }
        }
        level = next;
    }
    values
}

/// Whether a hash table's entry holds an item.
pub fn has_value(entry: &[u64]) -> bool {
    entry[0] as i8 > EMPTY_DISTANCE
}

impl HashTable {
    /// `None` unless `words` start with a table.
    pub fn at(words: &[u64]) -> Option<Self> {
        let &[entries, mask, packed, len] = words.first_chunk::<HASH_TABLE_WORDS>()?;
        let slots = mask.checked_add(1).filter(|slots| slots.is_power_of_two())?;
        let max_lookups = usize::from((packed >> MAX_LOOKUPS_SHIFT) as u8);
        let is_table = is_pointer(entries)
            && (packed >> MAX_LOAD_FACTOR_SHIFT) as u32 == DEFAULT_MAX_LOAD_FACTOR.to_bits()
            && len <= slots
            && slots <= 4 * MAX_ITEMS as u64;
        is_table.then(|| Self { entries, slots: slots as usize + max_lookups, len })
    }

    /// The entries' address and size in words, without the end marker, if an item takes `item_words`.
    pub fn span(&self, item_words: usize) -> (u64, usize) {
        (self.entries, (self.slots - 1) * (item_words + 1))
    }

    /// The items, or none unless items of `N` words match the count, allowing for a concurrent change.
    pub fn items<const N: usize>(&self, memory: &impl MemoryReader) -> Vec<[u64; N]> {
        if self.len == 0 {
            return Vec::new();
        }
        let words = memory.gather(&[self.span(N)]);
        let distances = || words.chunks(N + 1).map(|entry| entry[0] as i8);
        if distances().any(|distance| distance < EMPTY_DISTANCE) {
            return Vec::new();
        }
        let filled = words.chunks(N + 1).filter(|entry| has_value(entry));
        let items: Vec<_> = filled.filter_map(|entry| entry.last_chunk().copied()).collect();
        if (items.len() as u64).abs_diff(self.len) <= self.len / 2 { items } else { Vec::new() }
    }
}
