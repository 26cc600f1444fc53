//! A code object, checked and decoded.

use memprof_common::python::{Code, Memory, Text};

use super::{Build, line_table};

/// Instructions are this many bytes.
const CODE_UNIT: u64 = 2;

#[derive(Debug)]
pub struct Function {
    pub file: String,
    pub name: String,
    build: Build,
    address: u64,
    first_line: u32,
    first_traceable: u32,
    line_table: Vec<u8>,
    /// It may be more than is known of it.
    line_table_size: u64,
}

impl Function {
    /// `None` unless `copy` is a code object of the interpreter loaded at `load_address`. `memory`
    /// is the process's, if it still lives, and has what the kernel could not copy.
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

    /// False for the frames that the interpreter makes for its own ends, which Python hides too.
    pub fn has_begun(&self, instruction: u64) -> bool {
        self.build.layout.minor_version < 11
            || self
                .offset(instruction)
                .is_some_and(|offset| offset / CODE_UNIT >= self.first_traceable.into())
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

    /// In bytes from the first instruction.
    fn offset(&self, instruction: u64) -> Option<u64> {
        let index = || u64::try_from(instruction as i32).ok();
        match self.build.layout.minor_version {
            9 => index(),
            10 => Some(index()? * CODE_UNIT),
            _ => instruction.checked_sub(self.address.checked_add(self.build.code_size)?),
        }
    }
}

fn text(text: &Text) -> Option<String> {
    let width = Some(text.width as usize).filter(|width| matches!(width, 1 | 2 | 4))?;
    let character = |bytes: &[u8]| {
        let number = bytes.iter().rev().fold(0, |number, &byte| number << 8 | u32::from(byte));
        char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
    };
    Some(text.bytes.get(..text.size as usize)?.chunks_exact(width).map(character).collect())
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use memprof_common::python::{self, Buffer, Frames};
    use proptest::prelude::*;

    use super::*;

    /// Every address is readable, and pointers lead back into it.
    struct Maze(Vec<u64>);

    impl Memory for Maze {
        fn read(&self, address: u64, into: &mut [u8]) -> i64 {
            let bytes: &[u8] = bytemuck::cast_slice(&self.0);
            into.iter_mut()
                .zip(bytes.iter().cycle().skip(address as usize % bytes.len()))
                .for_each(|(to, from)| *to = *from);
            0
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(60))]

        #[test]
        fn memory_that_is_no_interpreter_gives_no_names(words in prop::collection::vec(prop_oneof![(1..64_u64).prop_map(|n| n * 8), any::<u64>()], 64), minor in 9..=14_u8) {
            let (layout, code_size) = crate::cpython::build::layout(minor).unwrap();
            let build = Build { layout, code_size, code_type: 1 << 40, runtime: 0, code_dealloc: 0 };
            let (memory, mut stack, mut code) = (Maze(words), Frames::zeroed(), Code::zeroed());
            python::walk(&memory, &layout, 8, 0, &mut Buffer::zeroed(), &mut stack);

            for frame in stack.frames[..stack.count as usize].iter().take(3) {
                code.read(&memory, &layout, frame.code);
                prop_assert!(Function::new(&code, build, 0, &memory).is_none());
            }
        }
    }
}
