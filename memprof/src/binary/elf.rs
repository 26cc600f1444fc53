use std::fs::File;
use std::os::unix::fs::FileExt as _;

use anyhow::{Result, ensure};
use object::elf::{self, FileHeader64, ProgramHeader64, Sym64};
use object::read::elf::{FileHeader as _, ProgramHeader as _, SectionHeader as _, Sym as _};
use object::read::{ReadCache, StringTable};
use object::{LittleEndian, SectionIndex};

/// Far more than the tables of JAX's plugin, the largest that we read.
const LARGEST_TABLE: u64 = 1 << 30;
const LARGEST_FUNCTION: u64 = 1 << 17;
const MOST_HEADERS: usize = 1 << 16;
const MOST_MATCHES: usize = 1024;
const LE: LittleEndian = LittleEndian;

/// An x86-64 executable or shared library. It is read, not mapped: its owner may truncate it.
pub struct Elf<'a> {
    file: &'a File,
    segments: Vec<ProgramHeader64<LittleEndian>>,
    /// The symbols of `.dynsym` and `.symtab`, each with its names.
    tables: Vec<(Vec<u8>, Vec<u8>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Symbol {
    /// Without a version suffix.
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
            header.is_little_endian() && header.e_machine(LE) == elf::EM_X86_64,
            "it is not built for x86-64"
        );
        ensure!(
            header.phnum(LE, data)? <= MOST_HEADERS && header.shnum(LE, data)? <= MOST_HEADERS,
            "it has too many headers"
        );
        let segments = header
            .program_headers(LE, data)?
            .iter()
            .filter(|s| s.p_type(LE) == elf::PT_LOAD)
            .copied()
            .collect();

        let sections = header.sections(LE, data)?;
        let length = file.metadata()?.len();
        let contents = |section: &elf::SectionHeader64<LittleEndian>| {
            ensure!(
                section.sh_size(LE) <= LARGEST_TABLE.min(length),
                "a symbol table is too large"
            );
            read_at(file, section.sh_offset(LE), section.sh_size(LE))
        };
        let mut tables = Vec::new();
        for kind in [elf::SHT_DYNSYM, elf::SHT_SYMTAB] {
            if let Some(symbols) = sections.iter().find(|section| section.sh_type(LE) == kind) {
                let names = sections.section(SectionIndex(symbols.sh_link(LE) as usize))?;
                tables.push((contents(symbols)?, contents(names)?));
            }
        }
        Ok(Self { file, segments, tables })
    }

    /// The defined symbols whose names start as `wanted` likes. It is shown each name with all
    /// that follows it in the table, which saves finding the ends of millions.
    pub fn symbols(&self, mut wanted: impl FnMut(&[u8]) -> bool) -> Vec<Symbol> {
        let mut found = Vec::new();
        for (symbols, names) in &self.tables {
            let symbols: &[Sym64<LittleEndian>] =
                object::slice_from_all_bytes(symbols).unwrap_or_default();
            let strings = StringTable::new(names.as_slice(), 0, names.len() as u64);
            let matches = symbols
                .iter()
                .filter(|symbol| !symbol.is_undefined(LE))
                .filter(|symbol| names.get(symbol.st_name(LE) as usize..).is_some_and(&mut wanted))
                .take(MOST_MATCHES)
                .filter_map(|symbol| {
                    let name = symbol.name(LE, strings).ok()?.split(|&byte| byte == b'@').next()?;
                    Some(Symbol {
                        name: String::from_utf8_lossy(name.get(..1024).unwrap_or(name))
                            .into_owned(),
                        address: symbol.st_value(LE),
                        size: symbol.st_size(LE),
                        is_function: symbol.st_type() == elf::STT_FUNC,
                    })
                });
            found.extend(matches);
        }
        found.sort();
        found.dedup();
        found
    }

    /// Where in the file the instruction at `address` is.
    pub fn code_offset(&self, address: u64) -> Option<u64> {
        self.segments.iter().filter(|segment| segment.p_flags(LE) & elf::PF_X != 0).find_map(
            |segment| {
                let within = address
                    .checked_sub(segment.p_vaddr(LE))
                    .filter(|&within| within < segment.p_filesz(LE))?;
                segment.p_offset(LE).checked_add(within)
            },
        )
    }

    /// A function's whole body.
    pub fn code(&self, function: &Symbol) -> Option<Vec<u8>> {
        let offset = self
            .code_offset(function.address)
            .filter(|_| (1..=LARGEST_FUNCTION).contains(&function.size))?;
        read_at(self.file, offset, function.size).ok()
    }

    /// The address, before relocation, of the file's first byte.
    pub fn base_address(&self) -> Option<u64> {
        self.segments
            .first()
            .and_then(|segment| segment.p_vaddr(LE).checked_sub(segment.p_offset(LE)))
    }
}

fn read_at(file: &File, offset: u64, size: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; size as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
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

        /// The damage goes where the headers and tables are: at both ends.
        #[test]
        fn a_damaged_file_gives_no_site_outside_its_function(changes in prop::collection::vec((-2000..4000_isize, any::<u8>()), 0..40)) {
            let mut bytes = std::fs::read(LOADER).unwrap();
            for &(place, value) in &changes {
                let place = place.rem_euclid(bytes.len() as isize) as usize;
                bytes[place] = value;
            }
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&bytes).unwrap();

            let elf = Elf::read(&file);
            let symbols = elf.as_ref().map(|elf| elf.symbols(|_| true)).unwrap_or_default();
            prop_assert!(!changes.is_empty() || symbols.iter().any(|symbol| symbol.name == "_dl_debug_state"));
            for code in symbols.iter().filter_map(|symbol| elf.as_ref().ok()?.code(symbol)) {
                prop_assert!(x86_64::cheap_site(&code) < code.len() as u64);
                prop_assert!(x86_64::return_sites(&code).into_iter().flatten().all(|site| site < code.len() as u64));
            }
        }
    }
}
