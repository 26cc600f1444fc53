//! Names a frame in a notebook by its cell, in place of the file that IPython makes up.

use rustc_hash::FxHashMap;

use super::sources::source_line;
use crate::capture::heap::interpreter;
use crate::cpython::Runtime;
use crate::heap::notebook::{self, Cell};
use crate::host::ProcessMemory;
use crate::host::job_timeout::{self, JobResource};
use crate::model::Frame;

const MAX_CACHED_CELLS: usize = 64;

pub struct CellCache {
    pid: u32,
    runtime: Runtime,
    cells: FxHashMap<String, Option<Cell>>,
}

impl CellCache {
    pub fn new(pid: u32, runtime: Runtime) -> Self {
        Self { pid, runtime, cells: FxHashMap::default() }
    }

    /// The frame with its cell and its line's text. `None` if it is in no cell that can be read.
    pub fn locate(&mut self, frame: &Frame) -> Option<Frame> {
        let file = frame.file.as_ref().filter(|file| notebook::is_cell(file))?;
        // A cell that is run again keeps its file name and gets a new number.
        let is_new_run = frame.function.as_deref() == Some("<module>");
        if is_new_run || !self.cells.contains_key(file) {
            if self.cells.len() == MAX_CACHED_CELLS {
                self.cells.clear();
            }
            let (pid, runtime, name) = (self.pid, self.runtime, file.clone());
            let read = move || {
                let memory = ProcessMemory::open_or_empty(pid);
                notebook::read_cell(&memory, &interpreter(runtime, &memory), &name)
            };
            let cell = job_timeout::call(pid, JobResource::Process, read).ok().flatten();
            self.cells.insert(file.clone(), cell);
        }
        let cell = self.cells[file].as_ref()?;
        let line = frame.line.and_then(|line| cell.lines.get((line as usize).checked_sub(1)?));
        Some(Frame {
            file: Some(cell.number.map_or(file.clone(), |number| format!("Cell In[{number}]"))),
            source: line.map(|line| source_line(line)),
            ..frame.clone()
        })
    }
}
