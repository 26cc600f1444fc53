//! Writes a recording through the library, of a job that has many of one thing:
//! `cargo run --example synthetic -- sites 100000 FILE`. `cargo xtask bench growth` uses it.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use memprof::model::{
    Device, Event, EventKind, Fact, Frame, FrameId, Gpu, Level, Library, PoolTotals, ProcessId,
    SessionInfo, Stack, StackId, Vendor,
};
use memprof::recording::Writer;

/// Every stack has this many frames.
const DEPTH: u32 = 20;
const BLOCK_BYTES: u64 = 512;
const FIRST_ADDRESS: u64 = 0x7f00_0000_0000;
const EVENT_INTERVAL_NS: u64 = 10_000;
const BATCH_EVENTS: usize = 1 << 16;
const PID: u32 = 100;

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
    for index in 0..count {
        let mut frames: Vec<_> = (0..DEPTH).map(|depth| call(depth, 0)).collect();
        match many {
            Many::Sites => {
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
