//! Unwinds through one file's functions and names them. Addresses here are the file's own, before
//! relocation, so one module serves every process that maps the file.
//!
//! This maps the file and trusts its DWARF to end, so only the symbolizer process uses it.

use std::fs::File;
use std::ops::{Deref, Range};
use std::os::fd::AsRawFd as _;

use anyhow::{Result, ensure};
use blazesym::symbolize::source::{self, Source};
use blazesym::symbolize::{CodeInfo, Input, Symbolizer};
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Unwinder as _};

use memmap2::{Mmap, MmapOptions};

use super::{Elf, aarch64, arch};
use crate::model::Frame;

/// C++ templates can make a name of any length.
const MAX_NAME_CHARS: usize = 300;

/// The instruction, stack and frame pointers, on either CPU.
pub type Registers = UnwindRegsX86_64;

pub struct Module {
    file: File,
    length: u64,
    code_segments: Vec<(Range<u64>, u64)>,
    unwinder: UnwinderX86_64<MappedSection>,
}

#[derive(Default)]
struct MappedSection(Option<Mmap>);

impl Deref for MappedSection {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }
}

/// The unwind-rule cache and the symbolizer, which all modules share.
pub struct UnwindContext {
    rules: CacheX86_64,
    symbolizer: Symbolizer,
}

impl Default for UnwindContext {
    fn default() -> Self {
        // A debug link in the job's file must not make memprof open another file.
        let symbolizer =
            Symbolizer::builder().set_debug_dirs(Some([""; 0])).enable_auto_reload(false).build();
        Self { rules: CacheX86_64::new(), symbolizer }
    }
}

impl Module {
    pub fn read(file: File) -> Result<Self> {
        let elf = Elf::read(&file)?;
        // PyTorch's unwind tables take 30 MB, of which a few pages are needed, so they are mapped.
        let length = file.metadata()?.len();
        let map = |name| {
            let (addresses, offset) = elf.section(name)?;
            let size = addresses.end - addresses.start;
            offset.checked_add(size).filter(|&end| end <= length)?;
            // SAFETY: the unwinder checks all that it reads, and a truncation can only raise `SIGBUS`.
            let bytes = unsafe { MmapOptions::new().offset(offset).len(size as usize).map(&file) };
            Some((addresses, MappedSection(Some(bytes.ok()?))))
        };
        let (eh_frame_svma, eh_frame) = map(".eh_frame").unzip();
        let (eh_frame_hdr_svma, eh_frame_hdr) = map(".eh_frame_hdr").unzip();
        let sections = ExplicitModuleSectionInfo {
            eh_frame_svma,
            eh_frame,
            eh_frame_hdr_svma,
            eh_frame_hdr,
            ..Default::default()
        };
        let mut unwinder = UnwinderX86_64::new();
        unwinder.add_module(framehop::Module::new(
            String::new(),
            0..u64::from(u32::MAX),
            0,
            sections,
        ));
        Ok(Self { code_segments: elf.code_segments(), file, length, unwinder })
    }

    /// False if the file was truncated. Parts of it are mapped, so a read could then raise `SIGBUS`.
    pub fn is_intact(&self) -> bool {
        self.file.metadata().is_ok_and(|now| now.len() >= self.length)
    }

    /// The address of the instruction at this offset in the file.
    pub fn address(&self, offset: u64) -> Option<u64> {
        let (offsets, address) =
            self.code_segments.iter().find(|(offsets, _)| offsets.contains(&offset))?;
        address.checked_add(offset - offsets.start)
    }

    /// Steps `registers` out of the function that is at `address`, and gives its return address
    /// in the process: `None` in the outermost frame.
    pub fn caller(
        &self,
        context: &mut UnwindContext,
        address: u64,
        registers: &mut Registers,
        stack: impl Fn(u64) -> Option<u64>,
    ) -> Result<Option<u64>> {
        ensure!(!arch::IS_AARCH64, "unwind tables are read only on x86-64");
        let address = FrameAddress::from_instruction_pointer(address);
        Ok(self.unwinder.unwind_frame(address, registers, &mut context.rules, &mut |address| {
            stack(address).ok_or(())
        })?)
    }

    /// The function at `address`, after those inlined into it. There is at least one frame.
    pub fn frames(&self, context: &UnwindContext, address: u64, path: &str) -> Vec<Frame> {
        let frame = |function: Option<&str>, location: Option<&CodeInfo>| Frame {
            function: function.map(|name| name.chars().take(MAX_NAME_CHARS).collect()),
            file: location.map(|location| location.to_path().to_string_lossy().into_owned()),
            line: location.and_then(|location| location.line),
            library: Some(path.to_owned()),
            source: None,
        };
        let source =
            Source::Elf(source::Elf::new(format!("/proc/self/fd/{}", self.file.as_raw_fd())));
        let symbolized = context.symbolizer.symbolize_single(&source, Input::VirtOffset(address));
        let Some(symbol) = symbolized.ok().and_then(|symbolized| symbolized.into_sym()) else {
            return vec![frame(None, None)];
        };
        let inlined = symbol
            .inlined
            .iter()
            .rev()
            .map(|inlined| frame(Some(&inlined.name), inlined.code_info.as_ref()));
        // BOLT gives a mapping symbol its function's size, and blazesym then picks either.
        let name = match aarch64::is_mapping_symbol(&symbol.name) {
            true => self.function_at(symbol.addr),
            false => Some(symbol.name.to_string()),
        };
        inlined.chain([frame(name.as_deref(), symbol.code_info.as_deref())]).collect()
    }

    fn function_at(&self, address: u64) -> Option<String> {
        let name = Elf::read(&self.file).ok()?.function_at(address)?;
        cpp_demangle::Symbol::new(&name).ok().and_then(|it| it.demangle().ok()).or(Some(name))
    }
}
