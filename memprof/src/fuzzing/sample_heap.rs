//! Hand-made memory in the layouts of CPython 3.11 and PyTorch, for tests and the fuzzer.

use std::collections::BTreeMap;
use std::time::Duration;

use memprof_common::python::Layout;

use crate::allocator::MemoryReader;
use crate::heap::{self, Interpreter, Limits};
use crate::model::{HeapWalk, WalkFailure};

const BASE: u64 = 1 << 32;
/// The interpreter's state comes first. These are its `modules` and its youngest generation.
const STATE_WORDS: usize = 128;
const MODULES: u64 = BASE + 888;
const GC_LIST: u64 = BASE + 672;
const READY_WITH_GC: u64 = 1 << 12 | 1 << 14;
const HEAP_TYPE: u64 = 1 << 9;

/// Each method that takes objects adds to their reference counts.
#[derive(Clone, Debug)]
pub struct SampleHeap {
    pub words: Vec<u64>,
    types: BTreeMap<String, u64>,
    next_data: u64,
}

impl MemoryReader for SampleHeap {
    fn gather(&self, spans: &[(u64, usize)]) -> Vec<u64> {
        let word = |index: u64| self.words.get(index as usize).copied().unwrap_or(0);
        let span =
            |&(address, count): &(u64, usize)| (address.wrapping_sub(BASE) / 8..).take(count);
        spans.iter().flat_map(span).map(word).collect()
    }
}

impl SampleHeap {
    pub fn new() -> Self {
        let mut heap =
            Self { words: vec![0; STATE_WORDS], types: BTreeMap::new(), next_data: 1 << 40 };
        *heap.at(GC_LIST) = GC_LIST;
        *heap.at(GC_LIST + 8) = GC_LIST;
        for (name, flag) in [("type", 31), ("list", 25), ("str", 28), ("dict", 29)] {
            heap.class(name, 1 << flag);
        }
        heap
    }

    /// A job with a model, a list of tensors, a view and a cycle.
    pub fn job() -> Self {
        let mut heap = Self::new();
        let layers: Vec<_> = (0..3).map(|_| heap.linear(16)).collect();
        let layers = heap.dict(&[("0", layers[0]), ("1", layers[1]), ("2", layers[2])]);
        let model = heap.instance("Module", &[("_modules", layers)]);
        let outputs: Vec<_> = (0..40).map(|_| heap.tensor(&[2, 8], 64)).collect();
        let (kept, view) = (heap.list(&outputs), heap.tensor(&[], 4096));
        let (data, children) = (heap.tensor(&[128], 512), heap.list(&[0]));
        let node = heap.instance("Node", &[("data", data), ("children", children)]);
        heap.set_item(children, 0, node);
        heap.finish(&[("model", model), ("kept", kept), ("last", outputs[39]), ("best", view)]);
        heap
    }

    pub fn walk(&self, objects: usize) -> Result<HeapWalk, WalkFailure> {
        walk(self, objects)
    }

    pub fn at(&mut self, address: u64) -> &mut u64 {
        &mut self.words[(address - BASE) as usize / 8]
    }

    /// Makes `globals` those of `__main__`.
    pub fn finish(&mut self, globals: &[(&str, u64)]) {
        let modules =
            [("__main__", globals), ("sys", &[]), ("torch", &[])].map(|(name, globals)| {
                let dict = self.dict(globals);
                let fields = [self.own(dict)];
                (name, self.object("module", &fields))
            });
        let modules = self.dict(&modules);
        *self.at(MODULES) = self.own(modules);
    }

    pub fn list(&mut self, items: &[u64]) -> u64 {
        let owned: Vec<_> = items.iter().map(|&item| self.own(item)).collect();
        let (array, count) = (self.add(&owned), items.len() as u64);
        self.object("list", &[count, array, count])
    }

    pub fn set_item(&mut self, list: u64, index: u64, item: u64) {
        let array = *self.at(list + 24);
        *self.at(array + 8 * index) = self.own(item);
    }

    pub fn dict(&mut self, items: &[(&str, u64)]) -> u64 {
        // A table of 1,024 slots with keys of `str`, whose index takes one word here.
        let mut keys =
            vec![1, u64::from_le_bytes([10, 3, 1, 0, 0, 0, 0, 0]), 0, items.len() as u64, 0];
        for &(key, value) in items {
            let text = [key.len() as u64, 0, 0b110_0100, 0].into_iter().chain(text_words(key));
            let key = self.object("str", &text.collect::<Vec<_>>());
            keys.extend([self.own(key), self.own(value)]);
        }
        let keys = self.add(&keys);
        self.object("dict", &[items.len() as u64, 0, keys, 0])
    }

    pub fn instance(&mut self, class: &str, attributes: &[(&str, u64)]) -> u64 {
        self.class(class, HEAP_TYPE);
        let dict = self.dict(attributes);
        let fields = [self.own(dict)];
        self.object(class, &fields)
    }

    pub fn linear(&mut self, width: u64) -> u64 {
        let weight = self.tensor(&[width, width], 4 * width * width);
        let parameters = self.dict(&[("weight", weight)]);
        self.instance("Module", &[("_parameters", parameters)])
    }

    /// A float32 tensor on GPU 0, in a storage of its own.
    pub fn tensor(&mut self, shape: &[u64], storage_bytes: u64) -> u64 {
        let (data, vtable) = (self.next_data, self.vtable("N3c1011StorageImplE"));
        self.next_data += storage_bytes;
        let storage = self.add(&[vtable, 1, data, 0, data, 1, storage_bytes]);
        let mut fields = [0; 22];
        (fields[0], fields[1], fields[2]) = (self.vtable("N3c1010TensorImplE"), 1, storage);
        (fields[6], fields[7]) = (u64::MAX, shape.len() as u64);
        fields[8..][..shape.len()].copy_from_slice(shape);
        (fields[19], fields[20]) = (shape.iter().product(), 6);
        let tensor = self.add(&fields);
        self.object("torch._C.TensorBase", &[tensor])
    }

    pub fn own(&mut self, object: u64) -> u64 {
        if object != 0 {
            *self.at(object) += 1;
        }
        object
    }

    fn add(&mut self, words: &[u64]) -> u64 {
        self.words.extend(words);
        BASE + 8 * (self.words.len() - words.len()) as u64
    }

    /// Adds an object with no references to it, at the end of the collector's list.
    fn object(&mut self, class: &str, fields: &[u64]) -> u64 {
        let (class, last) = (self.class(class, 0), *self.at(GC_LIST + 8));
        let link = self.add(&[&[GC_LIST, last, 0, class], fields].concat());
        *self.at(last) = link;
        *self.at(GC_LIST + 8) = link;
        link + 16
    }

    fn class(&mut self, name: &str, flags: u64) -> u64 {
        if let Some(&known) = self.types.get(name) {
            return known;
        }
        let (text, class) = (self.add(&text_words(name)), self.add(&[0; 48]));
        self.types.insert(name.into(), class);
        let (mro, has_dict) = (self.add(&[1, 0, 1, class]), flags == HEAP_TYPE || name == "module");
        let fields =
            [(0, 1), (8, self.types["type"]), (24, text), (32, 24), (168, flags | READY_WITH_GC)];
        for (offset, value) in
            fields.into_iter().chain([(288, 16 * u64::from(has_dict)), (344, mro)])
        {
            *self.at(class + offset) = value;
        }
        class
    }

    fn vtable(&mut self, name: &str) -> u64 {
        if !self.types.contains_key(name) {
            let text = self.add(&text_words(name));
            let type_info = self.add(&[0, text, 0, 0]);
            let vtable = self.add(&[type_info, 0, 0, 0, 0, 0, 0]) + 8;
            self.types.insert(name.into(), vtable);
        }
        self.types[name]
    }
}

/// Walks memory that is laid out as a [`SampleHeap`] is.
pub fn walk(memory: &dyn MemoryReader, objects: usize) -> Result<HeapWalk, WalkFailure> {
    let layout = Layout { minor_version: 11, ascii_text: 48, wide_text: 72, ..Layout::default() };
    let interpreter = Interpreter { layout, state: BASE, threads: Vec::new() };
    heap::walk(
        memory,
        &interpreter,
        &BTreeMap::new(),
        Limits { time: Duration::from_secs(8), objects },
    )
}

/// `text` and a terminating zero.
fn text_words(text: &str) -> Vec<u64> {
    let mut words = vec![0; text.len() / 8 + 1];
    bytemuck::cast_slice_mut(&mut words)[..text.len()].copy_from_slice(text.as_bytes());
    words
}
