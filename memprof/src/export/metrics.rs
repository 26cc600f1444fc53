//! What the agent serves to any local user: Prometheus metrics, and findings without paths, code or commands.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use prometheus_client::encoding::{prometheus_text, text};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use strum::VariantArray as _;

use crate::analysis::{
    Cause, DeviceName, DeviceSummary, Finding, Kind, NewKind, NodeDevice, ProcessSummary, Severity,
    Summary, seconds,
};
use crate::ledger::Ledger;
use crate::model::{ContainerName, Event, EventKind};

const PREFIX: &str = "memprof";

type Labels = Vec<(&'static str, String)>;
/// A gauge's name, its help text, and how to read its value. An unknown value has no series.
type GaugeSpec<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

/// Finds what Kubernetes calls the container with an id.
type NameLookup = fn(&str) -> Option<ContainerName>;

const PROCESS_GAUGES: [GaugeSpec<DeviceSummary>; 6] = [
    ("process_allocated_bytes", "Bytes in live tensors", |it| float(it.allocated_bytes)),
    ("process_reserved_bytes", "Bytes in the framework's pool", |it| float(it.reserved_bytes)),
    ("process_used_bytes", "Bytes that the device charges the process", |it| float(it.used_bytes)),
    ("process_peak_allocated_bytes", "Peak bytes in live tensors", |it| {
        float(it.peak_allocated_bytes)
    }),
    ("process_largest_free_block_bytes", "Size of the largest free block in the pool", |it| {
        Some(it.cache?.largest_free_block_bytes as f64)
    }),
    (
        "process_fragmentation_ratio",
        "Share of the idle cache that a single request cannot get",
        |it| Some(it.cache?.fragmentation),
    ),
];
const DEVICE_GAUGES: [GaugeSpec<NodeDevice>; 2] = [
    ("device_total_bytes", "Total memory of the device", |it| float(it.total_bytes)),
    ("device_used_bytes", "Memory in use on the device, by all processes", |it| {
        float(it.used_bytes)
    }),
];

fn float(bytes: Option<u64>) -> Option<f64> {
    bytes.map(|bytes| bytes as f64)
}

/// The agent's own health and overhead. The overhead includes its collector's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AgentStatus {
    /// Whether the rolling recording is being written.
    pub is_recording: bool,
    pub cpu_seconds: f64,
    pub resident_bytes: u64,
    /// How long ago the time is up to which all events have arrived.
    pub event_lag: Duration,
    pub collector_restarts: u64,
}

/// The series that outlive processes. The others are read from a [`Summary`] at each scrape.
pub struct Metrics {
    max_processes: usize,
    container_name: NameLookup,
    ooms: Family<Labels, Counter>,
    oom_alerts: Family<Labels, Counter>,
    latencies: Family<Labels, Histogram, fn() -> Histogram>,
}

impl Metrics {
    /// Only the `max_processes` largest processes get series, which bounds the cardinality.
    pub fn new(max_processes: usize) -> Self {
        let latencies = Family::new_with_constructor(
            (|| Histogram::new(exponential_buckets(1e-5, 10.0, 6))) as fn() -> Histogram,
        );
        let metrics = Self {
            max_processes,
            container_name: |_| None,
            ooms: Family::default(),
            oom_alerts: Family::default(),
            latencies,
        };
        // PromQL's `increase` misses the first OOM unless the series starts at zero.
        for &cause in Cause::VARIANTS {
            metrics.count_ooms(cause, 0);
            metrics.count_oom_alerts(cause, 0);
        }
        metrics
    }

    /// Labels the processes of pods with the names that `container_name` finds.
    pub(crate) fn with_container_names(self, container_name: NameLookup) -> Self {
        Self { container_name, ..self }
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

    pub fn count_ooms(&self, cause: Cause, count: u64) {
        self.ooms.get_or_create(&vec![("cause", <&str>::from(cause).into())]).inc_by(count);
    }

    pub(crate) fn count_oom_alerts(&self, cause: Cause, count: u64) {
        self.oom_alerts.get_or_create(&vec![("cause", <&str>::from(cause).into())]).inc_by(count);
    }

    /// All series, in the Prometheus text format 0.0.4. `summary` must hold only running processes.
    pub fn encode(&self, summary: &Summary, agent: AgentStatus) -> String {
        let mut registry = Registry::with_prefix(PREFIX);
        let (processes, omitted) = largest_processes(summary, self.max_processes);
        register_processes(&mut registry, &processes, self.container_name);
        register_devices(&mut registry, summary);
        register_findings(&mut registry, summary);
        registry.register(
            "omitted_processes",
            "Processes beyond --max-processes, which have no series",
            ConstGauge::new(omitted as f64),
        );
        register_agent(&mut registry, agent);
        registry.register(
            "lost_events",
            "Events that were lost",
            ConstCounter::new(summary.lost_events as f64),
        );
        registry.register("ooms", "Allocations that ran out of memory", self.ooms.clone());
        registry.register(
            "oom_alerts",
            "Times that a job ran out of memory and did not recover, or kept skipping its work",
            self.oom_alerts.clone(),
        );

        let mut histograms = Registry::with_prefix(PREFIX);
        histograms.register(
            "driver_call_duration_seconds",
            "Latency of CUDA and HIP calls",
            self.latencies.clone(),
        );

        // Writing to a `String` cannot fail.
        let mut exposition = String::new();
        let _ = prometheus_text::encode(&mut exposition, &registry);
        // A histogram has the same syntax in OpenMetrics, and that encoder writes `le="1.0"`. The
        // other writes `le="1"`, which Prometheus 2 would store as a different series.
        let _ = text::encode_registry(&mut exposition, &histograms);
        exposition
    }
}

/// The `limit` processes that use the most memory, GPU users first, and how many are left out.
fn largest_processes(summary: &Summary, limit: usize) -> (Vec<&ProcessSummary>, usize) {
    let mut processes: Vec<_> = summary.processes.iter().collect();
    processes.sort_by_key(|process| {
        let usage = process.devices.iter().map(|it| (it.device != DeviceName::Cpu, it.used_bytes));
        Reverse(usage.max())
    });
    processes.truncate(limit);
    let omitted = summary.processes.len() - processes.len();
    (processes, omitted)
}

fn register_gauge(
    registry: &mut Registry,
    name: &str,
    help: &str,
    series: impl Iterator<Item = (Labels, f64)>,
) {
    let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    for (labels, value) in series {
        family.get_or_create(&labels).set(value);
    }
    registry.register(name, help, family);
}

fn register_processes(registry: &mut Registry, processes: &[&ProcessSummary], lookup: NameLookup) {
    let ids = BTreeSet::from_iter(processes.iter().filter_map(|it| it.identity.container.as_ref()));
    let names = BTreeMap::from_iter(ids.into_iter().filter_map(|id| Some((id, lookup(id)?))));
    for (name, help, read) in PROCESS_GAUGES {
        let series = processes.iter().flat_map(|process| {
            let pod = process.identity.container.as_ref().and_then(|id| names.get(id));
            let devices = process.devices.iter();
            devices.filter_map(move |it| Some((process_labels(process, pod, it), read(it)?)))
        });
        register_gauge(registry, name, help, series);
    }
}

fn register_devices(registry: &mut Registry, summary: &Summary) {
    for (name, help, read) in DEVICE_GAUGES {
        let devices = summary.recordings.iter().flat_map(|recording| &recording.devices);
        let series = devices.filter_map(|it| {
            let pairs = [("device", Some(it.device.to_string())), ("uuid", it.uuid.clone())];
            Some((labels(pairs), read(it)?))
        });
        register_gauge(registry, name, help, series);
    }
}

/// Every kind and severity has a series, so that an alert rule sees zero and not a gap.
fn register_findings(registry: &mut Registry, summary: &Summary) {
    let newer = NewKind::VARIANTS.iter().map(<&str>::from);
    let series = Kind::VARIANTS.iter().map(|kind| kind.name()).chain(newer).flat_map(|kind| {
        Severity::VARIANTS.iter().map(move |&severity| {
            let matching =
                summary.findings.iter().filter(|it| it.name() == kind && it.severity == severity);
            let labels = vec![("kind", kind.into()), ("severity", severity.name().into())];
            (labels, matching.count() as f64)
        })
    });
    register_gauge(registry, "findings", "Findings about running processes", series);
}

fn register_agent(registry: &mut Registry, agent: AgentStatus) {
    registry.register(
        "agent_resident_memory_bytes",
        "Resident memory of the agent and its collector",
        ConstGauge::new(agent.resident_bytes as f64),
    );
    registry.register(
        "agent_recording",
        "1 if the rolling recording is being written",
        ConstGauge::new(f64::from(u8::from(agent.is_recording))),
    );
    registry.register(
        "agent_event_lag_seconds",
        "Age of the newest time up to which all events have arrived",
        ConstGauge::new(agent.event_lag.as_secs_f64()),
    );
    registry.register(
        "agent_collector_restarts",
        "Times that a dead collector was replaced",
        ConstCounter::new(agent.collector_restarts as f64),
    );
    registry.register(
        "agent_cpu_seconds",
        "CPU time of the agent and its collector",
        ConstCounter::new(agent.cpu_seconds),
    );
}

/// Drops the labels with no value. Jobs choose the values, so unusual characters become `_`.
fn labels<const N: usize>(all: [(&'static str, Option<String>); N]) -> Labels {
    let sanitize = |text: String| {
        text.chars()
            .map(|c| if c.is_alphanumeric() || "-_.:@?/".contains(c) { c } else { '_' })
            .collect()
    };
    all.into_iter().filter_map(|(name, value)| Some((name, sanitize(value?)))).collect()
}

/// A scraper gives `job`, `namespace`, `pod` and `container` the values of the agent itself, and
/// renames ours to `exported_pod` and so on. So each has a label that no scraper claims.
fn process_labels(
    process: &ProcessSummary,
    name: Option<&ContainerName>,
    device: &DeviceSummary,
) -> Labels {
    let identity = process.identity.clone();
    let pod = identity.pod.or(identity.pod_uid);
    labels([
        ("pid", Some(process.pid.to_string())),
        ("device", Some(device.device.to_string())),
        ("uuid", device.uuid.clone()),
        ("user", identity.user),
        ("container_pid", identity.container_pid.map(|pid| pid.to_string())),
        ("container", identity.container.clone()),
        ("pod", pod.clone()),
        ("workload_namespace", name.map(|it| it.namespace.clone())),
        ("workload_pod", name.map(|it| it.pod.clone()).or(pod)),
        ("workload_container", name.map(|it| it.container.clone())),
        ("workload_container_id", identity.container),
        ("slurm_job", identity.slurm_job),
        ("job_id", identity.job),
        ("rank", identity.rank.map(|rank| rank.to_string())),
    ])
}

/// A finding as any local user may see it. Its own summary names source lines and commands,
/// so a generic one replaces it. So does advice that names a variable.
pub fn public_finding(finding: &Finding, ledger: &Ledger) -> Value {
    let cause = finding.cause_name().map(|cause| format!(" ({cause})")).unwrap_or_default();
    let mut evidence = finding.evidence.clone();
    evidence.retain(|name, _| !["held_by", "other_sites", "kind", "cause"].contains(name));
    let may_name_variable = finding.holder().is_some()
        || (finding.kind == Kind::LeakSuspected || finding.evidence.contains_key("explained_by"))
            && finding.advice.contains('`');
    let advice = match may_name_variable {
        true => &format!("The job's owner can run `memprof dump --pid {}`.", finding.pid),
        false => &finding.advice,
    };
    json!({
        "kind": finding.name(),
        "severity": finding.severity,
        "pid": finding.pid,
        "pids": finding.pids,
        "device": finding.device,
        "cause": finding.cause_name(),
        "site": null,
        "summary": format!("{}{cause} in process {} on {}", finding.name(), finding.pid, finding.device),
        "advice": advice,
        "wasted_bytes": finding.wasted_bytes,
        "evidence": evidence,
        "identity": ledger.process_with_pid(finding.pid).map(|process| &process.identity),
    })
}
