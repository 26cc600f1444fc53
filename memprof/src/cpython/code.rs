//! A code object, checked and decoded.

use memprof_common::python::{Code, Memory, Text};

use super::Build;
use super::line_table::{self, CODE_UNIT_BYTES};

#[derive(Debug)]
pub struct Function {
    pub file: String,
    pub name: String,
    build: Build,
    address: u64,
    first_line: u32,
    first_traceable: u32,
    line_table: Vec<u8>,
    /// The table's full size, which may be more than has been copied.
    line_table_size: u64,
}

impl Function {
    /// `None` unless `copy` is a code object of the interpreter loaded at `load_address`. `memory`
    /// is the process's, if it is still running, and supplies what the kernel could not copy.
    pub fn new(copy: &Code, build: Build, load_address: u64, memory: &impl Memory) -> Option<Self> {
        if copy.faults != 0 {
            // Built-in names can lie in pages that the process has never touched.
            let mut again = Box::new(*copy);
            again.read(memory, &build.layout, copy.address);
            let is_same = copy.object_type == 0
                || (again.line_table_address, again.first_line)
                    == (copy.line_table_address, copy.first_line);
            return (again.faults == 0 && is_same)
                .then(|| Self::new(&again, build, load_address, memory))?;
        }
        if copy.object_type != load_address.wrapping_add(build.code_type) {
            return None;
        }
        let line_table =
            copy.line_table.iter().copied().take(copy.line_table_size as usize).collect();
        let (file, name) = (text(&copy.file)?, text(&copy.name)?);
        Some(Self {
            file,
            name,
            build,
            address: copy.address,
            first_line: copy.first_line,
            first_traceable: copy.first_traceable,
            line_table,
            line_table_size: copy.line_table_size,
        })
    }

    /// False for a frame that is before `_co_firsttraceable`. Python hides such frames too.
    pub fn has_begun(&self, instruction: u64) -> bool {
        self.build.layout.minor_version < 11
            || self
                .offset(instruction)
                .is_some_and(|offset| offset / CODE_UNIT_BYTES >= self.first_traceable.into())
    }

    pub fn extend_line_table(&mut self, table: &[u8]) {
        if table.starts_with(&self.line_table) {
            self.line_table = table.to_vec();
        }
    }

    pub fn line(&self, instruction: u64) -> Option<u32> {
        let find = match self.build.layout.minor_version {
            // In this version, a table's end means "the same line from here on".
            9 if (self.line_table.len() as u64) < self.line_table_size => return None,
            9 => line_table::in_3_9,
            10 => line_table::in_3_10,
            _ => line_table::in_3_11,
        };
        let change = find(&self.line_table, self.offset(instruction)?)?;
        i64::from(self.first_line).checked_add(change)?.try_into().ok()
    }

    /// The instruction's offset in bytes. `f_lasti` counts bytes in 3.9, and code units in 3.10.
    fn offset(&self, instruction: u64) -> Option<u64> {
        let index = || u64::try_from(instruction as i32).ok();
        match self.build.layout.minor_version {
            9 => index(),
            10 => Some(index()? * CODE_UNIT_BYTES),
            _ => instruction.checked_sub(self.address.checked_add(self.build.code_size)?),
        }
    }
}

/// Decodes a string of `PyUnicode_1BYTE_KIND`, `2BYTE` or `4BYTE` (`Include/cpython/unicodeobject.h`).
fn text(text: &Text) -> Option<String> {
    let width = Some(text.width as usize).filter(|width| matches!(width, 1 | 2 | 4))?;
    let character = |bytes: &[u8]| {
        let number = bytes.iter().rev().fold(0, |number, &byte| number << 8 | u32::from(byte));
        char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
    };
    Some(text.bytes.get(..text.size as usize)?.chunks_exact(width).map(character).collect())
}
