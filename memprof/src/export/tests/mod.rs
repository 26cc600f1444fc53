//! Each export of one small trace, read back with a decoder.

mod metrics;
mod parquet;
mod protobuf;
mod tables;
mod torch_snapshot;

use anyhow::Result;

use super::{Format, Options, Sink, Source, Table};
use crate::model::{Device, Extension, Fact, Level, Request};
use crate::testing::{GIB, MIB, MILLISECOND, SECOND, Trace};

/// The start of every [`Trace`], in seconds since 1970.
const STARTED: u64 = 1_700_000_000;
/// The first address that a [`Trace`] hands out.
const BASE: u64 = 0x7f00_0000_0000;

/// | Time   | PID | Event                                                        |
/// |--------|-----|--------------------------------------------------------------|
/// | 1 s    | 100 | `train.py:10` allocates 4 MiB, and keeps it                  |
/// | 2 s    | 100 | In the range "step", `model.py:5` allocates 8 MiB            |
/// | 2.05 s | 100 | The 8 MiB are freed, and the range ends                      |
/// | 3 s    | 200 | `eval.py:3` allocates 2 MiB. The GPU's counters are sampled  |
/// | 4 s    | 100 | `train.py:30` fails to get 16 GiB                            |
fn two_processes() -> Trace {
    let mut trace = Trace::new(Level::Tensor, 1, 8 * GIB);
    trace.spawn(200, "python eval.py").load_torch();
    trace.spawn(100, "python train.py").load_torch().rank("job-7", 3, 4);
    trace.advance(SECOND).at(&[("train.py", 10, "main")]).alloc(4 * MIB);
    trace.advance(SECOND).at(&[("model.py", 5, "forward"), ("train.py", 20, "main")]);
    trace.range("step", |trace| {
        let activations = trace.alloc(8 * MIB);
        trace.advance(50 * MILLISECOND).free(activations);
    });
    trace.advance(950 * MILLISECOND).select(200).at(&[("eval.py", 3, "main")]).alloc(2 * MIB);
    trace.sample_gpus();
    trace.advance(SECOND).select(100).at(&[("train.py", 30, "main")]).oom(16 * GIB).close();
    trace
}

/// Three blocks of 1,024 bytes: one for 1,000 bytes on stream 7, one whose request is unknown, and
/// one whose request is implied. Then one for 600 bytes comes and goes, and the job changes its setup.
fn job_with_requests() -> Trace {
    let (mut trace, device) = (Trace::new(Level::Tensor, 1, GIB), Device::Gpu(0));
    let request = |size, stream| Request::encode(Some(Request { size, stream }), device);
    let settings = |conf: &str, at_run_time| {
        Fact::from(Extension::AllocatorSettings { conf: conf.into(), at_run_time })
    };
    trace.spawn(1, "python").load_torch().reserve(2 * MIB);
    trace.event(Fact::from(Extension::TorchVersion("2.6.0".into()))).event(settings("", false));
    trace.event(request(1000, 7)).alloc(1024);
    trace.event(Request::encode(None, device)).alloc(1024);
    trace.alloc(1024);
    trace.event(request(600, 9)).temporary(1024);
    trace.event(Fact::from(Extension::EmptyCache)).event(settings("max_split_size_mb:64", true));
    for bytes in [GIB / 2, Extension::NO_LIMIT] {
        trace.event(Fact::from(Extension::MemoryLimit { device, bytes }));
    }
    trace
}

const ALL: Options = Options { table: Table::Samples, interval: None, pid: None };

fn only(pid: u32) -> Options {
    Options { pid: Some(pid), ..ALL }
}

fn export(trace: &Trace, format: Format, options: &Options) -> Result<Vec<u8>> {
    let events = trace.events();
    let play = |sink: &mut Sink| {
        events.iter().for_each(sink);
        Ok(())
    };
    let mut bytes = Vec::new();
    super::write(&Source { ledger: &trace.ledger(), play: &play }, format, options, &mut bytes)?;
    Ok(bytes)
}
