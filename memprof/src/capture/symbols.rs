//! Resolves a mapped file's symbols to addresses in its process.

use anyhow::Context as _;

use crate::binary::Elf;
use crate::host::{JobFiles, Mapping};

/// The addresses of those `names` that the file defines, or `None` if it cannot be read. `first` is
/// the file's first mapping.
pub fn addresses(first: &Mapping, files: Option<&JobFiles>, names: &[&str]) -> Option<Vec<u64>> {
    let find = || {
        let file = first.open(files)?;
        let elf = Elf::read(&file)?;
        let bias =
            first.load_address().wrapping_sub(elf.base_address().context("it has no segments")?);
        let symbols = elf.symbols(names).into_iter().filter(|found| names.contains(&&*found.name));
        anyhow::Ok(symbols.map(|symbol| bias.wrapping_add(symbol.address)).collect())
    };
    find().inspect_err(|error| log::debug!("process {}: {}: {error:#}", first.pid, first.path)).ok()
}
