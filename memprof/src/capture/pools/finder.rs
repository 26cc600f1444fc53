//! Finds the allocators and the Python interpreter in one process, as it loads and starts them.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::allocator::{ALLOCATORS, PoolReader};
use crate::binary::Elf;
use crate::capture::libraries::library_at;
use crate::capture::{symbols, visibility};
use crate::cpython::{Build, Runtime};
use crate::host::{self, JobFiles, Mapping, ProcessMemory, process};
use crate::model::{Library, PoolReadError, ProcessId, Vendor, Visibility};

pub struct AllocatorFinder {
    pub memory: ProcessMemory,
    pub python: Option<Runtime>,
    /// A reader for each allocator whose library is loaded, by its index in [`ALLOCATORS`].
    readers: BTreeMap<usize, Box<dyn PoolReader>>,
    id: ProcessId,
    files: Option<JobFiles>,
    vendor: Vendor,
    /// `VmLib` at the last scan. The mappings are read again only when it changes.
    code_size: Option<u64>,
    scanned_inodes: Vec<u64>,
}

impl AllocatorFinder {
    pub fn new(id: ProcessId) -> std::io::Result<Self> {
        let memory = ProcessMemory::open(id.pid())?;
        let (python, readers, files, code_size, scanned_inodes) = Default::default();
        let vendor = Vendor::Nvidia;
        Ok(Self { memory, python, readers, id, files, vendor, code_size, scanned_inodes })
    }

    /// Looks for new libraries and pools. A heap search stops at `deadline`, and resumes next time.
    pub fn update(&mut self, deadline: Instant) {
        if self.readers.is_empty() || self.readers().any(|reader| reader.needs_libraries()) {
            self.scan_libraries();
        }
        for reader in self.readers.values_mut() {
            reader.find_pools(&self.memory, deadline);
        }
    }

    pub fn readers(&self) -> impl Iterator<Item = &dyn PoolReader> {
        self.readers.values().map(Box::as_ref)
    }

    pub fn is_searching(&self) -> bool {
        self.readers().any(|reader| reader.is_searching())
    }

    /// The process's framework, and why its pools cannot be read. One that can be read is
    /// preferred.
    pub fn status(&self) -> Option<(Library, Option<PoolReadError>)> {
        self.readers
            .iter()
            .map(|(&index, reader)| (ALLOCATORS[index].library(), reader.error()))
            .min_by_key(|(_, error)| error.is_some())
    }

    pub fn visibility(&self) -> Option<Visibility> {
        visibility::read(self.id.pid(), self.files.as_ref(), self.vendor)
    }

    /// Whether the job is over. Later readings would show its teardown, not its work.
    pub fn has_ended(&self) -> bool {
        !self.memory.is_current() || self.python.is_some_and(|it| it.is_finalizing(&self.memory))
    }

    fn scan_libraries(&mut self) {
        let pid = self.id.pid();
        let code_size = process::status(pid).and_then(|status| status.vmlib);
        if std::mem::replace(&mut self.code_size, code_size) == code_size {
            return;
        }
        let executable = process::executable(pid);
        let mut mappings = host::mappings(pid, |path| {
            allocator_in(path).is_some()
                || library_at(path) == Some(Library::Python)
                || Some(path) == executable.as_deref()
        });
        host::keep_first_of_each_file(&mut mappings);
        mappings.retain(|mapping| !self.scanned_inodes.contains(&mapping.inode));
        if !mappings.is_empty() {
            self.files = JobFiles::of(self.id);
        }
        for mapping in mappings {
            self.scanned_inodes.push(mapping.inode);
            self.add_file(&mapping);
        }
    }

    fn add_file(&mut self, mapping: &Mapping) {
        let files = self.files.as_ref();
        if let Some((index, vendor)) = allocator_in(&mapping.path) {
            self.readers
                .entry(index)
                .or_insert_with(|| ALLOCATORS[index].new_reader(self.id.pid()))
                .add_library(&|names| symbols::addresses(mapping, files, names));
            if vendor == Vendor::Amd {
                self.vendor = vendor;
            }
        } else if self.python.is_none() {
            self.python = mapping.open(files).ok().and_then(|file| {
                let build = Build::detect(&Elf::read(&file).ok()?)?.ok()?;
                Some(Runtime::new(build, mapping.load_address()))
            });
        }
    }
}

/// The index of the allocator whose reader needs this file, and the file's vendor.
fn allocator_in(path: &str) -> Option<(usize, Vendor)> {
    let mut allocators = ALLOCATORS.iter().enumerate();
    allocators.find_map(|(index, allocator)| Some((index, allocator.pool_library_vendor(path)?)))
}
