//! Detects a file's layout, and extracts what all layouts have in common.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::Value;

use super::bundle::main_file;
use super::document;
use crate::import::number;
use crate::model::total;

const MIB: f64 = 1_048_576.0;
/// The year 2100, in seconds.
const MAX_UNIX_SECONDS: f64 = 4_102_444_800.0;

#[derive(Default)]
pub struct Contents {
    pub layout: &'static str,
    pub samples: Vec<ImportedSample>,
    pub calls: Vec<ProfiledCall>,
    /// The size of the allocation that failed.
    pub oom_request_bytes: Option<u64>,
    /// The peak that the file states, which may lie between two samples.
    pub peak: Option<u64>,
}

#[derive(Clone, Default)]
pub struct ImportedSample {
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
    pub is_oom: bool,
}

pub struct ProfiledCall {
    pub name: String,
    pub seconds: f64,
    pub allocated: u64,
    pub freed: u64,
    pub peak: u64,
}

/// One object or row.
#[derive(Clone, Copy)]
struct Row<'a>(&'a Value);

impl Row<'_> {
    fn has(self, key: &str) -> bool {
        self.0.get(key).is_some()
    }

    fn text(self, key: &str) -> Option<String> {
        let value = self.0.get(key).filter(|value| !value.is_null())?;
        Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    }

    fn integer<T: TryFrom<i128>>(self, key: &str) -> Result<Option<T>> {
        let convert = || {
            number::integer(&self.0[key])?
                .map(|it| T::try_from(it).ok().with_context(|| format!("{it} is out of range")))
                .transpose()
        };
        convert().context(key.to_owned())
    }

    fn float(self, key: &str) -> Result<Option<f64>> {
        let number = number::float(&self.0[key]).context(key.to_owned())?;
        ensure!(number.is_none_or(|it| it >= 0.0), "{key} is negative");
        Ok(number)
    }

    fn time(self) -> Result<u64> {
        if let Some(nanos) = self.integer::<u64>("timestamp_ns")? {
            return Ok(nanos);
        }
        nanos(&self.0["timestamp"]).context("timestamp")
    }

    /// A file that names no device describes the first GPU.
    fn gpu(self) -> Result<Option<u8>> {
        let id = self.integer::<i16>("device_id")?.unwrap_or(0);
        ensure!(id < 128, "device_id: {id} is out of range");
        Ok(id.try_into().ok())
    }
}

fn nanos(seconds: &Value) -> Result<u64> {
    let time = number::float(seconds)?.context("it is missing")?;
    ensure!(
        (0.0..MAX_UNIX_SECONDS).contains(&time),
        "{seconds} is not a time in seconds. A spreadsheet may have taken its decimal point for a thousands separator"
    );
    Ok((time * 1e6).round() as u64 * 1000)
}

fn map_rows<T>(list: &Value, read: impl Fn(Row) -> Result<T>) -> Result<Vec<T>> {
    let items = list.as_array().map_or(&[][..], Vec::as_slice).iter().zip(1..);
    items.map(|(item, number)| read(Row(item)).with_context(|| format!("row {number}"))).collect()
}

pub fn read(path: &Path, value: Value) -> Result<Contents> {
    let beside = |name: &str| path.with_file_name(name);
    let (root, rows) = (Row(&value), value.as_array().map_or(&[][..], Vec::as_slice));
    let has = |key| rows.iter().any(|row| Row(row).has(key));
    let samples = |layout, samples| Contents { layout, samples, ..Contents::default() };
    Ok(if has("allocator_allocated_bytes") {
        samples("telemetry events", map_rows(&value, telemetry)?)
    } else if root.has("allocator_allocated_bytes") {
        samples("telemetry events", vec![telemetry(root)?])
    } else if value["events"].get(0).is_some_and(|it| Row(it).has("allocator_allocated_bytes")) {
        finish_tfmemprof(root, samples("tfmemprof events", map_rows(&value["events"], telemetry)?))?
    } else if root.has("memory_usage") {
        finish_tfmemprof(
            root,
            samples("tfmemprof samples", columns(root, "memory_usage", mebibytes)?),
        )?
    } else if has("gpu_memory_mb") {
        samples("tfmemprof samples", map_rows(&value, tensorflow_snapshot)?)
    } else if has("allocated_memory") {
        samples("gpumemprof snapshots", map_rows(&value, snapshot)?)
    } else if has("function_name") || has("execution_time") {
        Contents {
            calls: without_total(map_rows(&value, call)?),
            ..samples("gpumemprof results", Vec::new())
        }
    } else if root.has("snapshots") || root.has("results") {
        profile(&value)?
    } else if has("memory_allocated") {
        let read = |name| document::load_optional(&beside(name));
        let pid = Row(&read("environment.json")).integer("pid")?.unwrap_or(0);
        let all = map_rows(&value, |event| Ok(ImportedSample { pid, ..oom_bundle_event(event)? }))?;
        Contents {
            oom_request_bytes: read("metadata.json")["exception_message"]
                .as_str()
                .and_then(requested_bytes),
            ..samples("an OOM bundle", all)
        }
    } else if root.has("timestamps") && root.has("allocated") {
        let name = "diagnostic_summary.json";
        diagnose_bundle(root, Row(&document::load_optional(&beside(name))))?
    } else if let Some(segments) = value["segments"].as_array().filter(|_| root.has("sessions")) {
        let names = segments
            .iter()
            .filter_map(|segment| Path::new(segment["filename"].as_str()?).file_name()?.to_str());
        let mut seen = BTreeSet::new();
        let parts = names
            .filter(|&name| seen.insert(name))
            .map(|name| Ok(read_sink_file(&beside(name)).context(name.to_owned())?.samples));
        samples("a telemetry sink", parts.collect::<Result<Vec<_>>>()?.concat())
    } else if let Some(main) = path
        .parent()
        .and_then(main_file)
        .filter(|main| main != path && !main.ends_with("manifest.json"))
    {
        bail!("it holds no measurements. Give the directory that it is in, or {}", main.display())
    } else if value.as_array().is_some_and(Vec::is_empty) {
        bail!("it holds no data. Record again while the job runs")
    } else {
        bail!(
            "it is JSON, but holds no measurements in a layout of gpumemprof, tfmemprof or PyTorch's profiler. Give a recording, or one of their files"
        )
    })
}

/// Reads one file of a telemetry sink, which cannot name further files.
fn read_sink_file(path: &Path) -> Result<Contents> {
    let value = document::load(path)?;
    let rows = if value.is_array() { value } else { Value::Array(vec![value]) };
    Ok(Contents { samples: map_rows(&rows, telemetry)?, ..Contents::default() })
}

/// tfmemprof stores a failed reading as zero.
fn finish_tfmemprof(root: Row, mut contents: Contents) -> Result<Contents> {
    let has_data = contents.samples.iter().any(|sample| sample.allocated > Some(0));
    ensure!(
        has_data,
        "it holds no data: every reading is zero, as when tfmemprof could not read the device. Record again while the job is on that GPU, or with --device /CPU:0"
    );
    contents.samples.retain(|sample| sample.allocated > Some(0));
    contents.peak = root.float("peak_memory")?.map(|it| (it * MIB).round() as u64);
    Ok(contents)
}

fn telemetry(event: Row) -> Result<ImportedSample> {
    // A spreadsheet's row of totals has its label here, and plausible numbers in the other columns.
    event.float("schema_version")?;
    // In gpu-memory-profiler's files, `device_used_bytes` is only the larger of allocated and
    // reserved.
    let is_from_memprof =
        event.text("collector").is_some_and(|it| it.to_lowercase().starts_with("memprof"));
    Ok(ImportedSample {
        time: event.time()?,
        host: event.text("host"),
        job: event.text("job_id"),
        rank: event
            .integer("rank")?
            .filter(|_| event.integer::<u32>("world_size").is_ok_and(|size| size > Some(1))),
        pid: event.integer::<i64>("pid")?.and_then(|pid| pid.try_into().ok()).unwrap_or(0),
        gpu: event.gpu()?,
        allocated: event.integer("allocator_allocated_bytes")?,
        reserved: event.integer("allocator_reserved_bytes")?,
        used: event.integer("device_used_bytes")?.filter(|_| is_from_memprof),
        capacity: event.integer("device_total_bytes")?,
        is_oom: is_oom(event),
    })
}

fn is_oom(event: Row) -> bool {
    let mentions = |key, words: &[&str]| {
        event
            .text(key)
            .is_some_and(|text| words.iter().any(|word| text.to_lowercase().contains(word)))
    };
    mentions("event_type", &["error"]) && mentions("context", &["oom", "out of memory"])
}

fn snapshot(row: Row) -> Result<ImportedSample> {
    let (allocated, reserved) = (row.integer("allocated_memory")?, row.integer("reserved_memory")?);
    Ok(ImportedSample {
        time: row.time()?,
        gpu: row.gpu()?,
        allocated,
        reserved,
        ..ImportedSample::default()
    })
}

fn tensorflow_snapshot(row: Row) -> Result<ImportedSample> {
    let allocated = row.float("gpu_memory_mb")?.map(|it| (it * MIB).round() as u64);
    Ok(ImportedSample { time: row.time()?, gpu: Some(0), allocated, ..ImportedSample::default() })
}

fn oom_bundle_event(event: Row) -> Result<ImportedSample> {
    Ok(ImportedSample {
        time: event.time()?,
        gpu: event.gpu()?,
        allocated: event.integer("memory_allocated")?,
        reserved: event.integer("memory_reserved")?,
        capacity: event.integer("device_total")?,
        is_oom: is_oom(event),
        ..ImportedSample::default()
    })
}

fn call(row: Row) -> Result<ProfiledCall> {
    let bytes = |key| anyhow::Ok(row.integer(key)?.unwrap_or(0));
    Ok(ProfiledCall {
        name: row.text("function_name").context("it has no function_name")?,
        seconds: row.float("execution_time")?.context("it has no execution_time")?,
        allocated: bytes("memory_allocated")?,
        freed: bytes("memory_freed")?,
        peak: bytes("peak_memory")?.max(bytes("peak_memory_usage")?),
    })
}

/// A spreadsheet's last row may be the sum of the others.
fn without_total(mut calls: Vec<ProfiledCall>) -> Vec<ProfiledCall> {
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
    let call_snapshots = |result: Row| {
        ["memory_before", "memory_peak", "memory_after"]
            .into_iter()
            .filter_map(|key| result.0.get(key))
            .map(|it| snapshot(Row(it)))
            .collect::<Result<Vec<_>>>()
    };
    let monitored = map_rows(&export["snapshots"], |row| {
        if row.has("gpu_memory_mb") { tensorflow_snapshot(row) } else { snapshot(row) }
    })?;
    let samples = [monitored, map_rows(&export["results"], call_snapshots)?.concat()].concat();
    Ok(Contents {
        layout: "a gpumemprof profile",
        samples,
        calls: map_rows(&export["results"], call)?,
        ..Contents::default()
    })
}

fn scaled(value: &Value, unit: f64) -> Result<Option<u64>> {
    let number = number::float(value)?;
    ensure!(number.is_none_or(|it| it >= 0.0), "{value} is negative");
    Ok(number.map(|it| (it * unit).round() as u64))
}

fn mebibytes(value: &Value) -> Result<Option<u64>> {
    scaled(value, MIB)
}

fn bytes(value: &Value) -> Result<Option<u64>> {
    if value.is_f64() {
        return scaled(value, 1.0);
    }
    let in_range = |it| u64::try_from(it).ok().with_context(|| format!("{value} is out of range"));
    number::integer(value)?.map(in_range).transpose()
}

/// Reads parallel lists. `bytes` converts their values.
fn columns(
    root: Row,
    key: &str,
    bytes: fn(&Value) -> Result<Option<u64>>,
) -> Result<Vec<ImportedSample>> {
    let list =
        |key: &str| root.0[key].as_array().with_context(|| format!("it has no list called {key}"));
    let (times, values) = (list("timestamps")?, list(key)?);
    ensure!(
        times.len() == values.len(),
        "it has {} timestamps for {} values of {key}",
        times.len(),
        values.len()
    );
    let sample = |(index, (time, value))| {
        let reserved = bytes(&root.0["reserved"][index])?;
        Ok(ImportedSample {
            time: nanos(time)?,
            gpu: Some(0),
            allocated: bytes(value)?,
            reserved,
            ..ImportedSample::default()
        })
    };
    times.iter().zip(values).enumerate().map(sample).collect()
}

fn diagnose_bundle(timeline: Row, summary: Row) -> Result<Contents> {
    let (mut samples, capacity) = (
        columns(timeline, "allocated", bytes)?,
        summary.integer("total_bytes")?.filter(|&it| it > 0),
    );
    let gpu = (summary.text("backend").as_deref() != Some("cpu")).then_some(0);
    samples.iter_mut().for_each(|sample| (sample.capacity, sample.gpu) = (capacity, gpu));
    if let Some(last) = samples.last_mut() {
        last.is_oom = summary.integer::<u64>("num_ooms")? > Some(0);
    }
    Ok(Contents { layout: "a diagnose bundle", samples, ..Contents::default() })
}

/// The failed allocation's size, from PyTorch's OOM message, which rounds it.
fn requested_bytes(message: &str) -> Option<u64> {
    let words: Vec<_> = message.split_once("ried to allocate ")?.1.split(' ').take(2).collect();
    let bytes = words
        .concat()
        .trim_end_matches(['.', ','])
        .replace("bytes", "")
        .parse::<bytesize::ByteSize>()
        .ok()?
        .as_u64();
    // A size in GiB is good to 5 MiB either way, and a round number in that range is the likeliest.
    let (step, slack) = (20 << 20, 5 << 20);
    Some(
        Some(bytes.saturating_add(step / 2) / step * step)
            .filter(|it| bytes >= 1 << 30 && it.abs_diff(bytes) <= slack)
            .unwrap_or(bytes),
    )
}
