//! Resolves a mapped file's symbols to addresses in its process.

use anyhow::{Context as _, Result};

use crate::binary::Elf;
use crate::host::{JobFiles, Mapping, open_failure};
use crate::model::ReadFailure;

/// The addresses of those `names` that the file defines, or `None` if it cannot be read. `first` is
/// the file's first mapping.
pub fn addresses(first: &Mapping, files: Option<&JobFiles>, names: &[&str]) -> Option<Vec<u64>> {
    try_addresses(first, files, names).ok()
}

pub fn try_addresses(
    first: &Mapping,
    files: Option<&JobFiles>,
    names: &[&str],
) -> Result<Vec<u64>, ReadFailure> {
    with_elf(first, files, |elf| {
        let bias =
            first.load_address().wrapping_sub(elf.base_address().context("it has no segments")?);
        let symbols = elf.symbols(names).into_iter().filter(|found| names.contains(&&*found.name));
        Ok(symbols.map(|symbol| bias.wrapping_add(symbol.address)).collect())
    })
}

/// Opens and parses a mapped file for `read`.
pub fn with_elf<T>(
    mapping: &Mapping,
    files: Option<&JobFiles>,
    read: impl FnOnce(&Elf) -> Result<T>,
) -> Result<T, ReadFailure> {
    let parse = || mapping.open_file(files)?.read(|file| read(&Elf::read(file)?));
    parse().map_err(|error| {
        log::debug!("process {}: {}: {error:#}", mapping.pid, mapping.path);
        error.downcast_ref().and_then(open_failure).unwrap_or(ReadFailure::LibraryUnreadable)
    })
}
