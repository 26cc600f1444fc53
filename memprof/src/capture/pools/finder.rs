//! Finds the allocators and the Python interpreter in one process, as it loads and starts them.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::time::Instant;

use crate::allocator::{ALLOCATORS, PoolReader};
use crate::capture::libraries::library_at;
use crate::capture::{symbols, visibility};
use crate::cpython::{Build, Runtime};
use crate::host::{self, JobFiles, Mapping, ProcessMemory, confinement, process};
use crate::model::{
    BlockTable, Device, Library, PoolReadError, ProcessId, ReadFailure, Vendor, Visibility,
};

/// Why an allocator cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Obstacle {
    pub error: PoolReadError,
    /// Why it was not found, where that is known.
    pub cause: Option<ReadFailure>,
}

impl From<PoolReadError> for Obstacle {
    fn from(error: PoolReadError) -> Self {
        Self { error, cause: None }
    }
}

impl From<ReadFailure> for Obstacle {
    fn from(cause: ReadFailure) -> Self {
        Self { error: PoolReadError::NotFound, cause: Some(cause) }
    }
}

pub struct AllocatorFinder {
    pub memory: ProcessMemory,
    pub python: Option<Runtime>,
    /// A reader for each allocator whose library is loaded, by its index in [`ALLOCATORS`].
    readers: BTreeMap<usize, Box<dyn PoolReader>>,
    id: ProcessId,
    files: Option<JobFiles>,
    vendor: Vendor,
    /// `VmLib` at the last scan, or in gVisor `VmSize`. The mappings are read again only when it changes.
    code_size: Option<u64>,
    scanned_inodes: Vec<u64>,
    /// Why an allocator's library could not be read at the last scan.
    library_failure: Option<ReadFailure>,
    /// The same for a file that may hold the interpreter.
    pub python_failure: Option<ReadFailure>,
}

impl AllocatorFinder {
    pub fn new(id: ProcessId) -> Result<Self, Obstacle> {
        if confinement::is_gvisor_sandbox(id.pid()) {
            return Err(ReadFailure::Sandboxed.into());
        }
        let memory = ProcessMemory::open(id.pid()).map_err(|error| {
            log::debug!("process {}: cannot open its memory: {error}", id.pid());
            match error.kind() {
                _ if process::resident_bytes(id.pid()).is_none() => ReadFailure::Exited.into(),
                ErrorKind::PermissionDenied => PoolReadError::NoPermission.into(),
                _ => Obstacle::from(ReadFailure::MemoryUnreadable),
            }
        })?;
        let (python, readers, files, code_size, scanned_inodes, library_failure, python_failure) =
            Default::default();
        let vendor = Vendor::Nvidia;
        Ok(Self {
            memory,
            python,
            readers,
            id,
            files,
            vendor,
            code_size,
            scanned_inodes,
            library_failure,
            python_failure,
        })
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

    /// The table of each pool that is in use and can be read by `deadline`.
    pub fn block_tables(&self, deadline: Instant) -> BTreeMap<Device, BlockTable> {
        let pools = self.readers().flat_map(|reader| {
            let all = reader.totals(&self.memory).unwrap_or_default().into_iter();
            all.filter(|totals| reader.is_used(totals)).map(move |totals| (reader, totals.device))
        });
        pools
            .filter_map(|(reader, device)| {
                Some((device, reader.block_table(&self.memory, device, deadline)?.1))
            })
            .collect()
    }

    pub fn is_searching(&self) -> bool {
        self.readers().any(|reader| reader.is_searching())
    }

    /// The process's framework, and why its pools cannot be read. One that can be read is
    /// preferred.
    pub fn status(&self) -> Option<(Library, Option<Obstacle>)> {
        let obstacle = |reader: &dyn PoolReader| match reader.error()? {
            PoolReadError::NotFound if reader.is_searching() => Some(ReadFailure::Searching.into()),
            // The allocator may be in the one of a framework's libraries that could not be read.
            PoolReadError::NotFound if self.library_failure.is_some() => {
                self.library_failure.map(Obstacle::from)
            }
            error @ PoolReadError::NotFound if reader.has_symbols() => Some(error.into()),
            PoolReadError::NotFound => Some(ReadFailure::SymbolsMissing.into()),
            error => Some(error.into()),
        };
        self.readers
            .iter()
            .map(|(&index, reader)| (ALLOCATORS[index].library(), obstacle(reader.as_ref())))
            .min_by_key(|(_, error)| error.is_some())
    }

    pub fn visibility(&self) -> Option<Visibility> {
        visibility::read(self.id.pid(), self.files.as_ref(), self.vendor)
    }

    /// Whether the job is over. Later readings would show its teardown, not its work.
    pub fn is_finalizing(&self) -> bool {
        self.python.is_some_and(|it| it.is_finalizing(&self.memory))
    }

    fn scan_libraries(&mut self) {
        let pid = self.id.pid();
        let code_size = process::status(pid).and_then(|status| status.vmlib.or(status.vmsize));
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
        (self.library_failure, self.python_failure) = (None, None);
        for mapping in mappings {
            // A file that cannot be read is tried again when the process next maps one.
            if self.add_file(&mapping) {
                self.scanned_inodes.push(mapping.inode);
            }
        }
    }

    /// Returns whether the file could be read.
    fn add_file(&mut self, mapping: &Mapping) -> bool {
        let (files, mut failure) = (self.files.as_ref(), None);
        if let Some((index, vendor)) = allocator_in(&mapping.path) {
            let resolve = &mut |names: &[&str]| {
                let found = symbols::try_addresses(mapping, files, names);
                found.inspect_err(|&cause| failure = Some(cause)).unwrap_or_default()
            };
            self.readers
                .entry(index)
                .or_insert_with(|| ALLOCATORS[index].new_reader(self.id.pid()))
                .add_library(resolve);
            if vendor == Vendor::Amd {
                self.vendor = vendor;
            }
            self.library_failure = self.library_failure.or(failure);
        } else if self.python.is_none() {
            let build =
                symbols::with_elf(
                    mapping,
                    files,
                    |elf| Ok(Build::detect(elf).and_then(Result::ok)),
                );
            let build = build.inspect_err(|&cause| failure = Some(cause)).ok().flatten();
            self.python = build.map(|build| Runtime::new(build, mapping.load_address()));
            self.python_failure = self.python_failure.or(failure);
        }
        failure.is_none()
    }
}

/// The index of the allocator whose reader needs this file, and the file's vendor.
fn allocator_in(path: &str) -> Option<(usize, Vendor)> {
    let mut allocators = ALLOCATORS.iter().enumerate();
    allocators.find_map(|(index, allocator)| Some((index, allocator.pool_library_vendor(path)?)))
}
