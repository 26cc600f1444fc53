//! Hand-made traces for unit tests.
//!
//! A [`Trace`] has a cursor: a time, a process, and that process's device and stack. Each method
//! appends what a real trace would hold at the trace's level, so `alloc` gives no event at level
//! `counters`, and shows in the next `sample`.
//!
//! ```text
//! let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
//! trace.spawn(100, "python train.py").load_torch();
//! let weights = trace.at(&[("train.py", 12, "main")]).alloc(GIB);
//! trace.advance(SECOND).sample().free(weights).exit().close();
//! let summary = trace.summary();
//! ```

pub mod heap;
mod pool;
pub mod scenarios;

use std::collections::BTreeMap;

use self::pool::CachingPool;
use crate::analysis::{Detail, Summary};
use crate::ledger::Ledger;
use crate::model::{
    Device, DriverChange, Event, EventKind, Extension, Fact, Frame, FunctionId, Gpu, GpuIndex,
    GpuProcess, GpuSnapshot, IN_COLLECTION, Identity, Level, Library, Mark, MemoryKind, Nanos,
    OUT_OF_MEMORY, Polled, PoolTotals, ProcessId, Request, Sample, SessionInfo, Stack, StackId,
    TableReason, Vendor, title,
};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000_000_000;

/// What a GPU charges each process for its context.
pub const CONTEXT_BYTES: u64 = 300 * MIB;
pub const HOST_BYTES: u64 = 64 * GIB;

/// Callers of the driver, for [`Trace::driver_alloc`] and the like.
pub const NCCL: &str = "/usr/lib/libnccl.so.2";
pub const TORCH_POOL: &str = "/venv/site-packages/torch/lib/libc10_cuda.so";

const CALL_LATENCY: Nanos = 50_000;
/// Stacks inside a module have the ids above this.
const MODULE_STACKS: StackId = 1 << 20;

pub struct Trace {
    session: SessionInfo,
    events: Vec<Event>,
    now: Nanos,
    pid: u32,
    processes: BTreeMap<u32, ProcessState>,
    untraced: Vec<(GpuIndex, GpuProcess)>,
    next_address: u64,
    frames: Vec<Frame>,
    stacks: Vec<Stack>,
    module_calls: Vec<(StackId, u64)>,
    functions: Vec<String>,
    ranges: Vec<String>,
}

struct ProcessState {
    title: String,
    framework: Option<Library>,
    device: Device,
    stream: u64,
    frames: Vec<Frame>,
    module_stack: Option<StackId>,
    in_backward: bool,
    /// Has an entry for each device that the process has used.
    pools: BTreeMap<Device, CachingPool>,
    /// Each driver allocation's device, kind and size, by address.
    driver_allocations: BTreeMap<u64, (Device, MemoryKind, u64)>,
}

/// The node, the clock and the results.
impl Trace {
    pub fn new(level: Level, gpu_count: u16, gpu_bytes: u64) -> Self {
        let gpu = |index: u16| Gpu {
            vendor: Vendor::Nvidia,
            name: Some("Test GPU".into()),
            uuid: Some(format!("GPU-{index:08}")),
            pci_address: None,
            minor: Some(index.into()),
            total_bytes: Some(gpu_bytes),
        };
        let session = SessionInfo {
            started: 1_700_000_000 * SECOND,
            level,
            memprof_version: "0.0.0".into(),
            hostname: Some("node-1".into()),
            kernel: Some("6.1.0".into()),
            host_total_bytes: Some(HOST_BYTES),
            gpus: (0..gpu_count).map(gpu).collect(),
            clock_error: None,
            imported_from: None,
        };
        Self {
            session,
            events: Vec::new(),
            now: 0,
            pid: 0,
            processes: BTreeMap::new(),
            untraced: Vec::new(),
            next_address: 0x7f00_0000_0000,
            frames: Vec::new(),
            stacks: Vec::new(),
            module_calls: Vec::new(),
            functions: Vec::new(),
            ranges: Vec::new(),
        }
    }

    /// For a test that needs another hostname, start time or the like.
    pub fn session(&mut self) -> &mut SessionInfo {
        &mut self.session
    }

    pub fn now(&self) -> Nanos {
        self.now
    }

    pub fn advance(&mut self, duration: Nanos) -> &mut Self {
        self.now += duration;
        self
    }

    /// Appends any event or [`Fact`] of the node.
    pub fn node_event(&mut self, kind: impl Into<EventKind>) -> &mut Self {
        self.events.push(Event::new(self.now, ProcessId::NODE, kind));
        self
    }

    pub fn close(&mut self) -> &mut Self {
        self.node_event(Fact::Closed)
    }

    pub fn events(&self) -> Vec<Event> {
        let session = Event::fact(0, ProcessId::NODE, Fact::Session(self.session.clone()));
        std::iter::once(session).chain(self.events.iter().cloned()).collect()
    }

    pub fn ledger(&self) -> Ledger {
        Ledger::from_iter(&self.events())
    }

    pub fn summary(&self) -> Summary {
        Summary::of(Some("test.memprof".as_ref()), &self.ledger(), Detail::default())
    }
}

/// Processes, and the cursor.
impl Trace {
    /// Starts a process on GPU 0, and selects it.
    pub fn spawn(&mut self, pid: u32, command: &str) -> &mut Self {
        self.start(pid, None, command)
    }

    /// Starts a child of the selected process, and selects the child.
    pub fn spawn_child(&mut self, pid: u32, command: &str) -> &mut Self {
        self.start(pid, Some(self.pid), command)
    }

    pub fn select(&mut self, pid: u32) -> &mut Self {
        self.pid = pid;
        self
    }

    pub fn process_id(&self) -> ProcessId {
        ProcessId::new(self.pid, 1)
    }

    pub fn rank(&mut self, job: &str, rank: u32, world_size: u32) -> &mut Self {
        let (job, rank, world_size) = (Some(job.into()), Some(rank), Some(world_size));
        self.event(Fact::Identity(Box::new(Identity { job, rank, world_size, ..<_>::default() })))
    }

    pub fn load_cuda(&mut self) -> &mut Self {
        self.load(Library::CudaDriver, "/usr/lib/libcuda.so.1")
    }

    pub fn load_torch(&mut self) -> &mut Self {
        self.load_framework(Library::Torch, "/venv/site-packages/torch/lib/libc10.so")
    }

    /// Loads CUDA too. The events of [`Library::Xla`] carry no totals, as BFC states none.
    pub fn load_framework(&mut self, library: Library, path: &str) -> &mut Self {
        let framework = Some(library);
        self.state().framework = framework;
        self.load_cuda().load(library, path);
        self.event(Fact::Allocator { framework, obstacle: None, may_be_copy: false })
    }

    /// Says that the selected process's requests and allocator settings are recorded.
    pub fn with_requests(&mut self, conf: &str) -> &mut Self {
        let settings = Extension::AllocatorSettings { conf: conf.into(), at_run_time: false };
        let request = Request::encode(Some(Request::implied_by(MIB)), self.state().device);
        self.event(Fact::from(settings)).event(request)
    }

    /// Puts the current stack inside a call of the `nn.Module` at this address.
    pub fn in_module(&mut self, module: u64) -> &mut Self {
        let plain = self.stack(None);
        let id = MODULE_STACKS + intern(&mut self.module_calls, (plain, module)).0;
        let stack = self.stacks[plain as usize - 1].clone();
        self.node_event(Fact::Stack { id, stack });
        self.state().module_stack = Some(id);
        self.node_event(Fact::from(Extension::ModuleCall { stack: id, plain, module }))
    }

    pub fn on(&mut self, device: Device) -> &mut Self {
        self.state().device = device;
        self
    }

    pub fn on_stream(&mut self, stream: u64) -> &mut Self {
        self.state().stream = stream;
        self
    }

    /// Sets the Python stack: file, line and function, innermost first.
    pub fn at(&mut self, frames: &[(&str, u32, &str)]) -> &mut Self {
        let frame = |&(file, line, function): &(&str, u32, &str)| Frame {
            file: Some(file.into()),
            line: Some(line),
            function: Some(function.into()),
            ..Frame::default()
        };
        self.state().frames = frames.iter().map(frame).collect();
        self.state().module_stack = None;
        self
    }

    /// Appends any event or [`Fact`] of the selected process, with its stack if the kind has one.
    pub fn event(&mut self, kind: impl Into<EventKind>) -> &mut Self {
        self.push(kind.into(), None)
    }

    pub fn exit(&mut self) -> &mut Self {
        self.event(Fact::Exited);
        self.processes.remove(&self.pid);
        self
    }
}

/// The framework's pool.
impl Trace {
    /// Allocates a tensor from the cache, or else from a new segment. Returns its address.
    pub fn alloc(&mut self, size: u64) -> u64 {
        let (device, stream) = (self.state().device, self.state().stream);
        let address =
            self.pool().find_free_block(size, stream).unwrap_or_else(|| self.reserve(size));
        self.pool().allocate(address, size);
        let totals = self.stated_totals();
        self.probe(Level::Tensor, EventKind::Alloc { device, address, size, totals }, None);
        address
    }

    /// Frees a tensor, whose segment stays cached.
    pub fn free(&mut self, address: u64) -> &mut Self {
        let (device, size) = (self.state().device, self.pool().free(address));
        let totals = self.stated_totals();
        self.probe(Level::Tensor, EventKind::Free { device, address, size, totals }, None)
    }

    /// Frees a tensor from inside Python's garbage collector.
    pub fn free_in_gc(&mut self, address: u64) -> &mut Self {
        let first = self.events.len();
        self.free(address).events[first..].iter_mut().for_each(|it| it.stack = IN_COLLECTION);
        self
    }

    /// Allocates a tensor, and frees it at once.
    pub fn temporary(&mut self, size: u64) -> &mut Self {
        let address = self.alloc(size);
        self.free(address)
    }

    /// Adds an empty segment to the pool. Returns its address.
    pub fn reserve(&mut self, size: u64) -> u64 {
        let address = match self.state().device {
            Device::Cpu => self.new_address(size),
            _ => self.driver_alloc(TORCH_POOL, size),
        };
        let stream = self.state().stream;
        self.pool().add_segment(address, size, stream);
        address
    }

    pub fn empty_cache(&mut self) -> &mut Self {
        for address in self.pool().release_empty_segments() {
            self.driver_free(address);
        }
        self
    }

    /// The driver refuses the pool a segment, and the framework gives up.
    pub fn oom(&mut self, size: u64) -> &mut Self {
        self.driver_oom(TORCH_POOL, "cudaMalloc", size).framework_oom(size)
    }

    /// The framework gives up without asking the driver, as at a limit of its own.
    pub fn framework_oom(&mut self, size: u64) -> &mut Self {
        self.pool().ooms += 1;
        let (device, totals) = (self.state().device, self.stated_totals());
        self.probe(Level::Driver, EventKind::OutOfMemory { device, size, totals }, None)
    }
}

/// Driver calls. `caller` is the path of the library that makes the call.
impl Trace {
    pub fn open_context(&mut self) -> &mut Self {
        let device = self.state().device;
        self.pool();
        self.probe(Level::Driver, EventKind::Driver(DriverChange::ContextOpened { device }), None)
    }

    pub fn driver_alloc(&mut self, caller: &str, size: u64) -> u64 {
        self.driver_alloc_of(MemoryKind::Plain, "cudaMalloc", caller, size)
    }

    pub fn pinned_alloc(&mut self, caller: &str, size: u64) -> u64 {
        self.driver_alloc_of(MemoryKind::Pinned, "cudaHostAlloc", caller, size)
    }

    /// The GPU does not charge managed memory.
    pub fn managed_alloc(&mut self, caller: &str, size: u64) -> u64 {
        self.driver_alloc_of(MemoryKind::Managed, "cudaMallocManaged", caller, size)
    }

    /// What the selected process could still get from the driver, if it is alone on GPU 0.
    pub fn free_bytes(&mut self) -> u64 {
        let used = self.state().used_bytes(Device::Gpu(0)).unwrap_or(0);
        self.session.gpus[0].total_bytes.unwrap_or(0).saturating_sub(used)
    }

    pub fn driver_free(&mut self, address: u64) -> &mut Self {
        let allocation = self.state().driver_allocations.remove(&address);
        let (_, kind, _) = allocation.expect("no driver allocation has this address");
        self.probe(Level::Driver, EventKind::Driver(DriverChange::Freed { kind, address }), None)
    }

    /// A call of `function` fails for lack of memory.
    pub fn driver_oom(&mut self, caller: &str, function: &str, size: u64) -> &mut Self {
        self.call(caller, function, size, OUT_OF_MEMORY)
    }
}

/// The training loop.
impl Trace {
    /// Runs `body` inside a `record_function` range.
    pub fn range(&mut self, name: &str, body: impl FnOnce(&mut Self)) -> &mut Self {
        let (id, is_new) = intern(&mut self.ranges, name.to_owned());
        if is_new {
            self.node_event(Fact::Range { id, name: name.into() });
        }
        body(self.probe(Level::Tensor, EventKind::Mark(Mark::RangeEntered(id)), None));
        self.probe(Level::Tensor, EventKind::Mark(Mark::RangeLeft), None)
    }

    pub fn backward(&mut self, body: impl FnOnce(&mut Self)) -> &mut Self {
        self.state().in_backward = true;
        body(self.probe(Level::Tensor, EventKind::Mark(Mark::BackwardBegan), None));
        self.state().in_backward = false;
        self.probe(Level::Tensor, EventKind::Mark(Mark::BackwardEnded), None)
    }

    /// Ends a training step.
    pub fn optimizer_step(&mut self, body: impl FnOnce(&mut Self)) -> &mut Self {
        self.range("Optimizer.step#Adam.step", body)
    }
}

/// What the sampler reads.
impl Trace {
    /// One tick for the whole node: [`Self::poll`] of each process, then [`Self::sample_gpus`].
    pub fn sample(&mut self) -> &mut Self {
        let selected = self.pid;
        for pid in self.processes.keys().copied().collect::<Vec<_>>() {
            self.select(pid).poll();
        }
        self.select(selected).sample_gpus()
    }

    /// Reads the totals and counts of the selected process's GPU pools, if it has a framework.
    pub fn poll(&mut self) -> &mut Self {
        let (id, now) = (self.process_id(), self.now);
        let state = self.processes.get_mut(&self.pid).expect("no process is selected");
        for (&device, pool) in &mut state.pools {
            if state.framework.is_some() && device != Device::Cpu {
                let (allocated, reserved, counts) = pool.poll();
                let bytes = Polled::Bytes { device, allocated, reserved: Some(reserved) };
                let polls = [bytes, Polled::Counts { device, counts }];
                self.events.extend(polls.map(|it| Event::new(now, id, EventKind::Polled(it))));
            }
        }
        self
    }

    /// Reads what each GPU charges each process, and takes a snapshot of each GPU.
    pub fn sample_gpus(&mut self) -> &mut Self {
        for gpu in 0..self.session.gpus.len() as GpuIndex {
            let mut listed = Vec::new();
            for (&pid, state) in &self.processes {
                if let used @ Some(_) = state.used_bytes(Device::Gpu(gpu as u8)) {
                    let sample = Sample::Gpu { gpu, used };
                    self.events.push(Event::sample(self.now, ProcessId::new(pid, 1), sample));
                    listed.push(GpuProcess { pid, title: state.title.clone(), used });
                }
            }
            listed.extend(self.untraced.iter().filter(|it| it.0 == gpu).map(|it| it.1.clone()));
            let used = Some(listed.iter().filter_map(|process| process.used).sum());
            self.node_event(EventKind::Sample(Sample::Gpu { gpu, used }));
            self.node_event(Fact::Card(GpuSnapshot { gpu, used, reserved: None, tenants: listed }));
        }
        self
    }

    /// Puts a process that is not traced into every later snapshot of `gpu`.
    pub fn untraced_process(
        &mut self,
        gpu: GpuIndex,
        pid: u32,
        title: &str,
        used: u64,
    ) -> &mut Self {
        self.untraced.push((gpu, GpuProcess { pid, title: title.into(), used: Some(used) }));
        self
    }

    pub fn sample_host(&mut self, resident: u64, private: u64) -> &mut Self {
        self.event(EventKind::Sample(Sample::Host { resident, private: Some(private), peak: None }))
    }

    /// Reads the block table of the selected pool.
    pub fn block_table(&mut self) -> &mut Self {
        let (device, table) = (self.state().device, self.pool().table());
        self.event(Fact::Blocks { device, purpose: TableReason::Look, table })
    }
}

impl Trace {
    fn start(&mut self, pid: u32, parent: Option<u32>, command: &str) -> &mut Self {
        let command: Vec<String> = command.split(' ').map(String::from).collect();
        let state = ProcessState {
            title: title(&command),
            framework: None,
            device: Device::Gpu(0),
            stream: 0,
            frames: Vec::new(),
            module_stack: None,
            in_backward: false,
            pools: BTreeMap::new(),
            driver_allocations: BTreeMap::new(),
        };
        self.processes.insert(pid, state);
        self.select(pid).event(Fact::Process { parent, command })
    }

    fn load(&mut self, library: Library, path: &str) -> &mut Self {
        let fact = Fact::Library { library, path: path.into(), late: false };
        self.probe(Level::Driver, fact.into(), None)
    }

    fn state(&mut self) -> &mut ProcessState {
        self.processes.get_mut(&self.pid).expect("no process is selected")
    }

    fn pool(&mut self) -> &mut CachingPool {
        let state = self.state();
        state.pools.entry(state.device).or_default()
    }

    fn stated_totals(&mut self) -> Option<PoolTotals> {
        let state = self.state();
        let is_stated = state.framework != Some(Library::Xla) && state.device != Device::Cpu;
        is_stated.then(|| self.pool().totals())
    }

    fn new_address(&mut self, size: u64) -> u64 {
        let next = self.next_address + size;
        std::mem::replace(&mut self.next_address, next)
    }

    fn driver_alloc_of(
        &mut self,
        kind: MemoryKind,
        function: &str,
        caller: &str,
        size: u64,
    ) -> u64 {
        let (device, address) = (self.state().device, self.new_address(size));
        self.pool();
        self.state().driver_allocations.insert(address, (device, kind, size));
        let change = DriverChange::Allocated { device, context: 0, kind, address, size };
        self.probe(Level::Driver, EventKind::Driver(change), Some(caller));
        self.call(caller, function, size, 0);
        address
    }

    fn call(&mut self, caller: &str, name: &str, size: u64, status: u32) -> &mut Self {
        let (id, is_new) = intern(&mut self.functions, name.to_owned());
        let (function, device) = (id as FunctionId, self.state().device);
        if is_new {
            self.node_event(Fact::Function { id: function, name: name.into() });
        }
        let call = EventKind::Call { function, device, size, status, latency: CALL_LATENCY };
        self.probe(Level::Driver, call, Some(caller))
    }

    /// Appends an event that only `min_level` and above can see.
    fn probe(&mut self, min_level: Level, kind: EventKind, caller: Option<&str>) -> &mut Self {
        if self.session.level >= min_level { self.push(kind, caller) } else { self }
    }

    fn push(&mut self, kind: EventKind, caller: Option<&str>) -> &mut Self {
        let stack = if kind.has_stack() { self.stack(caller) } else { 0 };
        let thread = if matches!(kind, EventKind::Sample(_)) { 0 } else { self.pid };
        self.events.push(Event { time: self.now, process: self.process_id(), thread, stack, kind });
        self
    }

    fn stack(&mut self, caller: Option<&str>) -> StackId {
        if let Some(id) = self.state().module_stack.filter(|_| caller.is_none()) {
            return id;
        }
        let native = caller.map(|path| Frame { library: Some(path.into()), ..Frame::default() });
        let mut frames = Vec::new();
        for frame in native.into_iter().chain(self.state().frames.clone()) {
            let (id, is_new) = intern(&mut self.frames, frame.clone());
            if is_new {
                self.node_event(Fact::Frame { id, frame });
            }
            frames.push(id);
        }
        if frames.is_empty() {
            return 0;
        }
        let stack = Stack { frames, is_cut: false, in_backward: self.state().in_backward };
        let (id, is_new) = intern(&mut self.stacks, stack.clone());
        if is_new {
            self.node_event(Fact::Stack { id, stack });
        }
        id
    }
}

impl ProcessState {
    /// `None` if the process has no context on `device`.
    fn used_bytes(&self, device: Device) -> Option<u64> {
        let allocations = self.driver_allocations.values();
        let charged = allocations.filter(|it| (it.0, it.1) == (device, MemoryKind::Plain));
        self.pools
            .contains_key(&device)
            .then(|| CONTEXT_BYTES + charged.map(|it| it.2).sum::<u64>())
    }
}

/// Returns the id of `value`, counted from 1, and whether it is new.
fn intern<T: PartialEq>(known: &mut Vec<T>, value: T) -> (u32, bool) {
    match known.iter().position(|it| *it == value) {
        Some(index) => (index as u32 + 1, false),
        None => {
            known.push(value);
            (known.len() as u32, true)
        }
    }
}
