//! Recognizes an interpreter by its exported symbols, which even a stripped one has.

use memprof_common::offsets::{
    self, MINOR_VERSION_SHIFT, TYPE_TP_BASICSIZE, TYPE_TP_DEALLOC, VERSION_SYMBOLS,
};
use memprof_common::python::Layout;

use crate::binary::Elf;

pub const TYPE_SYMBOL: &str = "PyCode_Type";
const RUNTIME_SYMBOL: &str = "_PyRuntime";

#[derive(Clone, Copy, Debug)]
pub struct Build {
    pub layout: Layout,
    /// `PyCode_Type.tp_basicsize`. From 3.11, a code object's instructions start at this offset.
    pub code_size: u64,
    /// The offsets of `PyCode_Type` and `_PyRuntime` from the file's load address.
    pub code_type: u64,
    pub runtime: u64,
    /// The address, before relocation, of `PyCode_Type.tp_dealloc`'s function.
    pub code_dealloc: u64,
}

impl Build {
    /// `None` if the file holds no interpreter, and the reason if its interpreter is not supported.
    pub fn detect(elf: &Elf) -> Option<Result<Self, String>> {
        let symbols = elf.symbols(&[&VERSION_SYMBOLS[..], &[TYPE_SYMBOL, RUNTIME_SYMBOL]].concat());
        let find =
            |name| symbols.iter().find(|symbol| symbol.name == name).map(|symbol| symbol.address);
        let code_type = find(TYPE_SYMBOL)?;
        let minor = match VERSION_SYMBOLS.map(find) {
            [Some(version), ..] => {
                elf.word(version).map_or(0, |version| (version >> MINOR_VERSION_SHIFT) as u8)
            }
            [_, Some(_), _] => 10,
            [_, _, Some(_)] => 9,
            _ => return Some(Err("this Python is older than 3.9".into())),
        };
        let Some((layout, code_size)) = offsets::layout(minor) else {
            return Some(Err(format!("this memprof knows Python 3.9 to 3.15, and not 3.{minor}")));
        };
        let build = || {
            elf.word(code_type.wrapping_add(TYPE_TP_BASICSIZE))
                .filter(|&size| size == code_size)?;
            let code_dealloc = elf
                .pointer(code_type.wrapping_add(TYPE_TP_DEALLOC))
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
