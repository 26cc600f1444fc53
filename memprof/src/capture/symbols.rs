//! Resolves a mapped file's symbols to addresses in its process.

use crate::binary::Elf;
use crate::host::{JobFiles, Mapping};

/// The addresses of those `names` that the file defines. `first` is the file's first mapping.
pub fn addresses(first: &Mapping, files: Option<&JobFiles>, names: &[&str]) -> Vec<u64> {
    let find = || {
        let file = first.open(files).ok()?;
        let elf = Elf::read(&file).ok()?;
        let bias = first.load_address().wrapping_sub(elf.base_address()?);
        let symbols = elf.symbols(names).into_iter().filter(|found| names.contains(&&*found.name));
        Some(symbols.map(|symbol| bias.wrapping_add(symbol.address)).collect())
    };
    find().unwrap_or_default()
}
