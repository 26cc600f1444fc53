//! Folds a snapshot's frequent objects as they are read: frames, stacks and entries of history.

use anyhow::{Context as _, Result, ensure};
use strum::VariantArray as _;

use super::entry::{Action, Entry, MAX_BYTES, Marks};
use super::objects::{Id, Kind, Objects, Value};
use super::unpickler::Folder;
use crate::import::stacks::Interner;

/// The year 2100.
const MAX_MICROSECONDS: u64 = 4_102_444_800_000_000;

/// The strings that are interned first, so that a string's index tells which it is.
#[derive(Clone, Copy, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
enum Word {
    Action,
    Addr,
    DeviceFree,
    Size,
    Stream,
    TimeUs,
    Frames,
    Filename,
    Line,
    Name,
    Alloc,
    FreeRequested,
    FreeCompleted,
    SegmentAlloc,
    SegmentFree,
    SegmentMap,
    SegmentUnmap,
    Oom,
}

type Fields = [Value; Word::Alloc as usize];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileFrame {
    pub file: Value,
    pub line: u64,
    pub function: Value,
}

pub struct Folded {
    pub frames: Interner<FileFrame>,
    /// The indices of each stack's frames, innermost first. The first stack is empty.
    pub stacks: Interner<Box<[u32]>>,
    pub streams: Interner<u64>,
    /// A list of these is stored as its first and its last.
    pub entries: Vec<Entry>,
    stack: Vec<u32>,
}

impl Folded {
    /// `objects` must be empty.
    pub fn new(objects: &mut Objects) -> Result<Self> {
        for &word in Word::VARIANTS {
            objects.add_text(<&str>::from(word).as_bytes())?;
        }
        let (frames, entries, stack) = Default::default();
        let (stacks, streams) = (Interner::from_iter([[].into()]), Interner::from_iter([0]));
        Ok(Self { frames, stacks, streams, entries, stack })
    }

    fn add_entry(&mut self, fields: &Fields, objects: &Objects) -> Result<Id> {
        let field = |word: Word| fields[word as usize];
        let action = match word(field(Word::Action)) {
            Some(Word::Alloc) => Action::Alloc,
            Some(Word::FreeRequested) => Action::FreeRequested,
            Some(Word::FreeCompleted) => Action::FreeCompleted,
            Some(Word::SegmentAlloc) => Action::SegmentAlloc,
            Some(Word::SegmentFree) => Action::SegmentFree,
            Some(Word::SegmentMap) => Action::SegmentMap,
            Some(Word::SegmentUnmap) => Action::SegmentUnmap,
            Some(Word::Oom) => Action::Oom,
            _ => Action::Other,
        };
        let number = |word: Word| {
            let number = field(word).unsigned().or((action == Action::Other).then_some(0));
            number.with_context(|| {
                let action = objects.text(field(Word::Action)).unwrap_or_default();
                let key = <&str>::from(word);
                format!("an entry `{action}` of its history has no valid `{key}`, so PyTorch did not write it")
            })
        };
        let address = number(if action == Action::Oom { Word::DeviceFree } else { Word::Addr })?;
        if let Some(last) = self.entries.last_mut()
            && (last.action, action) == (Action::FreeRequested, Action::FreeCompleted)
            && last.address == address
        {
            last.action = Action::Free;
        } else {
            let stream = self.streams.insert_full(field(Word::Stream).unsigned().unwrap_or(0)).0;
            self.entries.push(Entry {
                time: nanoseconds(field(Word::TimeUs)),
                address,
                size: number(Word::Size)?.min(MAX_BYTES),
                block_size: 0,
                stack: field(Word::Frames).index_if(Kind::Stack).unwrap_or(0) as u32,
                stream: stream.try_into().unwrap_or(0),
                action,
                marks: Marks::default(),
            });
        }
        Id::new(Kind::Entry, self.entries.len() - 1)
    }
}

/// A `time_us` field's value, or 0.
pub fn nanoseconds(microseconds: Value) -> u64 {
    microseconds.unsigned().filter(|&it| it < MAX_MICROSECONDS).map_or(0, |it| it * 1000)
}

fn word(value: Value) -> Option<Word> {
    Word::VARIANTS.get(value.index_if(Kind::Text)?).copied()
}

impl Folder for Folded {
    fn dict(&mut self, pairs: &[[Value; 2]], objects: &Objects) -> Result<Option<Id>> {
        let mut fields: Fields = [Value::Other; _];
        for &[key, value] in pairs {
            if let Some(field) = key.index_if(Kind::Text).and_then(|it| fields.get_mut(it)) {
                *field = value;
            }
        }
        let [action, file, line, function] =
            [Word::Action, Word::Filename, Word::Line, Word::Name].map(|it| fields[it as usize]);
        if action != Value::Other {
            return self.add_entry(&fields, objects).map(Some);
        }
        if file == Value::Other {
            return Ok(None);
        }
        let frame = FileFrame { file, line: line.unsigned().unwrap_or(0), function };
        Id::new(Kind::Frame, self.frames.insert_full(frame).0).map(Some)
    }

    fn list(&mut self, items: &[Value]) -> Result<Option<Id>> {
        self.stack.clear();
        let frames = items.iter().map_while(|it| it.index_if(Kind::Frame));
        self.stack.extend(frames.map(|index| index as u32));
        if self.stack.len() < items.len() {
            return Ok(None);
        }
        let index = self.stacks.get_index_of(&self.stack[..]);
        let index = index.unwrap_or_else(|| self.stacks.insert_full(self.stack[..].into()).0);
        Id::new(Kind::Stack, index).map(Some)
    }

    #[inline]
    fn append(&mut self, items: &mut Vec<Value>, item: Value) -> Result<()> {
        let last = items.last().and_then(|it| it.index_if(Kind::Entry));
        if let Some((last, next)) = last.zip(item.index_if(Kind::Entry)) {
            ensure!(
                (last..=last + 1).contains(&next),
                "its history has an entry twice, so PyTorch did not write it"
            );
            items.truncate(1);
        }
        items.push(item);
        Ok(())
    }
}
