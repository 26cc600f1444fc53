//! Recognizes an interpreter by its exported symbols, which even a stripped one has.

use memprof_common::python::Layout;

use crate::binary::Elf;

pub const TYPE_SYMBOL: &str = "PyCode_Type";
const RUNTIME_SYMBOL: &str = "_PyRuntime";
/// From 3.11 this holds the version. Before, the others tell it by being there.
const VERSION_SYMBOLS: [&str; 3] = ["Py_Version", "PyAIter_Check", "PyFrame_GetBack"];
const TYPE_BASIC_SIZE: u64 = 32;
const TYPE_DEALLOC: u64 = 48;

#[derive(Clone, Copy, Debug)]
pub struct Build {
    pub layout: Layout,
    /// The size of a code object, which from 3.11 its instructions follow.
    pub code_size: u64,
    /// How far `PyCode_Type` and `_PyRuntime` lie from where the file is loaded.
    pub code_type: u64,
    pub runtime: u64,
    /// The address, before relocation, of the function that frees a code object.
    pub code_dealloc: u64,
}

impl Build {
    /// `None` if the file holds no interpreter, and the reason if it is one that is not understood.
    pub fn detect(elf: &Elf) -> Option<Result<Self, String>> {
        let symbols = elf.symbols(&[&VERSION_SYMBOLS[..], &[TYPE_SYMBOL, RUNTIME_SYMBOL]].concat());
        let find =
            |name| symbols.iter().find(|symbol| symbol.name == name).map(|symbol| symbol.address);
        let code_type = find(TYPE_SYMBOL)?;
        let minor = match VERSION_SYMBOLS.map(find) {
            [Some(version), ..] => elf.word(version).map_or(0, |version| (version >> 16) as u8),
            [_, Some(_), _] => 10,
            [_, _, Some(_)] => 9,
            _ => return Some(Err("this Python is older than 3.9".into())),
        };
        let Some((layout, code_size)) = layout(minor) else {
            return Some(Err(format!("this memprof knows Python 3.9 to 3.14, and not 3.{minor}")));
        };
        let build = || {
            elf.word(code_type.wrapping_add(TYPE_BASIC_SIZE)).filter(|&size| size == code_size)?;
            let code_dealloc = elf
                .pointer(code_type.wrapping_add(TYPE_DEALLOC))
                .filter(|&address| elf.code_offset(address).is_some())?;
            Some(Self {
                layout,
                code_size,
                code_type: code_type.checked_sub(elf.base_address()?)?,
                runtime: find(RUNTIME_SYMBOL)?.checked_sub(elf.base_address()?)?,
                code_dealloc,
            })
        };
        Some(build().ok_or_else(|| format!("this Python 3.{minor} lays out its objects in another way, as a free-threaded build does")))
    }
}

/// From each version's headers. Also gives the size of a code object.
pub(super) fn layout(minor_version: u8) -> Option<(Layout, u64)> {
    let v9 = Layout {
        minor_version,
        thread_id: 176,
        thread_frame: 24,
        frame_size: 112,
        frame_code: 32,
        frame_previous: 24,
        frame_instruction: 104,
        code_first_line: 40,
        code_file: 104,
        code_name: 112,
        code_line_table: 120,
        ascii_text: 48,
        wide_text: 72,
        ..Layout::default()
    };
    let v11 = Layout {
        thread_id: 152,
        thread_frame: 56,
        c_frame_frame: 8,
        frame_size: 72,
        frame_previous: 48,
        frame_instruction: 56,
        frame_owner: 69,
        code_first_line: 72,
        code_first_traceable: 168,
        code_file: 112,
        code_name: 120,
        code_line_table: 136,
        ..v9
    };
    let v12 = Layout {
        thread_id: 136,
        c_frame_frame: 0,
        frame_code: 0,
        frame_previous: 8,
        frame_owner: 70,
        code_first_line: 68,
        code_first_traceable: 176,
        ascii_text: 40,
        wide_text: 56,
        ..v11
    };
    let v13 = Layout { thread_id: 152, thread_frame: 72, code_first_traceable: 184, ..v12 };
    Some(match minor_version {
        9 => (v9, 176),
        10 => (Layout { frame_instruction: 96, ..v9 }, 176),
        11 => (v11, 184),
        12 => (v12, 192),
        13 => (v13, 200),
        14 => (Layout { frame_size: 80, frame_owner: 74, code_first_traceable: 192, ..v13 }, 208),
        _ => return None,
    })
}
