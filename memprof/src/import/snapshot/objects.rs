//! The plain data of a pickle, stored compactly.

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

use crate::import::stacks::Interner;

const INDEX_BITS: u32 = 28;
/// A gibibyte of values. Only a snapshot's segments, blocks and annotations are stored as such.
const MAX_STORED_VALUES: usize = 1 << 26;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    /// None, or a float or a huge integer, which no field that is read has.
    Other,
    /// A bool is 0 or 1.
    Integer(i64),
    Object(Id),
}

/// An object's kind and its index, in the four bytes that a pickle's memo spends on each object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Kind {
    /// A memo's entry for what is no object.
    Missing,
    Text,
    /// A list or a tuple.
    Sequence,
    Dict,
    /// A list or a dict that may get more items.
    Open,
    // A `Folder` makes these.
    Frame,
    Stack,
    Entry,
}

impl Id {
    pub const MISSING: Self = Self(Kind::Missing as u32);

    #[inline]
    pub fn new(kind: Kind, index: usize) -> Result<Self> {
        ensure!(index < 1 << INDEX_BITS, too_large());
        Ok(Self((kind as u32) << INDEX_BITS | index as u32))
    }

    #[inline]
    pub fn index_if(self, kind: Kind) -> Option<usize> {
        (self.0 >> INDEX_BITS == kind as u32).then_some((self.0 % (1 << INDEX_BITS)) as usize)
    }
}

impl Value {
    #[inline]
    pub fn index_if(self, kind: Kind) -> Option<usize> {
        if let Self::Object(id) = self { id.index_if(kind) } else { None }
    }

    #[inline]
    pub fn unsigned(self) -> Option<u64> {
        if let Self::Integer(number) = self { number.try_into().ok() } else { None }
    }
}

pub fn too_large() -> anyhow::Error {
    anyhow::anyhow!("it has more objects than memprof reads. Record it with a lower max_entries")
}

#[derive(Default)]
pub struct Objects {
    texts: Interner<Box<[u8]>>,
    /// The items of each sequence and dict, which ends where the next starts.
    items: Vec<Value>,
    starts: Vec<u32>,
    /// Every entry of a history has its own copy of a few pairs.
    pairs: FxHashMap<[Value; 2], Id>,
}

impl Objects {
    #[inline]
    pub fn add_text(&mut self, text: &[u8]) -> Result<Id> {
        let index = self.texts.get_index_of(text);
        Id::new(Kind::Text, index.unwrap_or_else(|| self.texts.insert_full(text.into()).0))
    }

    pub fn add_sequence(&mut self, items: &[Value]) -> Result<Id> {
        let Ok(pair) = <[Value; 2]>::try_from(items) else {
            return self.add(Kind::Sequence, items);
        };
        if let Some(&id) = self.pairs.get(&pair) {
            return Ok(id);
        }
        let id = self.add(Kind::Sequence, items)?;
        self.pairs.insert(pair, id);
        Ok(id)
    }

    /// `items` has keys and values in turn.
    pub fn add_dict(&mut self, items: &[Value]) -> Result<Id> {
        self.add(Kind::Dict, items)
    }

    pub fn bytes(&self, value: Value) -> Option<&[u8]> {
        self.texts.get_index(value.index_if(Kind::Text)?).map(|it| &**it)
    }

    pub fn text(&self, value: Value) -> Option<String> {
        self.bytes(value).map(|it| String::from_utf8_lossy(it).into())
    }

    pub fn sequence(&self, value: Value) -> Option<&[Value]> {
        value.index_if(Kind::Sequence).map(|index| self.items_of(index))
    }

    /// A dict's value for `key`, or [`Value::Other`].
    pub fn field(&self, dict: Value, key: &str) -> Value {
        let items = dict.index_if(Kind::Dict).map_or(&[][..], |index| self.items_of(index));
        // A crafted dict could be huge, and be every block of a segment.
        let mut pairs = items.as_chunks().0.iter().take(64);
        let found = pairs.find(|&&[it, _]| self.bytes(it) == Some(key.as_bytes()));
        found.map_or(Value::Other, |&[_, value]| value)
    }

    fn items_of(&self, index: usize) -> &[Value] {
        let end = self.starts.get(index + 1).map_or(self.items.len(), |&it| it as usize);
        &self.items[self.starts[index] as usize..end]
    }

    fn add(&mut self, kind: Kind, items: &[Value]) -> Result<Id> {
        ensure!(self.items.len() + items.len() <= MAX_STORED_VALUES, too_large());
        self.starts.push(self.items.len() as u32);
        self.items.extend(items);
        Id::new(kind, self.starts.len() - 1)
    }
}
