//! Reads an ELF file's symbols, segments and sections, with a bound on every size.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt as _;

use aho_corasick::AhoCorasick;
use anyhow::{Result, ensure};
use object::elf::{self, FileHeader64, ProgramHeader64, Rela64, SectionHeader64, Sym64};
use object::read::ReadCache;
use object::read::elf::{FileHeader as _, ProgramHeader as _, SectionHeader as _, Sym as _};
use object::{LittleEndian, Pod};
use rustc_hash::FxHashSet;

use super::{aarch64, arch};

/// Far more than the tables of JAX's plugin, the largest that we read.
const MAX_SECTION_BYTES: u64 = 1 << 30;
/// Tables are read in chunks of this size, a multiple of `Elf64_Sym` and `Elf64_Rela` (`elf.h`).
const CHUNK_BYTES: u64 = (size_of::<Sym64<LittleEndian>>() as u64) << 14;
const MAX_FUNCTION_BYTES: u64 = 1 << 17;
const MAX_NAME_BYTES: usize = 1024;
const MAX_HEADERS: usize = 1 << 16;
const MAX_MATCHES: usize = 4096;
const LE: LittleEndian = LittleEndian;

type Section = SectionHeader64<LittleEndian>;

/// An executable or shared library for this CPU. It is read, not mapped: its owner may truncate it.
pub struct Elf<'a> {
    file: &'a File,
    segments: Vec<ProgramHeader64<LittleEndian>>,
    sections: Vec<Section>,
    section_names: usize,
    has_linker: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Symbol {
    /// The name, without a version suffix.
    pub name: String,
    pub address: u64,
    pub size: u64,
    pub is_function: bool,
}

impl<'a> Elf<'a> {
    pub fn read(file: &'a File) -> Result<Self> {
        let data = &ReadCache::new(file);
        let header = FileHeader64::<LittleEndian>::parse(data)?;
        ensure!(
            header.is_little_endian() && header.e_machine(LE) == arch::ELF_MACHINE,
            "it is not built for {}",
            arch::NAME
        );
        ensure!(
            header.phnum(LE, data)? <= MAX_HEADERS && header.shnum(LE, data)? <= MAX_HEADERS,
            "it has too many headers"
        );
        let segments = header
            .program_headers(LE, data)?
            .iter()
            .filter(|s| s.p_type(LE) == elf::PT_LOAD)
            .copied()
            .collect();
        let sections = header.section_headers(LE, data)?.to_vec();
        Ok(Self {
            has_linker: header
                .program_headers(LE, data)?
                .iter()
                .any(|it| it.p_type(LE) == elf::PT_INTERP),
            file,
            segments,
            sections,
            section_names: header.shstrndx(LE, data).unwrap_or(0) as usize,
        })
    }

    /// For an executable, whether it runs without the dynamic linker.
    pub(crate) fn is_static(&self) -> bool {
        !self.has_linker
    }

    /// The defined symbols whose names start with one of `prefixes`. PyTorch has half a million,
    /// so the names are searched first, as one text.
    pub fn symbols(&self, prefixes: &[&str]) -> Vec<Symbol> {
        let Ok(searcher) = AhoCorasick::new(prefixes) else { return Vec::new() };
        let mut found = Vec::new();
        for table in [elf::SHT_DYNSYM, elf::SHT_SYMTAB]
            .into_iter()
            .filter_map(|kind| self.sections_of(kind).next())
        {
            let Some(names) = self.sections.get(table.sh_link(LE) as usize) else { continue };
            let mut starts = FxHashSet::default();
            for (position, text) in self.chunks(names, MAX_NAME_BYTES as u64) {
                let matches =
                    searcher.find_iter(&text).map(|found| position + found.start() as u64);
                starts.extend(matches.take(MAX_MATCHES.saturating_sub(starts.len())));
            }
            let is_wanted = |symbol: &Sym64<_>| {
                !symbol.is_undefined(LE) && starts.contains(&symbol.st_name(LE).into())
            };
            let symbols =
                self.entries::<Sym64<LittleEndian>>(table).filter(is_wanted).take(MAX_MATCHES);
            found.extend(symbols.map(|symbol| Symbol {
                name: self.name(names, symbol.st_name(LE)),
                address: symbol.st_value(LE),
                size: symbol.st_size(LE),
                is_function: symbol.st_type() == elf::STT_FUNC,
            }));
        }
        found.sort();
        found.dedup();
        found
    }

    /// The mangled name of the function that starts at `address`.
    pub(crate) fn function_at(&self, address: u64) -> Option<String> {
        let table = self.sections_of(elf::SHT_SYMTAB).next()?;
        let names = self.sections.get(table.sh_link(LE) as usize)?;
        let symbols = self.entries::<Sym64<LittleEndian>>(table);
        let here = symbols.filter(|it| it.st_value(LE) == address && it.st_type() == elf::STT_FUNC);
        let mut names = here.take(MAX_MATCHES).map(|it| self.name(names, it.st_name(LE)));
        names.find(|name| !aarch64::is_mapping_symbol(name))
    }

    /// Where in the file the instruction at `address` is.
    pub fn code_offset(&self, address: u64) -> Option<u64> {
        self.offset(address, elf::PF_X)
    }

    /// Each executable segment's file offsets, and the address of its first byte.
    pub fn code_segments(&self) -> Vec<(Range<u64>, u64)> {
        let segments = self.segments.iter().filter(|segment| segment.p_flags(LE) & elf::PF_X != 0);
        segments
            .map(|segment| {
                (
                    segment.p_offset(LE)..segment.p_offset(LE).saturating_add(segment.p_filesz(LE)),
                    segment.p_vaddr(LE),
                )
            })
            .collect()
    }

    /// A function's whole body.
    pub fn code(&self, function: &Symbol) -> Option<Vec<u8>> {
        self.bytes(
            self.code_offset(function.address)?,
            Some(function.size).filter(|size| (1..=MAX_FUNCTION_BYTES).contains(size))?,
        )
    }

    /// The initial value of the word at `address`.
    pub fn word(&self, address: u64) -> Option<u64> {
        Some(u64::from_le_bytes(*self.bytes(self.offset(address, elf::PF_R)?, 8)?.first_chunk()?))
    }

    /// The address within this file that the word at `address` will point to.
    pub fn pointer(&self, address: u64) -> Option<u64> {
        let relocations = self
            .sections_of(elf::SHT_RELA)
            .take(2)
            .flat_map(|section| self.entries::<Rela64<LittleEndian>>(section));
        let mut relocations =
            relocations.filter(|relocation| relocation.r_type(LE, false) == arch::R_RELATIVE);
        let relocated = relocations.find(|relocation| relocation.r_offset.get(LE) == address);
        relocated
            .map(|relocation| relocation.r_addend.get(LE) as u64)
            .or_else(|| self.word(address))
    }

    /// A section's addresses, and its offset in the file.
    pub fn section(&self, name: &str) -> Option<(Range<u64>, u64)> {
        let names = self.sections.get(self.section_names)?;
        let section =
            self.sections.iter().find(|section| self.name(names, section.sh_name(LE)) == name)?;
        let (address, size) = (section.sh_addr(LE), section.sh_size(LE));
        Some((address..address.checked_add(size)?, section.sh_offset(LE)))
    }

    /// The address, before relocation, of the file's first byte.
    pub fn base_address(&self) -> Option<u64> {
        self.segments
            .first()
            .and_then(|segment| segment.p_vaddr(LE).checked_sub(segment.p_offset(LE)))
    }

    fn offset(&self, address: u64, permission: u32) -> Option<u64> {
        self.segments.iter().filter(|segment| segment.p_flags(LE) & permission != 0).find_map(
            |segment| {
                let within = address
                    .checked_sub(segment.p_vaddr(LE))
                    .filter(|&within| within < segment.p_filesz(LE))?;
                segment.p_offset(LE).checked_add(within)
            },
        )
    }

    fn sections_of(&self, kind: u32) -> impl Iterator<Item = &Section> {
        self.sections.iter().filter(move |section| section.sh_type(LE) == kind)
    }

    fn name(&self, names: &Section, position: u32) -> String {
        let mut bytes = [0; MAX_NAME_BYTES];
        // A short read leaves the zeros that end a name.
        let _ = self.file.read_at(&mut bytes, names.sh_offset(LE).wrapping_add(position.into()));
        String::from_utf8_lossy(
            bytes.split(|byte| b"\0@".contains(byte)).next().unwrap_or_default(),
        )
        .into_owned()
    }

    /// A section in chunks, each with its position and with `overlap` bytes of the next.
    fn chunks(&self, section: &Section, overlap: u64) -> impl Iterator<Item = (u64, Vec<u8>)> {
        let (offset, size) = (section.sh_offset(LE), section.sh_size(LE).min(MAX_SECTION_BYTES));
        let chunk = move |position| {
            Some((
                position,
                self.bytes(
                    offset.checked_add(position)?,
                    (CHUNK_BYTES + overlap).min(size - position),
                )?,
            ))
        };
        (0..size).step_by(CHUNK_BYTES as usize).map_while(chunk)
    }

    fn entries<T: Pod>(&self, section: &Section) -> impl Iterator<Item = T> {
        self.chunks(section, 0).flat_map(|(_, bytes)| {
            object::slice_from_all_bytes::<T>(&bytes).unwrap_or_default().to_vec()
        })
    }

    fn bytes(&self, offset: u64, size: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; Some(size).filter(|&size| size <= MAX_SECTION_BYTES)? as usize];
        self.file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write as _;

    use proptest::prelude::*;

    use super::*;
    use crate::binary::x86_64;

    const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";

    proptest! {
        #![proptest_config(crate::seeded(200))]

        /// The corruption goes where the headers and tables are: at both ends.
        #[test]
        fn a_corrupt_file_gives_no_probe_offset_outside_its_function(changes in prop::collection::vec((-2000..4000_isize, any::<u8>()), 0..40)) {
            let mut bytes = std::fs::read(LOADER).unwrap();
            for &(index, value) in &changes {
                let index = index.rem_euclid(bytes.len() as isize) as usize;
                bytes[index] = value;
            }
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&bytes).unwrap();

            let elf = Elf::read(&file);
            let symbols = elf.as_ref().map(|elf| elf.symbols(&["_", "free", "malloc"])).unwrap_or_default();
            prop_assert!(!changes.is_empty() || symbols.iter().any(|symbol| symbol.name == "_dl_debug_state"));
            for code in symbols.iter().filter_map(|symbol| elf.as_ref().ok()?.code(symbol)) {
                prop_assert!(x86_64::entry_probe_offset(&code) < code.len() as u64);
                prop_assert!(x86_64::exits(&code).returns.into_iter().all(|offset| offset < code.len() as u64));
            }
        }
    }
}
