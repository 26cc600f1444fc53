//! What an agent tells any local user: metrics, and findings without paths, code or commands.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use std::sync::atomic::AtomicU64;
use strum::VariantArray as _;

use crate::analysis::{
    Cause, DeviceName, DeviceSummary, Finding, Kind, NodeDevice, ProcessSummary, Severity, Summary,
    seconds,
};
use crate::host::process;
use crate::ledger::Ledger;
use crate::model::{Event, EventKind};

type Labels = Vec<(&'static str, String)>;
type Figure<T> = fn(&T) -> Option<f64>;

const PROCESS_GAUGES: [(&str, &str, Figure<DeviceSummary>); 6] = [
    ("process_allocated_bytes", "Live tensors", |it| real(it.allocated_bytes)),
    ("process_reserved_bytes", "The framework's pool", |it| real(it.reserved_bytes)),
    ("process_used_bytes", "What the device charges the process", |it| real(it.used_bytes)),
    ("process_peak_allocated_bytes", "The most that live tensors have been", |it| {
        real(it.peak_allocated_bytes)
    }),
    ("process_largest_free_block_bytes", "The largest hole in the pool", |it| {
        real(Some(it.cache?.largest_free_block_bytes))
    }),
    (
        "process_fragmentation_ratio",
        "The share of the idle cache that one request cannot get",
        |it| Some(it.cache?.fragmentation),
    ),
];
const DEVICE_GAUGES: [(&str, &str, Figure<NodeDevice>); 2] = [
    ("device_total_bytes", "All the memory of the device", |it| real(it.total_bytes)),
    ("device_used_bytes", "What is in use on the device, by anyone", |it| real(it.used_bytes)),
];

fn real(bytes: Option<u64>) -> Option<f64> {
    bytes.map(|bytes| bytes as f64)
}

/// The series that outlive processes.
pub struct Metrics {
    most_processes: usize,
    failures: Family<Labels, Counter>,
    latencies: Family<Labels, Histogram, fn() -> Histogram>,
}

impl Metrics {
    pub fn new(most_processes: usize) -> Self {
        let latencies = Family::new_with_constructor(
            (|| Histogram::new(exponential_buckets(1e-5, 10.0, 6))) as fn() -> Histogram,
        );
        let metrics = Self { most_processes, failures: Family::default(), latencies };
        // So that `increase` sees the first.
        Cause::VARIANTS.iter().for_each(|&cause| metrics.count_failures(cause, 0));
        metrics
    }

    pub fn observe(&self, event: &Event, ledger: &Ledger) {
        if let EventKind::Call { function, latency, .. } = event.kind
            && let Some(name) = ledger.functions.get(&function)
        {
            self.latencies
                .get_or_create(&vec![("function", name.clone())])
                .observe(seconds(latency));
        }
    }

    pub fn count_failures(&self, cause: Cause, count: u64) {
        self.failures.get_or_create(&vec![("cause", <&str>::from(cause).into())]).inc_by(count);
    }

    /// `summary` has only the processes that are running.
    pub fn render(&self, summary: &Summary, is_recording: bool) -> String {
        let mut registry = Registry::with_prefix("memprof");
        let mut gauge = |name, help, series: Vec<(Labels, f64)>| {
            let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
            for (labels, value) in &series {
                family.get_or_create(labels).set(*value);
            }
            registry.register(name, help, family);
        };
        let mut processes: Vec<_> = summary.processes.iter().collect();
        processes.sort_by_key(|process| {
            std::cmp::Reverse(
                process
                    .devices
                    .iter()
                    .map(|it| (it.device != DeviceName::Cpu, it.used_bytes))
                    .max(),
            )
        });
        let omitted = processes.split_off(self.most_processes.min(processes.len()));
        for (name, help, figure) in PROCESS_GAUGES {
            let rows = processes
                .iter()
                .flat_map(|process| process.devices.iter().map(move |device| (process, device)));
            gauge(
                name,
                help,
                rows.filter_map(|(process, device)| {
                    Some((process_labels(process, device), figure(device)?))
                })
                .collect(),
            );
        }
        for (name, help, figure) in DEVICE_GAUGES {
            let devices = summary.recordings.iter().flat_map(|recording| &recording.devices);
            gauge(
                name,
                help,
                devices
                    .filter_map(|it| {
                        Some((
                            labels([
                                ("device", Some(it.device.to_string())),
                                ("uuid", it.uuid.clone()),
                            ]),
                            figure(it)?,
                        ))
                    })
                    .collect(),
            );
        }
        let classes = Kind::VARIANTS
            .iter()
            .flat_map(|&kind| Severity::VARIANTS.iter().map(move |&severity| (kind, severity)));
        let findings = classes.map(|class| {
            let count =
                summary.findings.iter().filter(|it| (it.kind, it.severity) == class).count();
            (
                vec![("kind", class.0.name().into()), ("severity", class.1.name().into())],
                count as f64,
            )
        });
        gauge("findings", "Findings about the processes that are running", findings.collect());
        let (cpu_seconds, resident) = process::own_cost();
        for (name, help, value) in [
            (
                "omitted_processes",
                "Processes past --max-processes, which have no series",
                omitted.len() as f64,
            ),
            ("agent_resident_memory_bytes", "Of the agent and its collector", resident as f64),
            (
                "agent_recording",
                "1 if the rolling recording is being written",
                f64::from(u8::from(is_recording)),
            ),
        ] {
            gauge(name, help, vec![(Vec::new(), value)]);
        }
        for (name, help, value) in [
            ("lost_events", "Events that were lost", summary.lost_events as f64),
            ("agent_cpu_seconds", "Of the agent and its collector", cpu_seconds),
        ] {
            let counter = Counter::<f64, AtomicU64>::default();
            counter.inc_by(value);
            registry.register(name, help, counter);
        }
        registry.register("ooms", "Requests for memory that failed", self.failures.clone());
        registry.register(
            "driver_call_duration_seconds",
            "How long CUDA and HIP calls took",
            self.latencies.clone(),
        );
        let mut text = String::new();
        let _ = prometheus_client::encoding::text::encode_registry(&mut text, &registry);
        in_classic_format(text)
    }
}

/// Every Prometheus reads it. Unlike OpenMetrics, it names a counter with its suffix.
fn in_classic_format(mut text: String) -> String {
    for counter in ["memprof_lost_events", "memprof_agent_cpu_seconds", "memprof_ooms"] {
        text = text.replace(&format!(" {counter} "), &format!(" {counter}_total "));
    }
    text.replace("{} ", " ")
}

/// The encoder escapes nothing, so only harmless characters pass.
fn labels<const N: usize>(all: [(&'static str, Option<String>); N]) -> Labels {
    let harmless = |text: String| {
        text.chars()
            .map(|c| if c.is_alphanumeric() || "-_.:@?/".contains(c) { c } else { '_' })
            .collect()
    };
    all.into_iter().filter_map(|(name, value)| Some((name, harmless(value?)))).collect()
}

/// `job` is Prometheus's own label.
fn process_labels(process: &ProcessSummary, device: &DeviceSummary) -> Labels {
    let identity = process.identity.clone();
    labels([
        ("pid", Some(process.pid.to_string())),
        ("device", Some(device.device.to_string())),
        ("uuid", device.uuid.clone()),
        ("user", identity.user),
        ("container_pid", identity.container_pid.map(|pid| pid.to_string())),
        ("container", identity.container),
        ("pod", identity.pod.or(identity.pod_uid)),
        ("slurm_job", identity.slurm_job),
        ("job_id", identity.job),
        ("rank", identity.rank.map(|rank| rank.to_string())),
    ])
}

/// A finding's own summary names lines and commands, so this has a plain one.
pub fn public_finding(finding: &Finding, ledger: &Ledger) -> Value {
    let cause =
        finding.cause.map(|cause| format!(" ({})", <&str>::from(cause))).unwrap_or_default();
    json!({
        "kind": finding.kind,
        "severity": finding.severity,
        "pid": finding.pid,
        "pids": finding.pids,
        "device": finding.device,
        "cause": finding.cause,
        "site": null,
        "summary": format!("{}{cause} in process {} on {}", finding.kind.name(), finding.pid, finding.device),
        "advice": finding.advice,
        "wasted_bytes": finding.wasted_bytes,
        "evidence": finding.evidence,
        "identity": ledger.process_with_pid(finding.pid).map(|process| &process.identity),
    })
}
