//! The objects that the dynamic linker has loaded: their symbols, and the pointers that it has
//! filled in. `dlsym` is no help here. It allocates, overwrites the job's `dlerror`, and does not see
//! the libraries of a Python extension.

use core::ffi::{CStr, c_int, c_void};
use core::ops::{ControlFlow, Range};
use core::slice;
use core::sync::atomic::{AtomicUsize, Ordering};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};

use crate::arch::{R_ABSOLUTE, R_GLOB_DAT, R_JUMP_SLOT, R_RELATIVE};
use crate::sys;

// From `elf.h`.
const DT_NEEDED: u64 = 1;
const DT_PLTRELSZ: u64 = 2;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_JMPREL: u64 = 23;
const DT_GNU_HASH: u64 = 0x6fff_fef5;
const DT_RELACOUNT: u64 = 0x6fff_fff9;
const STT_GNU_IFUNC: u8 = 10;

#[repr(C)]
struct Rela {
    offset: u64,
    kind: u32,
    symbol: u32,
    addend: u64,
}

#[derive(Clone, Copy)]
pub struct Object {
    pub base: usize,
    pub path: &'static CStr,
    pub segments: &'static [Elf64_Phdr],
    /// Tags and their values.
    dynamic: &'static [[u64; 2]],
}

/// A pointer that the dynamic linker sets to a symbol's address.
pub struct Import {
    pub name: &'static CStr,
    pub pointer: &'static AtomicUsize,
    /// It may still lead to the linker, which would overwrite it at the first call.
    pub may_be_lazy: bool,
}

fn try_each_entry<T>(mut visit: impl FnMut(&dl_phdr_info) -> ControlFlow<T>) -> Option<T> {
    type Visitor<'a> = &'a mut dyn FnMut(&dl_phdr_info) -> bool;
    unsafe extern "C" fn on_entry(info: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the linker's description is valid, and `visit` is the one passed below.
        unsafe { (*visit.cast::<Visitor>())(&*info).into() }
    }
    let mut found = None;
    let mut visitor: Visitor = &mut |info| {
        found = visit(info).break_value();
        found.is_some()
    };
    // SAFETY: the visitor outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(on_entry), (&raw mut visitor).cast()) };
    found
}

/// How many objects the process has ever loaded.
pub fn loads() -> u64 {
    try_each_entry(|info| ControlFlow::Break(info.dlpi_adds)).unwrap_or(0)
}

/// Visits the objects in the order in which they were loaded.
pub fn try_each<T>(mut visit: impl FnMut(&Object) -> ControlFlow<T>) -> Option<T> {
    try_each_entry(|info| Object::new(info).map_or(ControlFlow::Continue(()), |it| visit(&it)))
}

/// Visits the last `count` objects. The file of an older one may have been overwritten since.
pub fn each_of_last(count: u64, mut visit: impl FnMut(&Object)) {
    let mut left = 0;
    try_each_entry::<()>(|_| {
        left += 1;
        ControlFlow::Continue(())
    });
    try_each_entry::<()>(|info| {
        if left <= count {
            Object::new(info).iter().for_each(&mut visit);
        }
        left = left.saturating_sub(1);
        ControlFlow::Continue(())
    });
}

/// The first object that defines `name`, and the address.
pub fn find(name: &[u8]) -> Option<(Object, usize)> {
    try_each(|object| match object.address_of(name) {
        Some(address) => ControlFlow::Break((*object, address)),
        None => ControlFlow::Continue(()),
    })
}

/// Like `dlsym` with `RTLD_NEXT`.
pub fn find_next(name: &[u8]) -> Option<usize> {
    let mut is_past = false;
    try_each(|object| {
        let found = is_past.then(|| object.address_of(name)).flatten();
        is_past |= object.is_own();
        found.map_or(ControlFlow::Continue(()), ControlFlow::Break)
    })
}

impl Object {
    /// `None` if its file has been truncated, which takes its pages away.
    fn new(info: &dl_phdr_info) -> Option<Self> {
        let base = info.dlpi_addr as usize;
        // SAFETY: the linker has mapped these, and keeps them while it iterates or runs constructors.
        unsafe {
            sys::is_readable(info.dlpi_phdr as u64).then_some(())?;
            let segments = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let segment = segments.iter().find(|it| it.p_type == libc::PT_DYNAMIC)?;
            let start = Some(info.dlpi_addr.wrapping_add(segment.p_vaddr))
                .filter(|&it| sys::is_readable(it))?;
            let dynamic = slice::from_raw_parts(
                start as *const _,
                segment.p_memsz as usize / size_of::<[u64; 2]>(),
            );
            let path = if info.dlpi_name.is_null() { c"" } else { CStr::from_ptr(info.dlpi_name) };
            Some(Self { base, path, segments, dynamic })
        }
    }

    pub fn stem(&self) -> &'static [u8] {
        stem(self.path)
    }

    pub fn is_own(&self) -> bool {
        self.contains(find_next as *const () as usize)
    }

    pub fn contains(&self, address: usize) -> bool {
        self.ranges(libc::PT_LOAD).any(|(range, _)| range.contains(&address))
    }

    /// The stems of the libraries that it links to.
    pub fn needed(&self) -> impl Iterator<Item = &'static [u8]> {
        self.values(DT_NEEDED).filter_map(|name| Some(stem(self.name(name as u32)?)))
    }

    pub fn address_of(&self, name: &[u8]) -> Option<usize> {
        let table = self.table::<u32>(DT_GNU_HASH)?;
        let hash = name
            .iter()
            .fold(5381_u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        // SAFETY: the linker reads the table in the same way.
        unsafe {
            let [bucket_count, first_symbol, bloom_words] = *table.cast::<[u32; 3]>();
            let buckets = table.add(4 + 2 * bloom_words as usize);
            let mut index = *buckets.add(hash.checked_rem(bucket_count)? as usize);
            loop {
                let chained =
                    *buckets.add((bucket_count + index.checked_sub(first_symbol)?) as usize);
                let symbol = &*self.table::<Elf64_Sym>(DT_SYMTAB)?.add(index as usize);
                if chained | 1 == hash | 1 && self.name(symbol.st_name)?.to_bytes() == name {
                    let is_plain = symbol.st_shndx != 0 && symbol.st_info & 0xf != STT_GNU_IFUNC;
                    return is_plain.then(|| self.base.wrapping_add(symbol.st_value as usize));
                }
                if chained & 1 != 0 {
                    return None;
                }
                index += 1;
            }
        }
    }

    pub fn imports(&self) -> impl Iterator<Item = Import> {
        // The relative relocations come first, and PyTorch has 400,000.
        let relative = self.values(DT_RELACOUNT).next().unwrap_or(0) as usize;
        let data = self.relocations(DT_RELA, DT_RELASZ).get(relative..).unwrap_or_default();
        let (symbols, names) = (self.table::<Elf64_Sym>(DT_SYMTAB), self.table::<u8>(DT_STRTAB));
        data.iter().chain(self.relocations(DT_JMPREL, DT_PLTRELSZ)).filter_map(move |it| {
            if !matches!((it.kind, it.addend), (R_ABSOLUTE | R_GLOB_DAT | R_JUMP_SLOT, 0)) {
                return None;
            }
            // SAFETY: the linker has followed the same indices.
            let name = unsafe {
                CStr::from_ptr(
                    names?.add((*symbols?.add(it.symbol as usize)).st_name as usize).cast(),
                )
            };
            Some(Import { name, pointer: self.pointer(it)?, may_be_lazy: it.kind == R_JUMP_SLOT })
        })
    }

    /// The pointers to one of the object's own functions, which `value` is the symbol's value of.
    pub fn pointers_to(&self, value: u64) -> impl Iterator<Item = &'static AtomicUsize> {
        let relocations = self.relocations(DT_RELA, DT_RELASZ).iter();
        relocations
            .filter(move |it| (it.kind, it.addend) == (R_RELATIVE, value))
            .filter_map(|it| self.pointer(it))
    }

    /// Replaces one of the object's pointers, even if the linker has made it read-only.
    pub fn overwrite(&self, pointer: &AtomicUsize, value: usize) -> bool {
        let address = pointer.as_ptr() as usize;
        let page_bytes = sys::page_bytes();
        let page = address & !(page_bytes - 1);
        let protect = |protection: c_int| {
            // SAFETY: the page is the object's data, and stays readable.
            unsafe { libc::syscall(libc::SYS_mprotect, page, page_bytes, protection) == 0 }
        };
        // The linker leaves a last, partial page writable.
        let is_protected = self
            .ranges(libc::PT_GNU_RELRO)
            .any(|(it, _)| page + page_bytes > it.start && page + page_bytes <= it.end);
        let is_data = self
            .ranges(libc::PT_LOAD)
            .any(|(it, flags)| it.contains(&address) && flags & libc::PF_W != 0);
        if !is_data || is_protected && !protect(libc::PROT_READ | libc::PROT_WRITE) {
            return false;
        }
        pointer.store(value, Ordering::Release);
        if is_protected {
            protect(libc::PROT_READ);
        }
        true
    }

    fn pointer(&self, relocation: &Rela) -> Option<&'static AtomicUsize> {
        let pointer = self.base.wrapping_add(relocation.offset as usize) as *mut usize;
        // SAFETY: the linker has written there.
        pointer.is_aligned().then(|| unsafe { AtomicUsize::from_ptr(pointer) })
    }

    fn ranges(&self, kind: u32) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.segments.iter().filter(move |it| it.p_type == kind).map(|it| {
            let start = self.base.wrapping_add(it.p_vaddr as usize);
            (start..start + it.p_memsz as usize, it.p_flags)
        })
    }

    fn values(&self, tag: u64) -> impl Iterator<Item = u64> {
        let entries = self.dynamic.iter().take_while(|[tag, _]| *tag != 0);
        entries.filter(move |it| it[0] == tag).map(|it| it[1])
    }

    /// glibc relocates these entries in place, but not where they are read-only. musl never does.
    fn table<T>(&self, tag: u64) -> Option<*const T> {
        let value = self.values(tag).next()? as usize;
        let mut candidates = [value, self.base.wrapping_add(value)].into_iter();
        candidates.find(|&address| self.contains(address)).map(|address| address as *const T)
    }

    fn relocations(&self, table: u64, size: u64) -> &'static [Rela] {
        let count = self.values(size).next().unwrap_or(0) as usize / size_of::<Rela>();
        // SAFETY: the linker has read as many.
        self.table(table).map_or(&[], |start| unsafe { slice::from_raw_parts(start, count) })
    }

    fn name(&self, offset: u32) -> Option<&'static CStr> {
        // SAFETY: the offset comes from the object's own tables.
        Some(unsafe { CStr::from_ptr(self.table::<u8>(DT_STRTAB)?.add(offset as usize).cast()) })
    }
}

/// A library's name without its directory, its version, or the hash of a wheel's private copy.
fn stem(path: &CStr) -> &[u8] {
    let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    name.split(|byte| b".-".contains(byte)).next().unwrap_or_default()
}
