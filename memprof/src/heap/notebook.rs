//! The number and the text of a notebook's cell, which exist only in the kernel's memory.

use std::time::{Duration, Instant};

use super::pages::Pages;
use super::python::{Interpreter, Python, Shape};
use crate::allocator::MemoryReader;

const TIMEOUT: Duration = Duration::from_millis(500);
const MAX_LINES: usize = 2000;
const MAX_LINE_CHARS: usize = 400;

#[derive(Debug)]
pub struct Cell {
    /// The 4 of `In[4]`.
    pub number: Option<i64>,
    pub lines: Vec<String>,
}

/// Whether IPython has made up this file name, in a kernel or in a terminal.
pub fn is_cell(file: &str) -> bool {
    file.starts_with("<ipython-input-") || file.contains("/ipykernel_")
}

/// IPython keeps the text in `linecache.cache`, and the number in its compiler's `_filename_map`.
pub fn read_cell(memory: &dyn MemoryReader, interpreter: &Interpreter, file: &str) -> Option<Cell> {
    let pages = Pages::new(memory, Instant::now() + TIMEOUT);
    let python = Python::new(&pages, interpreter);
    let modules = python.modules()?;
    let follow = |module, names: &[&str]| {
        let start = python.lookup(modules, module)?;
        python.lookup(
            names.iter().try_fold(start, |object, name| python.attribute(object, name))?,
            file,
        )
    };
    let of_shape = |shape| {
        let python = &python;
        move |&object: &u64| python.shape_of(object) == Some(shape)
    };
    // An entry is the size, the time, the lines and the name.
    let entry = follow("linecache", &["cache"]).filter(of_shape(Shape::Tuple))?;
    let lines = python.tuple_items(entry).get(2).copied().filter(of_shape(Shape::List))?;
    let lines = python.list_items(lines).into_iter().take(MAX_LINES);
    let shell = ["InteractiveShell", "_instance", "compile", "_filename_map"];
    Some(Cell {
        number: follow("IPython.core.interactiveshell", &shell).and_then(|it| python.integer(it)),
        lines: lines.map(|line| python.text(line, MAX_LINE_CHARS).unwrap_or_default()).collect(),
    })
}
