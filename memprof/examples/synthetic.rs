//! Writes a recording through the library, of a job that has many of one thing:
//! `cargo run --example synthetic -- sites 100000 FILE`. `cargo xtask bench growth` uses it.

use std::hash::{BuildHasher as _, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use memprof::model::{
    Device, DriverChange, Event, EventKind, Fact, Frame, FrameId, Gpu, Level, Library, MemoryKind,
    PoolTotals, ProcessId, SessionInfo, Stack, StackId, Vendor,
};
use memprof::recording::Writer;

/// Every stack has this many frames.
const DEPTH: u32 = 20;
const BLOCK_BYTES: u64 = 512;
const FIRST_ADDRESS: u64 = 0x7f00_0000_0000;
const EVENT_INTERVAL_NS: u64 = 10_000;
const BATCH_EVENTS: usize = 1 << 16;
const PID: u32 = 100;
const NOISE_STACKS: u32 = 3000;
/// Each of this many slots of a pool has a block or none.
const NOISE_SLOTS: u64 = 4096;
const SLOT_BYTES: u64 = 16 << 20;

/// The same in every run.
type FixedHasher = BuildHasherDefault<DefaultHasher>;

#[derive(Parser)]
struct Arguments {
    many: Many,
    count: u32,
    file: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Many {
    /// Call sites of equal size, each in a function of its own
    Sites,
    /// Stacks that lead to one call site
    Stacks,
    /// Live blocks from one stack
    Blocks,
    /// Blocks of random sizes, stacks, addresses and times, which no compression helps with
    Noise,
}

struct Job {
    writer: Writer,
    batch: Vec<Event>,
    time: u64,
    allocated: u64,
}

fn main() -> Result<()> {
    let Arguments { many, count, file } = Arguments::parse();
    let mut job = Job { writer: Writer::create(&file)?, batch: Vec::new(), time: 0, allocated: 0 };
    job.start()?;
    // Frames 1 to 10 * DEPTH are ten lines in each function of a chain of calls.
    let call = |depth: u32, line: u32| 1 + 10 * depth + line;
    for (depth, line) in (0..DEPTH).flat_map(|depth| (0..10).map(move |line| (depth, line))) {
        job.define_frame(call(depth, line), format!("layer_{depth}"))?;
    }
    for index in 0..if matches!(many, Many::Noise) { NOISE_STACKS } else { count } {
        let mut frames: Vec<_> = (0..DEPTH).map(|depth| call(depth, 0)).collect();
        match many {
            Many::Sites | Many::Noise => {
                frames[0] = call(DEPTH, index);
                job.define_frame(frames[0], format!("op_{index}"))?;
            }
            // The index's digits choose the lines of the outermost calls.
            Many::Stacks => {
                for (digit, depth) in (0..10).zip((0..DEPTH).rev()) {
                    frames[depth as usize] += index / 10_u32.pow(digit) % 10;
                }
            }
            Many::Blocks if index > 0 => {
                job.keep_block(1)?;
                continue;
            }
            Many::Blocks => {}
        }
        let stack = Stack { frames, ..Stack::default() };
        job.fact(ProcessId::NODE, Fact::Stack { id: index + 1, stack })?;
        job.keep_block(index + 1)?;
    }
    if matches!(many, Many::Noise) {
        job.make_noise(count)?;
    }
    job.fact(ProcessId::NODE, Fact::Closed)?;
    job.writer.append(&job.batch)?;
    job.writer.close()
}

impl Job {
    fn start(&mut self) -> Result<()> {
        let gpu = Gpu {
            vendor: Vendor::Nvidia,
            name: None,
            uuid: None,
            pci_address: None,
            minor: Some(0),
            total_bytes: Some(80 << 30),
        };
        let session = SessionInfo {
            started: 0,
            level: Level::Tensor,
            memprof_version: env!("CARGO_PKG_VERSION").into(),
            hostname: None,
            kernel: None,
            host_total_bytes: None,
            gpus: vec![gpu],
            clock_error: None,
            imported_from: None,
        };
        self.fact(ProcessId::NODE, Fact::Session(session))?;
        let process = ProcessId::new(PID, 1);
        self.fact(process, Fact::Process { parent: None, command: vec!["python".into()] })?;
        let path = "libc10.so".into();
        self.fact(process, Fact::Library { library: Library::Torch, path, late: false })
    }

    fn define_frame(&mut self, id: FrameId, function: String) -> Result<()> {
        let frame = Frame {
            source: Some(format!("x = {function}(x)")),
            function: Some(function),
            file: Some("/home/user/project/model.py".into()),
            line: Some(id),
            library: None,
        };
        self.fact(ProcessId::NODE, Fact::Frame { id, frame })
    }

    /// A temporary comes with each block, so that each is a new peak.
    fn keep_block(&mut self, stack: StackId) -> Result<()> {
        let (device, size) = (Device::Gpu(0), BLOCK_BYTES);
        let totals = |allocated: u64| {
            Some(PoolTotals { allocated, reserved: (allocated + size).next_multiple_of(2 << 20) })
        };
        let address = FIRST_ADDRESS + self.allocated;
        self.allocated += size;
        let (kept, peak) = (totals(self.allocated), totals(self.allocated + size));
        self.change(stack, EventKind::Alloc { device, address, size, totals: kept })?;
        let address = address + size;
        self.change(stack, EventKind::Alloc { device, address, size, totals: peak })?;
        self.change(0, EventKind::Free { device, address, size, totals: kept })
    }

    /// Frees or fills a random slot `count` times.
    fn make_noise(&mut self, count: u32) -> Result<()> {
        let mut draws = 0_u64..;
        let mut random = |below: u64| FixedHasher::default().hash_one(draws.next()) % below;
        let (device, first) = (Device::Gpu(0), FIRST_ADDRESS - NOISE_SLOTS * SLOT_BYTES);
        let size = NOISE_SLOTS * SLOT_BYTES + 2 * SLOT_BYTES;
        let kind = MemoryKind::Plain;
        let segment = DriverChange::Allocated { device, context: 0, kind, address: first, size };
        self.change(0, EventKind::Driver(segment))?;
        let mut slots = vec![None; NOISE_SLOTS as usize];
        for _ in 0..count {
            self.time += random(100 * EVENT_INTERVAL_NS);
            let slot = random(NOISE_SLOTS);
            let totals = |allocated| Some(PoolTotals { allocated, reserved: size });
            if let Some((address, size)) = slots[slot as usize].take() {
                self.allocated -= size;
                let totals = totals(self.allocated);
                self.change(0, EventKind::Free { device, address, size, totals })?;
                continue;
            }
            let [offset, size] =
                [(); 2].map(|()| (1 + random(SLOT_BYTES / 2 / BLOCK_BYTES)) * BLOCK_BYTES);
            let address = first + slot * SLOT_BYTES + offset;
            slots[slot as usize] = Some((address, size));
            self.allocated += size;
            let (stack, totals) =
                (1 + random(NOISE_STACKS.into()) as StackId, totals(self.allocated));
            self.change(stack, EventKind::Alloc { device, address, size, totals })?;
        }
        Ok(())
    }

    fn fact(&mut self, process: ProcessId, fact: Fact) -> Result<()> {
        self.push(Event::fact(self.time, process, fact))
    }

    fn change(&mut self, stack: StackId, kind: EventKind) -> Result<()> {
        self.time += EVENT_INTERVAL_NS;
        let process = ProcessId::new(PID, 1);
        self.push(Event { time: self.time, process, thread: PID, stack, kind })
    }

    fn push(&mut self, event: Event) -> Result<()> {
        self.batch.push(event);
        if self.batch.len() == BATCH_EVENTS {
            self.writer.append(&std::mem::take(&mut self.batch))?;
        }
        Ok(())
    }
}
