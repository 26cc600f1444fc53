//! Reads the plain data of a binary pickle in one pass. It has no way to import or call anything.
//!
//! The crates that read pickles build every object, which takes many times a snapshot's size. Here
//! a [`Folder`] replaces each frequent dict and list as soon as it is complete.

use std::io::{BufRead, ErrorKind, Read as _};

use anyhow::{Context as _, Result, anyhow, bail, ensure};

use super::objects::{Id, Kind, Objects, Value, too_large};
use crate::model::words::shortened;

const MAX_TEXT_BYTES: u64 = 16 << 20;
const MAX_STACK_VALUES: usize = 1 << 26;
const MAX_OPEN_CONTAINERS: usize = 1 << 23;
const MAX_MEMO_ENTRIES: usize = 1 << 30;
const DAMAGED: &str = "its pickle is damaged. Copy it again, in binary mode";

/// The opcodes, by the names of Python's `pickletools`.
mod op {
    pub const MARK: u8 = b'(';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const STOP: u8 = b'.';
    pub const BINBYTES: u8 = b'B';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const BINFLOAT: u8 = b'G';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const NONE: u8 = b'N';
    pub const PERSID: u8 = b'P';
    pub const BINPERSID: u8 = b'Q';
    pub const REDUCE: u8 = b'R';
    pub const BINUNICODE: u8 = b'X';
    pub const EMPTY_LIST: u8 = b']';
    pub const APPEND: u8 = b'a';
    pub const BUILD: u8 = b'b';
    pub const GLOBAL: u8 = b'c';
    pub const APPENDS: u8 = b'e';
    pub const BINGET: u8 = b'h';
    pub const INST: u8 = b'i';
    pub const LONG_BINGET: u8 = b'j';
    pub const OBJ: u8 = b'o';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const SETITEM: u8 = b's';
    pub const TUPLE: u8 = b't';
    pub const SETITEMS: u8 = b'u';
    pub const EMPTY_DICT: u8 = b'}';
    pub const PROTO: u8 = 0x80;
    pub const NEWOBJ: u8 = 0x81;
    pub const EXT1: u8 = 0x82;
    pub const EXT4: u8 = 0x84;
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE3: u8 = 0x87;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8a;
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const EMPTY_SET: u8 = 0x8f;
    pub const ADDITEMS: u8 = 0x90;
    pub const FROZENSET: u8 = 0x91;
    pub const NEWOBJ_EX: u8 = 0x92;
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const MEMOIZE: u8 = 0x94;
    pub const FRAME: u8 = 0x95;
}

/// Whether a file that starts so is a pickle of protocol 2 or later.
pub fn is_pickle(start: &[u8]) -> bool {
    matches!(start, [op::PROTO, 2..=5, ..])
}

pub trait Folder {
    /// What stands for a dict with these keys and values, if it is one to fold.
    fn dict(&mut self, pairs: &[[Value; 2]], objects: &Objects) -> Result<Option<Id>>;

    /// What stands for a complete list, if it is one to fold.
    fn list(&mut self, items: &[Value]) -> Result<Option<Id>>;

    fn append(&mut self, items: &mut Vec<Value>, item: Value) -> Result<()>;
}

#[derive(Default)]
struct Container {
    items: Vec<Value>,
    is_dict: bool,
    memo_index: Option<usize>,
    /// What it became, if the pickle referred to it while it was still on the stack.
    closed: Option<Id>,
}

struct Unpickler<'a, R, F> {
    input: R,
    objects: &'a mut Objects,
    folder: &'a mut F,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Id>,
    open: Vec<Container>,
    /// The indices in `open` that can be used again.
    spare: Vec<usize>,
    text: Vec<u8>,
}

/// Returns the pickle's root.
pub fn load(input: impl BufRead, objects: &mut Objects, folder: &mut impl Folder) -> Result<Value> {
    let (stack, marks, memo, open, spare, text) = Default::default();
    let mut unpickler = Unpickler { input, objects, folder, stack, marks, memo, open, spare, text };
    let root = unpickler.run().map_err(|error| match error.downcast_ref::<std::io::Error>() {
        Some(cause) if cause.kind() == ErrorKind::UnexpectedEof => anyhow!(
            "its pickle is cut off. The job may have been killed while it wrote; dump or copy it again"
        ),
        _ => error,
    })?;
    ensure!(
        !is_pickle(unpickler.input.fill_buf()?),
        "it has several pickles in a row. Give each snapshot a file of its own"
    );
    Ok(root)
}

impl<R: BufRead, F: Folder> Unpickler<'_, R, F> {
    fn run(&mut self) -> Result<Value> {
        loop {
            let [opcode] = self.bytes()?;
            let value = match opcode {
                op::BINGET => self.length::<1>().and_then(|index| self.recall(index))?,
                op::LONG_BINGET => self.length::<4>().and_then(|index| self.recall(index))?,
                op::BININT1 => Value::Integer(self.length::<1>()? as i64),
                op::BININT2 => Value::Integer(self.length::<2>()? as i64),
                op::BININT => Value::Integer(i32::from_le_bytes(self.bytes()?).into()),
                op::LONG1 => self.long()?,
                op::NEWTRUE | op::NEWFALSE => Value::Integer((opcode == op::NEWTRUE).into()),
                op::NONE => Value::Other,
                op::BINFLOAT => self.bytes::<8>().map(|_| Value::Other)?,
                op::SHORT_BINUNICODE | op::SHORT_BINBYTES => self.text::<1>()?,
                op::BINUNICODE | op::BINBYTES => self.text::<4>()?,
                op::EMPTY_DICT => self.open(true)?,
                op::EMPTY_LIST | op::EMPTY_SET => self.open(false)?,
                op::EMPTY_TUPLE => self.tuple(self.stack.len())?,
                op::TUPLE1..=op::TUPLE3 => {
                    self.last(usize::from(opcode - op::TUPLE1) + 1).and_then(|it| self.tuple(it))?
                }
                op::TUPLE | op::FROZENSET => self.mark().and_then(|start| self.tuple(start))?,
                op::STOP => {
                    let root = self.stack.pop().context(DAMAGED)?;
                    return self.close(root);
                }
                _ => {
                    self.apply(opcode)?;
                    continue;
                }
            };
            ensure!(self.stack.len() < MAX_STACK_VALUES, too_large());
            self.stack.push(value);
        }
    }

    /// Runs an opcode that pushes nothing.
    #[inline]
    fn apply(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            op::MARK => {
                ensure!(self.marks.len() < MAX_OPEN_CONTAINERS, too_large());
                self.marks.push(self.stack.len());
                Ok(())
            }
            op::MEMOIZE => self.memoize(self.memo.len()),
            op::BINPUT => self.length::<1>().and_then(|index| self.memoize(index)),
            op::LONG_BINPUT => self.length::<4>().and_then(|index| self.memoize(index)),
            op::SETITEMS => self.mark().and_then(|start| self.set_items(start)),
            op::SETITEM => self.last(2).and_then(|start| self.set_items(start)),
            op::APPENDS | op::ADDITEMS => self.mark().and_then(|start| self.append(start)),
            op::APPEND => self.last(1).and_then(|start| self.append(start)),
            op::PROTO => self.bytes::<1>().map(drop),
            op::FRAME => self.bytes::<8>().map(drop),
            _ => Err(self.refusal(opcode)),
        }
    }

    #[cold]
    fn refusal(&mut self, opcode: u8) -> anyhow::Error {
        let name = match opcode {
            op::GLOBAL | op::INST => {
                let lines = (&mut self.input).take(1024).lines().take(2);
                lines.map_while(Result::ok).collect::<Vec<_>>().join(".")
            }
            op::STACK_GLOBAL => {
                let names = self.stack.iter().rev().take(2).rev();
                names.filter_map(|&it| self.objects.text(it)).collect::<Vec<_>>().join(".")
            }
            op::EXT1..=op::EXT4 => "a copyreg extension".into(),
            op::PERSID | op::BINPERSID => "a persistent id".into(),
            op::REDUCE | op::BUILD | op::OBJ | op::NEWOBJ | op::NEWOBJ_EX => "a class".into(),
            _ => return anyhow!(DAMAGED),
        };
        anyhow!(
            "its pickle would load `{}`, and memprof runs no code from a file. A snapshot from \
             torch.cuda.memory._dump_snapshot() has only plain data",
            shortened(&name.escape_debug().to_string(), 100)
        )
    }

    #[inline]
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// An unsigned number of `N` bytes.
    #[inline]
    fn length<const N: usize>(&mut self) -> Result<usize> {
        let mut word = [0; 4];
        word[..N].copy_from_slice(&self.bytes::<N>()?);
        Ok(u32::from_le_bytes(word) as usize)
    }

    #[inline]
    fn read_text<const N: usize>(&mut self) -> Result<()> {
        let length = self.length::<N>()?;
        ensure!(length as u64 <= MAX_TEXT_BYTES, "its pickle has a string of over 16 MiB");
        self.text.resize(length, 0);
        Ok(self.input.read_exact(&mut self.text)?)
    }

    #[inline]
    fn text<const N: usize>(&mut self) -> Result<Value> {
        self.read_text::<N>()?;
        self.objects.add_text(&self.text).map(Value::Object)
    }

    #[inline]
    fn long(&mut self) -> Result<Value> {
        self.read_text::<1>()?;
        let is_negative = self.text.last().is_some_and(|&it| it >= 0x80);
        let mut word = [if is_negative { 0xff } else { 0 }; 8];
        while self.text.pop_if(|it| *it == word[0]).is_some() {}
        let Some(low) = word.get_mut(..self.text.len()) else { return Ok(Value::Other) };
        low.copy_from_slice(&self.text);
        Ok(Value::Integer(i64::from_le_bytes(word)))
    }

    /// Where the values since the last mark start.
    #[inline]
    fn mark(&mut self) -> Result<usize> {
        self.marks.pop().filter(|&it| it <= self.stack.len()).context(DAMAGED)
    }

    #[inline]
    fn last(&self, count: usize) -> Result<usize> {
        self.stack.len().checked_sub(count).context(DAMAGED)
    }

    #[inline]
    fn memoize(&mut self, index: usize) -> Result<()> {
        ensure!(index <= self.memo.len() + 1, DAMAGED);
        ensure!(index < MAX_MEMO_ENTRIES, too_large());
        let id = match self.stack.last().context(DAMAGED)? {
            &Value::Object(id) => id,
            _ => Id::MISSING,
        };
        if let Some(open) = id.index_if(Kind::Open) {
            ensure!(self.open[open].memo_index.replace(index).is_none(), DAMAGED);
        }
        self.memo.resize(self.memo.len().max(index + 1), Id::MISSING);
        self.memo[index] = id;
        Ok(())
    }

    #[inline]
    fn recall(&mut self, index: usize) -> Result<Value> {
        let id = *self.memo.get(index).filter(|&&it| it != Id::MISSING).context(DAMAGED)?;
        // Unless it contains itself, a container that is referred to is complete.
        Ok(Value::Object(id.index_if(Kind::Open).map_or(Ok(id), |open| self.complete(open))?))
    }

    fn open(&mut self, is_dict: bool) -> Result<Value> {
        let index = self.spare.pop().unwrap_or(self.open.len());
        if index == self.open.len() {
            ensure!(index < MAX_OPEN_CONTAINERS, too_large());
            self.open.push(Container::default());
        }
        let container = &mut self.open[index];
        (container.is_dict, container.memo_index, container.closed) = (is_dict, None, None);
        Id::new(Kind::Open, index).map(Value::Object)
    }

    fn complete(&mut self, index: usize) -> Result<Id> {
        let Container { items, is_dict, closed, .. } = &self.open[index];
        let id = match (closed, is_dict) {
            (Some(id), _) => return Ok(*id),
            (None, true) => match self.folder.dict(items.as_chunks().0, self.objects)? {
                Some(id) => id,
                None => self.objects.add_dict(items)?,
            },
            (None, false) => match self.folder.list(items)? {
                Some(id) => id,
                None => self.objects.add_sequence(items)?,
            },
        };
        self.replace(index, id);
        Ok(id)
    }

    #[inline]
    fn replace(&mut self, index: usize, id: Id) {
        let container = &mut self.open[index];
        container.items.clear();
        container.closed = Some(id);
        container.memo_index.into_iter().for_each(|it| self.memo[it] = id);
    }

    /// The final form of a value that leaves the stack.
    #[inline]
    fn close(&mut self, value: Value) -> Result<Value> {
        let Some(index) = value.index_if(Kind::Open) else { return Ok(value) };
        self.spare.push(index);
        self.complete(index).map(Value::Object)
    }

    #[inline]
    fn close_from(&mut self, start: usize) -> Result<()> {
        for position in start..self.stack.len() {
            self.stack[position] = self.close(self.stack[position])?;
        }
        Ok(())
    }

    fn tuple(&mut self, start: usize) -> Result<Value> {
        self.close_from(start)?;
        let id = self.objects.add_sequence(&self.stack[start..])?;
        self.stack.truncate(start);
        Ok(Value::Object(id))
    }

    /// The container that gets the values from `start` on.
    #[inline]
    fn target(&mut self, start: usize, is_dict: bool) -> Result<usize> {
        self.close_from(start)?;
        let value = start.checked_sub(1).map(|it| self.stack[it]);
        let index = value.and_then(|it| it.index_if(Kind::Open)).context(DAMAGED)?;
        let container = &self.open[index];
        ensure!(container.is_dict == is_dict, DAMAGED);
        ensure!(container.items.len() < MAX_STACK_VALUES, too_large());
        if container.closed.is_some() {
            bail!("its pickle has a list or a dict that contains itself, as no snapshot does");
        }
        Ok(index)
    }

    fn append(&mut self, start: usize) -> Result<()> {
        let index = self.target(start, false)?;
        let items = &mut self.open[index].items;
        self.stack.drain(start..).try_for_each(|item| self.folder.append(items, item))
    }

    /// A small dict comes in one batch, so it is folded at once.
    fn set_items(&mut self, start: usize) -> Result<()> {
        let index = self.target(start, true)?;
        let (pairs, []) = self.stack[start..].as_chunks() else { bail!(DAMAGED) };
        let is_first_batch = self.open[index].items.is_empty();
        if is_first_batch && let Some(id) = self.folder.dict(pairs, self.objects)? {
            self.replace(index, id);
            self.spare.push(index);
            self.stack[start - 1] = Value::Object(id);
        } else {
            self.open[index].items.extend(&self.stack[start..]);
        }
        self.stack.truncate(start);
        Ok(())
    }
}
