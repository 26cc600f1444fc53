//! Streams a Python pickle. serde-pickle cannot refer to a value that it has written, so it would
//! repeat the text of every frame for each block and event.

use std::hash::Hash;
use std::io::{Result, Write};

use rustc_hash::FxHashMap;

// The opcodes are from CPython's `Lib/pickle.py`. PyTorch's viewer knows these, but not all others.
const PROTO: u8 = 0x80;
const STOP: u8 = b'.';
const MARK: u8 = b'(';
const EMPTY_DICT: u8 = b'}';
const SETITEMS: u8 = b'u';
const EMPTY_LIST: u8 = b']';
const APPENDS: u8 = b'e';
const TUPLE2: u8 = 0x86;
const NEWTRUE: u8 = 0x88;
const NEWFALSE: u8 = 0x89;
const BININT: u8 = b'J';
const LONG1: u8 = 0x8a;
const BINUNICODE: u8 = b'X';
const BINGET: u8 = b'h';
const LONG_BINGET: u8 = b'j';
const LONG_BINPUT: u8 = b'r';

const PROTOCOL: u8 = 3;
/// The viewer passes a batch of list items as the arguments of one call, so a long one overflows
/// its stack. This is CPython's batch size.
const MAX_BATCH_ITEMS: usize = 1000;

/// `K` identifies a value that is written once and referred to afterwards.
pub(super) struct Pickler<W, K> {
    out: W,
    names: FxHashMap<&'static str, u32>,
    values: FxHashMap<K, u32>,
    /// For each open list, how many dicts its current batch has. `None` is an open dict.
    open: Vec<Option<usize>>,
}

impl<W: Write, K: Eq + Hash> Pickler<W, K> {
    pub fn new(mut out: W) -> Result<Self> {
        out.write_all(&[PROTO, PROTOCOL])?;
        Ok(Self {
            out,
            names: FxHashMap::default(),
            values: FxHashMap::default(),
            open: Vec::new(),
        })
    }

    pub fn finish(mut self) -> Result<()> {
        self.out.write_all(&[STOP])
    }

    /// Keys and values follow in turn.
    pub fn begin_dict(&mut self) -> Result<&mut Self> {
        if let Some(Some(count)) = self.open.last_mut() {
            *count += 1;
            if *count > MAX_BATCH_ITEMS {
                *count = 1;
                self.write(&[APPENDS, MARK])?;
            }
        }
        self.open.push(None);
        self.write(&[EMPTY_DICT, MARK])
    }

    pub fn end_dict(&mut self) -> Result<&mut Self> {
        self.open.pop();
        self.write(&[SETITEMS])
    }

    pub fn begin_list(&mut self) -> Result<&mut Self> {
        self.open.push(Some(0));
        self.write(&[EMPTY_LIST, MARK])
    }

    pub fn end_list(&mut self) -> Result<&mut Self> {
        self.open.pop();
        self.write(&[APPENDS])
    }

    pub fn boolean(&mut self, value: bool) -> Result<&mut Self> {
        self.write(&[if value { NEWTRUE } else { NEWFALSE }])
    }

    pub fn integer(&mut self, value: u64) -> Result<&mut Self> {
        if let Ok(small) = i32::try_from(value) {
            return self.write(&[BININT])?.write(&small.to_le_bytes());
        }
        // The bytes are in two's complement, so the highest bit must be clear.
        let length = value.ilog2() as usize / 8 + 1 + usize::from(value.ilog2() % 8 == 7);
        self.write(&[LONG1, length as u8])?.write(&u128::from(value).to_le_bytes()[..length])
    }

    pub fn pair(&mut self, [first, second]: [u64; 2]) -> Result<&mut Self> {
        self.integer(first)?.integer(second)?.write(&[TUPLE2])
    }

    pub fn integer_fields(&mut self, fields: &[(&'static str, u64)]) -> Result<&mut Self> {
        for &(name, value) in fields {
            self.name(name)?.integer(value)?;
        }
        Ok(self)
    }

    pub fn string(&mut self, text: &str) -> Result<&mut Self> {
        let length = u32::try_from(text.len()).map_err(std::io::Error::other)?;
        self.write(&[BINUNICODE])?.write(&length.to_le_bytes())?.write(text.as_bytes())
    }

    /// Writes a string that recurs, such as a key.
    pub fn name(&mut self, name: &'static str) -> Result<&mut Self> {
        if let Some(&index) = self.names.get(name) {
            return self.get(index);
        }
        let index = self.string(name)?.put()?;
        self.names.insert(name, index);
        Ok(self)
    }

    /// Remembers the value that was just written.
    pub fn memoize(&mut self, key: K) -> Result<()> {
        let index = self.put()?;
        self.values.insert(key, index);
        Ok(())
    }

    /// Writes a reference to a remembered value. Returns false if there is none.
    pub fn recall(&mut self, key: &K) -> Result<bool> {
        self.values.get(key).copied().map_or(Ok(false), |index| self.get(index).map(|_| true))
    }

    fn put(&mut self) -> Result<u32> {
        let index = (self.names.len() + self.values.len()) as u32;
        self.write(&[LONG_BINPUT])?.write(&index.to_le_bytes())?;
        Ok(index)
    }

    fn get(&mut self, index: u32) -> Result<&mut Self> {
        match u8::try_from(index) {
            Ok(short) => self.write(&[BINGET, short]),
            Err(_) => self.write(&[LONG_BINGET])?.write(&index.to_le_bytes()),
        }
    }

    fn write(&mut self, bytes: &[u8]) -> Result<&mut Self> {
        self.out.write_all(bytes)?;
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_back(write: impl FnOnce(&mut Pickler<&mut Vec<u8>, u64>)) -> String {
        let mut bytes = Vec::new();
        let mut pickler = Pickler::new(&mut bytes).unwrap();
        write(pickler.begin_list().unwrap());
        pickler.end_list().unwrap();
        pickler.finish().unwrap();
        serde_pickle::value_from_slice(&bytes, <_>::default()).unwrap().to_string()
    }

    #[test]
    fn integers_of_every_length_keep_their_values() {
        let values: Vec<_> = (0..64).flat_map(|bit| [1 << bit, u64::MAX >> bit]).collect();
        let read = read_back(|pickler| {
            for &value in &values {
                pickler.integer(value).unwrap();
            }
        });
        assert_eq!(read, format!("{values:?}"));
    }

    #[test]
    fn a_long_list_of_dicts_is_appended_in_batches() {
        let mut bytes = Vec::new();
        let mut pickler = Pickler::<_, u64>::new(&mut bytes).unwrap();
        pickler.begin_list().unwrap();
        for _ in 0..2500 {
            pickler.begin_dict().unwrap().end_dict().unwrap();
        }
        pickler.end_list().unwrap();
        pickler.finish().unwrap();

        let batches = bytes.split_inclusive(|&byte| byte == APPENDS);
        let lengths = batches.map(|batch| batch.iter().filter(|&&it| it == EMPTY_DICT).count());
        assert_eq!(lengths.collect::<Vec<_>>(), [1000, 1000, 500, 0]);
        let read: Vec<serde_json::Value> =
            serde_pickle::from_slice(&bytes, <_>::default()).unwrap();
        assert_eq!(read.len(), 2500);
    }

    #[test]
    fn a_reference_gives_the_remembered_value() {
        let keys: Vec<_> = (0..300).chain([0, 255, 256, 299]).collect();
        let read = read_back(|pickler| {
            for &key in &keys {
                if !pickler.recall(&key).unwrap() {
                    pickler.integer(key).unwrap().memoize(key).unwrap();
                }
            }
        });
        assert_eq!(read, format!("{keys:?}"));
    }
}
