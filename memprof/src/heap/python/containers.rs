//! The items of the built-in containers, and an instance's attributes.
//!
//! The container that leaks is also the one that moves its items as it is read. So a large one is
//! read past the cache, and again if its header has changed meanwhile.

use super::offsets::{OB_SIZE, OB_TYPE};
use super::reader::Python;
use super::types::{Shape, Type};

/// The most items that are read of one container.
pub const MAX_ITEMS: u64 = 1 << 21;
const MAX_CACHED_WORDS: u64 = 24;
const MAX_ATTEMPTS: usize = 8;

/// `PyListObject.ob_item` (`Include/cpython/listobject.h`).
const LIST_ITEMS: u64 = 24;
/// `PyDictObject.ma_keys`, which `ma_values` follows (`Include/cpython/dictobject.h`).
const DICT_KEYS: u64 = 32;
/// `PySetObject.mask` and `.table` (`Include/cpython/setobject.h`).
const SET_MASK: u64 = 32;
const SET_TABLE: u64 = 40;
/// `dequeobject.leftblock` and `BLOCKLEN` (`Modules/_collectionsmodule.c`).
const DEQUE_LEFT_BLOCK: u64 = 24;
const DEQUE_BLOCK_ITEMS: usize = 64;
/// `PyArrayObject_fields` (NumPy's `ndarraytypes.h`).
const ARRAY_DATA: u64 = 16;
const ARRAY_DIMENSION_COUNT: u64 = 24;
const ARRAY_DIMENSIONS: u64 = 32;
pub const ARRAY_BASE: u64 = 48;
const ARRAY_DESCRIPTOR: u64 = 56;
const ARRAY_FLAGS: u64 = 64;
const ARRAY_OWNS_DATA: u64 = 4;
const DESCRIPTOR_KIND: u64 = 24;
/// The words before an instance with a managed dict (`Include/internal/pycore_object.h`).
const MANAGED_DICT: u64 = -24_i64 as u64;
const MANAGED_VALUES_3_11: u64 = -32_i64 as u64;
/// `PyDictValues.valid`, from 3.13.
const VALUES_VALID: u64 = 3;

/// A `PyDictKeysObject` (`Include/internal/pycore_dict.h`; `Objects/dict-common.h` up to 3.10).
struct KeyTable {
    entries: u64,
    count: u64,
    /// An entry ends in its key and its value, and has its hash before them if it is of 3 words.
    entry_words: u64,
}

pub enum Attributes {
    Dict(u64),
    /// Names and values, for an instance that has yet to need a dict.
    Inline(Vec<(u64, u64)>),
}

impl Python<'_> {
    /// The length of a list, tuple, dict or deque, or a set's filled slots.
    pub fn len(&self, container: u64) -> u64 {
        self.pages.word(container, OB_SIZE)
    }

    pub fn list_items(&self, list: u64) -> Vec<u64> {
        self.read_stable(list, |[.., size, items, capacity, _]| {
            (size <= capacity).then_some((items, size, LIST_ITEMS))
        })
    }

    pub fn tuple_items(&self, tuple: u64) -> Vec<u64> {
        let (items, count) =
            (tuple.wrapping_add(self.offsets.tuple_items), self.len(tuple).min(MAX_ITEMS));
        // A false length would make references of whatever follows the tuple.
        let is_whole = count <= MAX_CACHED_WORDS
            || self.type_of(self.pages.word(items, count * 8 - 8)).is_some();
        self.pages.words(items, if is_whole { count } else { 0 })
    }

    pub(super) fn set_items(&self, set: u64) -> impl Iterator<Item = u64> {
        let table = |header: [u64; 6]| {
            let slots = header[SET_MASK as usize / 8].checked_add(1)?;
            slots.is_power_of_two().then_some((header[5], slots.saturating_mul(2), SET_TABLE))
        };
        self.read_stable(set, table).into_iter().step_by(2)
    }

    /// Each key with its value.
    pub fn dict_items(&self, dict: u64) -> Vec<(u64, u64)> {
        self.dict_items_and_kind(dict).0
    }

    /// The items, and whether all keys are known to be strings.
    pub(super) fn dict_items_and_kind(&self, dict: u64) -> (Vec<(u64, u64)>, bool) {
        let (mut width, mut values) = (2, 0);
        let words = self.read_stable(dict, |[.., keys, split_values]| {
            let table = self.key_table(keys)?;
            (width, values) = (table.entry_words as usize, split_values);
            Some((table.entries, table.count * table.entry_words, DICT_KEYS))
        });
        if values != 0 {
            return (self.split_items(self.pages.word(dict, DICT_KEYS), values), true);
        }
        let items = words.chunks_exact(width).map(|entry| (entry[width - 2], entry[width - 1]));
        (items.filter(|&(_, value)| value != 0).collect(), width == 2)
    }

    /// The value for a `str` key, if `dict` is a dict and has one.
    pub fn lookup(&self, dict: u64, key: &str) -> Option<u64> {
        (self.shape_of(dict)? == Shape::Dict).then_some(())?;
        self.dict_items(dict).into_iter().find(|it| self.is_text(it.0, key)).map(|it| it.1)
    }

    /// An attribute that `object` itself has, and not its class.
    pub fn attribute(&self, object: u64, name: &str) -> Option<u64> {
        match self.attributes(object, &*self.type_of(object)?) {
            Attributes::Dict(dict) => self.lookup(dict, name),
            Attributes::Inline(items) => {
                items.into_iter().find(|it| self.is_text(it.0, name)).map(|it| it.1)
            }
        }
    }

    /// The dict is 0 if the object has none.
    pub(super) fn attributes(&self, object: u64, class: &Type) -> Attributes {
        let word = |offset| self.pages.word(object, offset);
        if !class.has_managed_dict {
            return Attributes::Dict(match class.dict_offset {
                0 => 0,
                offset @ 1.. => word(offset as u64),
                offset => {
                    let items = (word(OB_SIZE) as i64).unsigned_abs().wrapping_mul(class.item_size);
                    let size = class.basic_size.wrapping_add(items).wrapping_add(7) & !7;
                    word(size.wrapping_add_signed(offset))
                }
            });
        }
        let dict = word(MANAGED_DICT);
        let values = match self.version() {
            12 if dict % 2 == 1 => dict.wrapping_add(1),
            _ if dict != 0 => 0,
            11 => word(MANAGED_VALUES_3_11),
            _ if class.has_inline_values => Some(object.wrapping_add(class.basic_size))
                .filter(|&values| self.pages.byte(values, VALUES_VALID) == 1)
                .unwrap_or(0),
            _ => 0,
        };
        if values == 0 {
            return Attributes::Dict(dict);
        }
        let keys = self.pages.word(word(OB_TYPE), self.offsets.cached_keys);
        Attributes::Inline(self.split_items(keys, values))
    }

    /// The items of a dict that shares its keys with the other instances of a class.
    fn split_items(&self, keys: u64, values: u64) -> Vec<(u64, u64)> {
        let Some(KeyTable { entries, count, entry_words }) = self.key_table(keys) else {
            return Vec::new();
        };
        // From 3.13, the values begin with their capacity.
        let capacity = if self.version() < 13 { u8::MAX } else { self.pages.byte(values, 0) };
        let item = |index| {
            let key = self.pages.word(entries, ((index + 1) * entry_words - 2) * 8);
            (key, self.pages.word(values, self.offsets.dict_values + index * 8))
        };
        (0..count.min(capacity.into())).map(item).filter(|&(_, value)| value != 0).collect()
    }

    fn key_table(&self, keys: u64) -> Option<KeyTable> {
        let word = |offset| self.pages.word(keys, offset);
        let (slots, count, header_and_index_bytes, entry_words) = if self.version() < 11 {
            let slots = Some(word(8)).filter(|it| it.is_power_of_two() && *it <= 1 << 31)?;
            let index_bytes = [0xff, 0xffff].iter().filter(|&&most| slots > most).count();
            (slots, word(32), 40 + (slots << index_bytes), 3)
        } else {
            let [log_slots, log_index_bytes, kind, ..] = word(8).to_le_bytes();
            (log_slots <= 31 && log_index_bytes <= 33 && kind <= 2).then_some(())?;
            (1 << log_slots, word(24), 32 + (1 << log_index_bytes), if kind == 0 { 3 } else { 2 })
        };
        let entries = keys.wrapping_add(header_and_index_bytes);
        (count <= slots).then_some(KeyTable { entries, count, entry_words })
    }

    /// Reads the array that `locate` finds from a container's first words. It gives the array's
    /// address, its length in words, and the offset of the word that changes when the array moves.
    fn read_stable(
        &self,
        container: u64,
        mut locate: impl FnMut([u64; 6]) -> Option<(u64, u64, u64)>,
    ) -> Vec<u64> {
        let mut header = std::array::from_fn(|index| self.pages.word(container, index as u64 * 8));
        for _ in 0..MAX_ATTEMPTS {
            let Some((array, count, pointer)) = locate(header) else { break };
            if count <= MAX_CACHED_WORDS {
                return self.pages.words(array, count);
            }
            let count = count.min(3 * MAX_ITEMS) as usize;
            let mut words = self.pages.fresh(&[(array, count), (container, header.len())]);
            let before = header[pointer as usize / 8];
            header.copy_from_slice(&words.split_off(count));
            if header[pointer as usize / 8] == before {
                return words;
            }
            self.pages.forget(header[pointer as usize / 8]);
        }
        Vec::new()
    }

    pub(super) fn deque_items(&self, deque: u64) -> Vec<u64> {
        let read = || {
            // These are `ob_size`, `leftblock`, `rightblock` and `leftindex`.
            let header = self.pages.fresh(&[(deque + OB_SIZE, 4)]);
            let (size, mut block) = (header[0].min(MAX_ITEMS) as usize, header[1]);
            let (mut items, mut start) = (Vec::new(), header[3] as usize % DEQUE_BLOCK_ITEMS);
            while items.len() < size && block != 0 {
                // A block has its items between the links to its two neighbors.
                let words = self.pages.fresh(&[(block.wrapping_add(8), DEQUE_BLOCK_ITEMS + 1)]);
                items.extend(words[start..DEQUE_BLOCK_ITEMS].iter().take(size - items.len()));
                (block, start) = (words[DEQUE_BLOCK_ITEMS], 0);
            }
            (self.pages.fresh(&[(deque + DEQUE_LEFT_BLOCK, 1)])[0] == header[1]).then_some(items)
        };
        (0..MAX_ATTEMPTS).find_map(|_| read()).unwrap_or_default()
    }

    /// The items of a NumPy array that owns objects, and whether it has one dimension.
    pub(super) fn array_items(&self, array: u64) -> (Vec<u64>, bool) {
        let word = |offset| self.pages.word(array, offset);
        if self.pages.byte(word(ARRAY_DESCRIPTOR), DESCRIPTOR_KIND) != b'O'
            || word(ARRAY_FLAGS) & ARRAY_OWNS_DATA == 0
        {
            return (Vec::new(), false);
        }
        let sizes = self.pages.words(word(ARRAY_DIMENSIONS), word(ARRAY_DIMENSION_COUNT) % 64);
        let count = sizes.iter().fold(1_u64, |count, &size| count.saturating_mul(size));
        (self.pages.words(word(ARRAY_DATA), count.min(MAX_ITEMS)), sizes.len() == 1)
    }
}
