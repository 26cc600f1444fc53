//! A pprof profile of bytes by stack. The messages below are the fields of `profile.proto` that this needs.

use std::io::Write;

use anyhow::{Result, ensure};
use flate2::write::GzEncoder;
use prost::Message;
use rustc_hash::FxHashMap;

use super::options::Options;
use crate::analysis::{DeviceName, block_sets};
use crate::ledger::{AttributionKey, Ledger};
use crate::model::Frame;

const SAMPLE_TYPES: [[&str; 2]; 4] = [
    ["alloc_objects", "count"],
    ["alloc_space", "bytes"],
    ["inuse_space", "bytes"],
    ["peak_space", "bytes"],
];

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<Pair>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(uint64, tag = "9")]
    started: u64,
    #[prost(uint64, tag = "10")]
    duration: u64,
}

/// A value's type and unit, a label's key and text, or a line's function and number.
#[derive(Clone, Copy, Message)]
struct Pair(#[prost(uint64, tag = "1")] u64, #[prost(uint64, tag = "2")] u64);

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Pair>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, optional, tag = "4")]
    line: Option<Pair>,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

#[derive(Default)]
struct Builder {
    profile: Profile,
    strings: FxHashMap<String, u64>,
    locations: FxHashMap<Frame, u64>,
}

/// Profiles the blocks that count as allocated: on the GPUs if any is in use, else on the host.
pub fn write(ledger: &Ledger, options: &Options, out: impl Write) -> Result<()> {
    let mut builder = Builder::default();
    builder.string("");
    builder.profile.sample_types =
        SAMPLE_TYPES.map(|[name, unit]| Pair(builder.string(name), builder.string(unit))).into();
    let processes = ledger.processes().iter().filter(|process| options.includes(process.id));
    let mut sets = Vec::new();
    for process in processes {
        for (device, is_allocated, blocks) in block_sets(ledger, process) {
            sets.extend(is_allocated.then_some((process, device, blocks)));
        }
    }
    if sets.iter().any(|&(_, device, _)| device != DeviceName::Cpu) {
        sets.retain(|&(_, device, _)| device != DeviceName::Cpu);
    }
    for (process, device, blocks) in sets {
        let labels = [("pid", process.id.pid().to_string()), ("device", device.to_string())];
        let labels = labels.map(|(key, text)| Pair(builder.string(key), builder.string(&text)));
        for (key, stats) in blocks.entries() {
            let &AttributionKey::Stack(stack) = key else { continue };
            let mut locations: Vec<_> =
                ledger.stacks.frames(stack).map(|frame| builder.location(frame)).collect();
            let name = if ledger.stacks.stack(stack).site.is_before_tracing {
                "allocated before tracing"
            } else {
                "(no stack)"
            };
            locations.extend(locations.is_empty().then(|| {
                builder.location(&Frame { function: Some(name.into()), ..Frame::default() })
            }));
            let values = vec![stats.allocations, stats.allocated, stats.live, stats.at_peak];
            builder.profile.samples.push(Sample { locations, values, labels: labels.into() });
        }
    }
    ensure!(
        !builder.profile.samples.is_empty(),
        "the recording has no allocations with stacks. Record at level tensor"
    );
    (builder.profile.started, builder.profile.duration) =
        (ledger.session.as_ref().map_or(0, |it| it.started), ledger.duration);
    let mut compressed = GzEncoder::new(out, flate2::Compression::default());
    compressed.write_all(&builder.profile.encode_to_vec())?;
    Ok(compressed.finish().map(drop)?)
}

impl Builder {
    fn string(&mut self, text: &str) -> u64 {
        *self.strings.entry(text.into()).or_insert_with(|| {
            self.profile.strings.push(text.into());
            self.profile.strings.len() as u64 - 1
        })
    }

    fn location(&mut self, frame: &Frame) -> u64 {
        if let Some(&id) = self.locations.get(frame) {
            return id;
        }
        let (id, file) = (
            self.locations.len() as u64 + 1,
            frame.file.as_deref().or(frame.library.as_deref()).unwrap_or_default(),
        );
        let function = Function {
            id,
            name: self.string(frame.function.as_deref().unwrap_or(file)),
            file: self.string(file),
        };
        self.profile.functions.push(function);
        self.profile
            .locations
            .push(Location { id, line: Some(Pair(id, frame.line.unwrap_or(0).into())) });
        self.locations.insert(frame.clone(), id);
        id
    }
}
