//! Tells which layout a file has, and takes from it what all have in common.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::Value;

use super::{load, number};
use crate::model::total;

const MIB: f64 = 1_048_576.0;
/// The year 2100, in seconds.
const LATEST_TIME: f64 = 4_102_444_800.0;

#[derive(Default)]
pub struct Contents {
    pub layout: &'static str,
    pub samples: Vec<Sample>,
    pub calls: Vec<Call>,
    /// What the request that failed asked for.
    pub refused: Option<u64>,
    /// It may lie between two samples.
    pub peak: Option<u64>,
}

#[derive(Clone, Default)]
pub struct Sample {
    /// Nanoseconds since 1970.
    pub time: u64,
    pub host: Option<String>,
    pub job: Option<String>,
    pub rank: Option<u32>,
    pub pid: u32,
    /// `None` is the host.
    pub gpu: Option<u8>,
    pub allocated: Option<u64>,
    pub reserved: Option<u64>,
    pub used: Option<u64>,
    pub capacity: Option<u64>,
    pub is_failure: bool,
}

pub struct Call {
    pub name: String,
    pub seconds: f64,
    pub allocated: u64,
    pub freed: u64,
    pub peak: u64,
}

/// One object or row.
#[derive(Clone, Copy)]
struct Record<'a>(&'a Value);

impl Record<'_> {
    fn has(self, key: &str) -> bool {
        self.0.get(key).is_some()
    }

    fn text(self, key: &str) -> Option<String> {
        let value = self.0.get(key).filter(|value| !value.is_null())?;
        Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    }

    fn whole<T: TryFrom<i128>>(self, key: &str) -> Result<Option<T>> {
        let convert = || {
            number::whole(&self.0[key])?
                .map(|it| T::try_from(it).ok().with_context(|| format!("{it} is out of range")))
                .transpose()
        };
        convert().context(key.to_owned())
    }

    fn real(self, key: &str) -> Result<Option<f64>> {
        let number = number::real(&self.0[key]).context(key.to_owned())?;
        ensure!(number.is_none_or(|it| it >= 0.0), "{key} is negative");
        Ok(number)
    }

    fn time(self) -> Result<u64> {
        if let Some(nanos) = self.whole::<u64>("timestamp_ns")? {
            return Ok(nanos);
        }
        nanos(&self.0["timestamp"]).context("timestamp")
    }

    /// A file that names no device is of the first GPU.
    fn gpu(self) -> Result<Option<u8>> {
        let id = self.whole::<i16>("device_id")?.unwrap_or(0);
        ensure!(id < 128, "device_id: {id} is out of range");
        Ok(id.try_into().ok())
    }
}

fn nanos(seconds: &Value) -> Result<u64> {
    let time = number::real(seconds)?.context("it is missing")?;
    ensure!(
        (0.0..LATEST_TIME).contains(&time),
        "{seconds} is not a time in seconds. A spreadsheet may have taken its decimal point for a thousands separator"
    );
    Ok((time * 1e6).round() as u64 * 1000)
}

fn each<T>(list: &Value, read: impl Fn(Record) -> Result<T>) -> Result<Vec<T>> {
    let items = list.as_array().map_or(&[][..], Vec::as_slice).iter().zip(1..);
    items
        .map(|(item, number)| read(Record(item)).with_context(|| format!("row {number}")))
        .collect()
}

pub fn read(path: &Path, value: Value) -> Result<Contents> {
    let beside = |name: &str| path.with_file_name(name);
    let (root, rows) = (Record(&value), value.as_array().map_or(&[][..], Vec::as_slice));
    let has = |key| rows.iter().any(|row| Record(row).has(key));
    let samples = |layout, samples| Contents { layout, samples, ..Contents::default() };
    Ok(if has("allocator_allocated_bytes") {
        samples("telemetry events", each(&value, telemetry)?)
    } else if root.has("allocator_allocated_bytes") {
        samples("telemetry events", vec![telemetry(root)?])
    } else if value["events"].get(0).is_some_and(|it| Record(it).has("allocator_allocated_bytes")) {
        of_tfmemprof(root, samples("tfmemprof events", each(&value["events"], telemetry)?))?
    } else if root.has("memory_usage") {
        of_tfmemprof(root, samples("tfmemprof samples", columns(root, "memory_usage", MIB)?))?
    } else if has("gpu_memory_mb") {
        samples("tfmemprof samples", each(&value, tensorflow_snapshot)?)
    } else if has("allocated_memory") {
        samples("gpumemprof snapshots", each(&value, snapshot)?)
    } else if has("function_name") || has("execution_time") {
        Contents {
            calls: without_total(each(&value, call)?),
            ..samples("gpumemprof results", Vec::new())
        }
    } else if root.has("snapshots") || root.has("results") {
        profile(&value)?
    } else if has("memory_allocated") {
        let read = |name| load(&beside(name)).unwrap_or_default();
        let pid = Record(&read("environment.json")).whole("pid")?.unwrap_or(0);
        let all = each(&value, |event| Ok(Sample { pid, ..flight_event(event)? }))?;
        Contents {
            refused: read("metadata.json")["exception_message"].as_str().and_then(requested),
            ..samples("an OOM bundle", all)
        }
    } else if root.has("timestamps") && root.has("allocated") {
        diagnosis(root, Record(&load(&beside("diagnostic_summary.json")).unwrap_or_default()))?
    } else if let Some(segments) = value["segments"].as_array().filter(|_| root.has("sessions")) {
        let names = segments
            .iter()
            .filter_map(|segment| Path::new(segment["filename"].as_str()?).file_name()?.to_str());
        let parts =
            names.map(|name| Ok(read_part(&beside(name)).context(name.to_owned())?.samples));
        samples("a telemetry sink", parts.collect::<Result<Vec<_>>>()?.concat())
    } else if let Some(main) = path
        .parent()
        .and_then(super::main_file)
        .filter(|main| main != path && !main.ends_with("manifest.json"))
    {
        bail!("it holds no measurements. Give the folder that it is in, or {}", main.display())
    } else if value.as_array().is_some_and(Vec::is_empty) {
        bail!("it holds no data. Record again while the job runs")
    } else {
        bail!(
            "it is JSON, but holds no measurements in a layout of gpumemprof or tfmemprof. Give a recording, or a file from their monitor or track"
        )
    })
}

/// One that cannot name further files.
fn read_part(path: &Path) -> Result<Contents> {
    let value = load(path)?;
    let rows = if value.is_array() { value } else { Value::Array(vec![value]) };
    Ok(Contents { samples: each(&rows, telemetry)?, ..Contents::default() })
}

/// tfmemprof stores a failed reading as zero.
fn of_tfmemprof(root: Record, mut contents: Contents) -> Result<Contents> {
    let has_data = contents.samples.iter().any(|sample| sample.allocated > Some(0));
    ensure!(
        has_data,
        "it holds no data: every reading is zero, as when tfmemprof could not read the device. Record again while the job is on that GPU, or with --device /CPU:0"
    );
    contents.samples.retain(|sample| sample.allocated > Some(0));
    contents.peak = root.real("peak_memory")?.map(|it| (it * MIB).round() as u64);
    Ok(contents)
}

fn telemetry(event: Record) -> Result<Sample> {
    // In the older tool's files, this is only the larger of the other two.
    let is_ours =
        event.text("collector").is_some_and(|it| it.to_lowercase().starts_with("memprof"));
    Ok(Sample {
        time: event.time()?,
        host: event.text("host"),
        job: event.text("job_id"),
        rank: event
            .whole("rank")?
            .filter(|_| event.whole::<u32>("world_size").is_ok_and(|size| size > Some(1))),
        pid: event.whole::<i64>("pid")?.and_then(|pid| pid.try_into().ok()).unwrap_or(0),
        gpu: event.gpu()?,
        allocated: event.whole("allocator_allocated_bytes")?,
        reserved: event.whole("allocator_reserved_bytes")?,
        used: event.whole("device_used_bytes")?.filter(|_| is_ours),
        capacity: event.whole("device_total_bytes")?,
        is_failure: is_failure(event),
    })
}

fn is_failure(event: Record) -> bool {
    let says = |key, words: &[&str]| {
        event
            .text(key)
            .is_some_and(|text| words.iter().any(|word| text.to_lowercase().contains(word)))
    };
    says("event_type", &["error"]) && says("context", &["oom", "out of memory"])
}

fn snapshot(row: Record) -> Result<Sample> {
    let (allocated, reserved) = (row.whole("allocated_memory")?, row.whole("reserved_memory")?);
    Ok(Sample { time: row.time()?, gpu: row.gpu()?, allocated, reserved, ..Sample::default() })
}

fn tensorflow_snapshot(row: Record) -> Result<Sample> {
    let allocated = row.real("gpu_memory_mb")?.map(|it| (it * MIB).round() as u64);
    Ok(Sample { time: row.time()?, gpu: Some(0), allocated, ..Sample::default() })
}

fn flight_event(event: Record) -> Result<Sample> {
    Ok(Sample {
        time: event.time()?,
        gpu: event.gpu()?,
        allocated: event.whole("memory_allocated")?,
        reserved: event.whole("memory_reserved")?,
        capacity: event.whole("device_total")?,
        is_failure: is_failure(event),
        ..Sample::default()
    })
}

fn call(row: Record) -> Result<Call> {
    let bytes = |key| anyhow::Ok(row.whole(key)?.unwrap_or(0));
    Ok(Call {
        name: row.text("function_name").context("it has no function_name")?,
        seconds: row.real("execution_time")?.context("it has no execution_time")?,
        allocated: bytes("memory_allocated")?,
        freed: bytes("memory_freed")?,
        peak: bytes("peak_memory")?.max(bytes("peak_memory_usage")?),
    })
}

/// A spreadsheet's last row may be the sum of the others.
fn without_total(mut calls: Vec<Call>) -> Vec<Call> {
    if let [others @ .., last] = &calls[..]
        && others.len() > 1
        && last.peak > others.iter().map(|it| it.peak).max().unwrap_or(0)
        && last.peak == total(others.iter().map(|it| it.peak))
        && last.allocated == total(others.iter().map(|it| it.allocated))
        && (last.seconds - others.iter().map(|it| it.seconds).sum::<f64>()).abs()
            < last.seconds / 100.0
    {
        calls.pop();
    }
    calls
}

fn profile(export: &Value) -> Result<Contents> {
    let of_call = |result: Record| {
        ["memory_before", "memory_peak", "memory_after"]
            .into_iter()
            .filter_map(|key| result.0.get(key))
            .map(|it| snapshot(Record(it)))
            .collect::<Result<Vec<_>>>()
    };
    let monitored = each(&export["snapshots"], |row| {
        if row.has("gpu_memory_mb") { tensorflow_snapshot(row) } else { snapshot(row) }
    })?;
    let samples = [monitored, each(&export["results"], of_call)?.concat()].concat();
    Ok(Contents {
        layout: "a gpumemprof profile",
        samples,
        calls: each(&export["results"], call)?,
        ..Contents::default()
    })
}

/// Parallel lists, with values in units of `unit` bytes.
fn columns(root: Record, key: &str, unit: f64) -> Result<Vec<Sample>> {
    let list =
        |key: &str| root.0[key].as_array().with_context(|| format!("it has no list called {key}"));
    let (times, values) = (list("timestamps")?, list(key)?);
    ensure!(
        times.len() == values.len(),
        "it has {} timestamps for {} values of {key}",
        times.len(),
        values.len()
    );
    let bytes = |value: &Value| {
        let number = number::real(value)?;
        ensure!(number.is_none_or(|it| it >= 0.0), "{value} is negative");
        Ok(number.map(|it| (it * unit).round() as u64))
    };
    let sample = |(index, (time, value))| {
        let reserved = bytes(&root.0["reserved"][index])?;
        Ok(Sample {
            time: nanos(time)?,
            gpu: Some(0),
            allocated: bytes(value)?,
            reserved,
            ..Sample::default()
        })
    };
    times.iter().zip(values).enumerate().map(sample).collect()
}

fn diagnosis(timeline: Record, summary: Record) -> Result<Contents> {
    let (mut samples, capacity) =
        (columns(timeline, "allocated", 1.0)?, summary.whole("total_bytes")?.filter(|&it| it > 0));
    let gpu = (summary.text("backend").as_deref() != Some("cpu")).then_some(0);
    samples.iter_mut().for_each(|sample| (sample.capacity, sample.gpu) = (capacity, gpu));
    if let Some(last) = samples.last_mut() {
        last.is_failure = summary.whole::<u64>("num_ooms")? > Some(0);
    }
    Ok(Contents { layout: "a diagnose bundle", samples, ..Contents::default() })
}

/// From PyTorch's message, which rounds it.
fn requested(message: &str) -> Option<u64> {
    let words: Vec<_> = message.split_once("ried to allocate ")?.1.split(' ').take(2).collect();
    let bytes = words
        .concat()
        .trim_end_matches(['.', ','])
        .replace("bytes", "")
        .parse::<bytesize::ByteSize>()
        .ok()?
        .as_u64();
    // In GiB it is good to 5 MiB either way, and a round number in that range is the likeliest.
    let (step, slack) = (20 << 20, 5 << 20);
    Some(
        Some(bytes.saturating_add(step / 2) / step * step)
            .filter(|it| bytes >= 1 << 30 && it.abs_diff(bytes) <= slack)
            .unwrap_or(bytes),
    )
}
