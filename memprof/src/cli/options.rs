//! The flags that several commands share.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use serde::Serialize;

use super::output;
use crate::capture::Features;
use crate::model::{Level, Thresholds};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_TIME: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[value(alias = "text")]
    Txt,
    Json,
}

#[derive(Args)]
pub struct Report {
    /// [default: json if the output ends in .json, else txt]
    #[arg(long)]
    pub format: Option<Format>,
    /// Write to this file, not to standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

impl Report {
    pub fn format(&self) -> Format {
        self.format.unwrap_or_else(|| self.output.as_deref().map_or(Format::Txt, Format::of))
    }

    /// The output, if its name is a picture's.
    pub fn picture(&self) -> Option<&Path> {
        self.output.as_deref().filter(|path| super::plot::format_of(path).is_ok())
    }

    pub fn write(&self, json: &impl Serialize, text: impl Display) -> Result<()> {
        if let Some(path) = self.picture() {
            bail!(
                "{} names a picture, and this is a report. Use `memprof plot`, or .txt or .json",
                path.display()
            );
        }
        let text = self.format().render(json, text)?;
        match &self.output {
            Some(path) => output::write_report(path, text),
            None => output::print(text),
        }
    }
}

impl Format {
    pub fn of(path: &Path) -> Self {
        let is_json =
            path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        if is_json { Self::Json } else { Self::Txt }
    }

    pub fn render(self, json: &impl Serialize, text: impl Display) -> Result<String> {
        match self {
            Self::Json => output::json(json),
            Self::Txt => Ok(text.to_string()),
        }
    }
}

#[derive(Args)]
pub struct RecordingOptions {
    /// Where to record [default: memprof-NAME-TIME.memprof]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Replace the file if it exists
    #[arg(short, long)]
    pub force: bool,
    /// Time between samples of the counters, in seconds or with a unit
    #[arg(short, long, value_name = "S", default_value = "0.2", value_parser = interval)]
    pub interval: Duration,
    /// Show no status line and no summary
    #[arg(short, long)]
    pub quiet: bool,
}

#[derive(Args, Clone)]
pub struct ThresholdOptions {
    /// The share of a GPU, idle caches aside, that is a warning [default: 80]
    #[arg(long, value_name = "PERCENT", value_parser = thousandths)]
    warning_threshold: Option<u16>,
    /// And that is critical [default: 95]
    #[arg(long, value_name = "PERCENT", value_parser = thousandths)]
    critical_threshold: Option<u16>,
    /// What one process may hold on one device, in MiB or with a unit
    #[arg(long, value_name = "MIB", value_parser = mebibytes)]
    pub threshold: Option<u64>,
}

impl ThresholdOptions {
    pub fn if_given(&self) -> Result<Option<Thresholds>> {
        let usual = Thresholds::default();
        let (warning, critical) = match (self.warning_threshold, self.critical_threshold) {
            (None, None) if self.threshold.is_none() => return Ok(None),
            (Some(warning), Some(critical)) if warning > critical => {
                bail!("--warning-threshold is above --critical-threshold. Swap them")
            }
            (Some(warning), critical) => (warning, critical.unwrap_or(usual.critical.max(warning))),
            (None, critical) => (
                usual.warning.min(critical.unwrap_or(usual.critical)),
                critical.unwrap_or(usual.critical),
            ),
        };
        if warning < 10 {
            log::warn!(
                "the thresholds are percentages, so {} is not {}%",
                f64::from(warning) / 10.0,
                warning * 10
            );
        }
        Ok(Some(Thresholds { warning, critical, bytes: self.threshold }))
    }
}

fn thousandths(text: &str) -> Result<u16, &'static str> {
    let percent =
        text.trim_end_matches('%').parse::<f64>().ok().filter(|it| (0.1..=100.0).contains(it));
    percent
        .map(|it| (it * 10.0).round() as u16)
        .ok_or("give a percentage from 0.1 to 100, such as 80")
}

pub fn mebibytes(text: &str) -> Result<u64, &'static str> {
    match text.parse::<f64>() {
        Ok(number @ 0.0..1e12) => Ok((number * f64::from(1 << 20)) as u64),
        Ok(_) => Err("give a number of MiB that is not negative"),
        Err(_) => size(text),
    }
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    text.parse::<ByteSize>()
        .map(|size| size.as_u64())
        .map_err(|_| "give a size, such as 500MiB or 10GiB")
}

/// The defaults of a set of flags.
pub fn defaults<T: Args>() -> T {
    let command = T::augment_args(clap::Command::new("memprof").no_binary_name(true));
    T::from_arg_matches(&command.get_matches_from([""; 0]))
        .expect("none of these flags is required")
}

#[derive(Args)]
pub struct ProbeOptions {
    /// How much to trace [default: tensor; driver for the whole node and for diagnose]
    #[arg(short, long, value_parser = level())]
    pub level: Option<Level>,
    /// Raise only the collector through sudo; the job and the files stay yours
    #[arg(long)]
    pub sudo: bool,
    /// Room for events that have yet to be read
    #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = ring_size)]
    pub ring_size: u32,
}

impl ProbeOptions {
    pub fn at(level: Level) -> Self {
        Self { level: Some(level), sudo: false, ring_size: 0 }
    }
}

/// `MEMPROF_DISABLE` makes memprof do without kernel features, as it would on an older kernel.
pub fn features() -> Result<Features> {
    let mut features = Features { multi_links: true, return_probes: true };
    for name in std::env::var("MEMPROF_DISABLE").unwrap_or_default().split(',').map(str::trim) {
        match name {
            "uprobe_multi" => features.multi_links = false,
            "uretprobe" => features.return_probes = false,
            "" => {}
            _ => bail!(
                "MEMPROF_DISABLE names '{name}'. It takes uprobe_multi, uretprobe, or both with a comma"
            ),
        }
    }
    Ok(features)
}

pub fn level() -> impl TypedValueParser<Value = Level> {
    let values = Level::ALL.map(|level| {
        PossibleValue::new(level.name()).help(match level {
            Level::Counters => {
                "the GPU's, the host's and the allocators' own counters; needs no eBPF"
            }
            Level::Driver => "also CUDA and HIP calls, and out-of-memory errors",
            Level::Tensor => "also every allocation of PyTorch, TensorFlow and JAX",
        })
    });
    PossibleValuesParser::new(values).try_map(|name| {
        Level::ALL.into_iter().find(|level| level.name() == name).ok_or("no such level")
    })
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    parsed
        .filter(|time| !time.is_zero() && *time < LONGEST_TIME)
        .ok_or("give a positive time, such as 0.5, 200ms or 10m")
}

pub fn duration_or_zero(text: &str) -> Result<Duration, &'static str> {
    if text.parse() == Ok(0.0) { Ok(Duration::ZERO) } else { duration(text) }
}

pub fn interval(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?)
        .filter(|&time| time >= SHORTEST_INTERVAL)
        .ok_or("polling faster than every 10ms would stall the job")
}

fn ring_size(text: &str) -> Result<u32, &'static str> {
    let size = text
        .parse::<ByteSize>()
        .ok()
        .filter(|size| (ByteSize::kib(4)..=ByteSize::gib(1)).contains(size));
    size.map(|size| (size.as_u64() as u32).next_power_of_two())
        .ok_or("give a size from 4KiB to 1GiB")
}
