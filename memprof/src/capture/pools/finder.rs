//! Finds the allocators in one process, and its interpreter, as it loads and starts them.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::allocator::{Totals, bfc, torch};
use crate::binary::Elf;
use crate::capture::libraries::library_at;
use crate::capture::{symbols, visibility};
use crate::cpython::{Build, Runtime};
use crate::host::{self, JobFiles, Mapping, ProcessMemory, process};
use crate::model::{Library, PoolReadError, ProcessId, Vendor, Visibility};

/// Larger mappings are data, and heaps of this size are searched only at their ends.
const LARGEST_SEARCH: u64 = 1 << 30;
/// After a search of the heap, the next waits this many times as long as it took.
const REST_WITH_NONE: u32 = 10;
const REST_WITH_SOME: u32 = 300;

pub struct AllocatorFinder {
    pub memory: ProcessMemory,
    pub torch: Option<Result<torch::Allocator, PoolReadError>>,
    pub python: Option<Runtime>,
    id: ProcessId,
    files: Option<JobFiles>,
    vendor: Vendor,
    /// How much code it had mapped at the last look, and from which inodes.
    code_size: Option<u64>,
    inodes: Vec<u64>,
    torch_symbol: Option<u64>,
    bfc: Option<BfcSearch>,
}

struct BfcSearch {
    vtables: Vec<u64>,
    found: Vec<bfc::Allocator>,
    /// What is left of this search: whole mappings, and the resident parts of the one under way.
    mappings: Vec<Range<u64>>,
    parts: Vec<Range<u64>>,
    spent: Duration,
    next: Instant,
}

impl AllocatorFinder {
    pub fn new(id: ProcessId) -> std::io::Result<Self> {
        let memory = ProcessMemory::open(id.pid())?;
        let (torch, python, files, code_size, inodes, torch_symbol, bfc) = Default::default();
        let vendor = Vendor::Nvidia;
        Ok(Self { memory, torch, python, id, files, vendor, code_size, inodes, torch_symbol, bfc })
    }

    /// Looks for what is new. A search of the heap stops at `deadline`, and goes on next time.
    pub fn update(&mut self, deadline: Instant) {
        if !matches!(self.torch, Some(Ok(_))) || self.bfc.is_some() {
            self.look_at_libraries();
        }
        if let Some(symbol) = self.torch_symbol.filter(|_| !matches!(self.torch, Some(Ok(_)))) {
            self.torch = Some(torch::Allocator::find(&self.memory, symbol));
        }
        if let Some(bfc) = &mut self.bfc {
            bfc.advance(self.id.pid(), &self.memory, deadline);
        }
    }

    pub fn is_searching(&self) -> bool {
        self.bfc.as_ref().is_some_and(BfcSearch::is_under_way)
    }

    /// The framework that it has, and what stands in the way of reading it.
    pub fn status(&self) -> Option<(Library, Option<PoolReadError>)> {
        let torch =
            self.torch.as_ref().map(|found| (Library::Torch, found.as_ref().err().copied()));
        let bfc = (self.bfc.as_ref())
            .map(|bfc| (Library::Xla, bfc.found.is_empty().then_some(PoolReadError::NotFound)));
        torch.into_iter().chain(bfc).min_by_key(|(_, obstacle)| obstacle.is_some())
    }

    /// One for each BFC allocator; `None` if one could not be read.
    pub fn bfc_totals(&self) -> Option<Vec<Totals>> {
        self.bfc.iter().flat_map(|bfc| &bfc.found).map(|found| found.totals(&self.memory)).collect()
    }

    pub fn visibility(&self) -> Option<Visibility> {
        visibility::read(self.id.pid(), self.files.as_ref(), self.vendor)
    }

    /// From then on, what is read is no longer the job's but its teardown's.
    pub fn has_ended(&self) -> bool {
        !self.memory.is_current() || self.python.is_some_and(|it| it.is_finalizing(&self.memory))
    }

    fn look_at_libraries(&mut self) {
        let pid = self.id.pid();
        let code_size = process::status(pid).and_then(|status| status.vmlib);
        if std::mem::replace(&mut self.code_size, code_size) == code_size {
            return;
        }
        let executable = process::executable(pid);
        let mut mappings = host::mappings(pid, |path| {
            torch::is_in_library(path)
                || matches!(library_at(path), Some(Library::Xla | Library::Python))
                || Some(path) == executable.as_deref()
        });
        host::keep_first_of_each_file(&mut mappings);
        mappings.retain(|mapping| !self.inodes.contains(&mapping.inode));
        if !mappings.is_empty() {
            self.files = JobFiles::of(self.id);
        }
        for mapping in mappings {
            self.inodes.push(mapping.inode);
            self.look_at(&mapping);
        }
    }

    fn look_at(&mut self, mapping: &Mapping) {
        let find = |names| symbols::addresses(mapping, self.files.as_ref(), names);
        if torch::is_in_library(&mapping.path) {
            self.torch_symbol = self.torch_symbol.or(find(&torch::BACKEND_SYMBOLS).pop());
            self.torch.get_or_insert(Err(PoolReadError::NotFound));
        } else if library_at(&mapping.path) == Some(Library::Xla) {
            let bfc = self.bfc.get_or_insert_with(BfcSearch::new);
            let vtables = find(&bfc::VTABLE_SYMBOLS).into_iter();
            bfc.vtables.extend(vtables.map(|table| table.wrapping_add(bfc::VTABLE_HEADER)));
        } else if self.python.is_none() {
            self.python = mapping.open(self.files.as_ref()).ok().and_then(|file| {
                let build = Build::detect(&Elf::read(&file).ok()?)?.ok()?;
                Some(Runtime::new(build, mapping.load_address()))
            });
        }
        if ["/libc10_hip", "/xla_rocm"].iter().any(|name| mapping.path.contains(name)) {
            self.vendor = Vendor::Amd;
        }
    }
}

impl BfcSearch {
    fn new() -> Self {
        let (vtables, found, mappings, parts, spent) = Default::default();
        Self { vtables, found, mappings, parts, spent, next: Instant::now() }
    }

    fn is_under_way(&self) -> bool {
        !self.mappings.is_empty() || !self.parts.is_empty()
    }

    fn advance(&mut self, pid: u32, memory: &ProcessMemory, deadline: Instant) {
        let start = Instant::now();
        self.found.retain(|allocator| allocator.is_alive(memory));
        if !self.is_under_way() {
            if start < self.next || self.vtables.is_empty() {
                return;
            }
            self.mappings = host::heaps(pid);
        }
        while Instant::now() < deadline {
            if self.parts.is_empty() {
                let Some(Range { start, end }) = self.mappings.pop() else { break };
                self.parts = memory.resident(start.max(end.saturating_sub(LARGEST_SEARCH))..end);
            }
            bfc::search(memory, &self.vtables, &mut self.parts, deadline, &mut self.found);
        }
        self.spent += start.elapsed();
        if !self.is_under_way() {
            let rest = if self.found.is_empty() { REST_WITH_NONE } else { REST_WITH_SOME };
            self.next = Instant::now() + std::mem::take(&mut self.spent) * rest;
        }
    }
}
