//! An object's local symbols, which only its file has.

use core::ffi::CStr;
use core::slice;

use libc::{Elf64_Ehdr, Elf64_Shdr, Elf64_Sym};

use crate::elf::Object;
use crate::sys::{self, Descriptor};

const SHT_SYMTAB: u32 = 2;

/// Visits the name and the value of each symbol.
pub fn each(object: &Object, visit: impl FnMut(&[u8], u64)) -> Option<()> {
    let flags = libc::O_RDONLY | libc::O_CLOEXEC | libc::O_NONBLOCK;
    // SAFETY: the path is a C string, and the mapping is new and is not used after its end.
    unsafe {
        let path = object.path.as_ptr();
        let file =
            Descriptor::from_result(libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path, flags))?;
        let length =
            usize::try_from(libc::syscall(libc::SYS_lseek, file.0, 0_usize, libc::SEEK_END))
                .ok()?;
        let start = sys::map(None, length, libc::PROT_READ, Some(&file))?;
        let outcome = parse(object, slice::from_raw_parts(start.as_ptr(), length), visit);
        sys::unmap(start, length);
        outcome
    }
}

fn parse(object: &Object, file: &[u8], mut visit: impl FnMut(&[u8], u64)) -> Option<()> {
    let header: &Elf64_Ehdr = table(file, 0, 1)?.first()?;
    // The file may have been replaced since it was loaded.
    // SAFETY: program headers have no padding.
    let loaded = unsafe {
        slice::from_raw_parts(object.segments.as_ptr().cast::<u8>(), size_of_val(object.segments))
    };
    file.get(header.e_phoff as usize..)?.starts_with(loaded).then_some(())?;

    let sections: &[Elf64_Shdr] = table(file, header.e_shoff, header.e_shnum.into())?;
    let section = sections.iter().find(|it| it.sh_type == SHT_SYMTAB)?;
    let names = file.get(sections.get(section.sh_link as usize)?.sh_offset as usize..)?;
    let count = section.sh_size as usize / size_of::<Elf64_Sym>();
    for symbol in table::<Elf64_Sym>(file, section.sh_offset, count)? {
        let name = CStr::from_bytes_until_nul(names.get(symbol.st_name as usize..)?).ok()?;
        visit(name.to_bytes(), symbol.st_value);
    }
    Some(())
}

/// `T` is one of ELF's structures.
fn table<T>(file: &[u8], offset: u64, count: usize) -> Option<&[T]> {
    let start = file
        .get(offset as usize..)?
        .get(..count.checked_mul(size_of::<T>())?)?
        .as_ptr()
        .cast::<T>();
    // SAFETY: the bytes are there and aligned, and any are valid for such a structure.
    start.is_aligned().then(|| unsafe { slice::from_raw_parts(start, count) })
}
