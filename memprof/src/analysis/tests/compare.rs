use super::*;
use crate::analysis::{Change, Finding, Kind, compare};
use crate::ledger::Phase;
use crate::testing::NCCL;
use crate::testing::scenarios::{leaking_job, out_of_memory_job};

fn sizes(change: Change) -> (u64, u64, i64) {
    let [before, after] = [change.before_bytes, change.after_bytes].map(|it| mib(it.unwrap()));
    (before, after, change.change_bytes.unwrap() / MIB as i64)
}

fn kinds(findings: &[Finding]) -> Vec<Kind> {
    findings.iter().map(|finding| finding.kind).collect()
}

#[test]
fn smaller_activations_show_in_the_peak_their_site_and_their_phase() {
    let changes = compare(&training_job(2 * GIB).summary(), &training_job(512 * MIB).summary());
    let changes = changes.unwrap();

    assert_eq!((changes.measure, sizes(changes.peak)), ("allocated", (6144, 4608, -1536)));
    assert_eq!(changes.sites[0].frame.location(), "model.py:8 in forward");
    assert_eq!(sizes(changes.sites[0].at_peak), (2048, 512, -1536));
    assert!(changes.sites[1..].iter().all(|site| site.at_peak.change_bytes == Some(0)));
    let changed = changes.phases.iter().filter(|it| it.at_peak.change_bytes != Some(0));
    assert_eq!(
        changed.map(|it| (it.phase, sizes(it.at_peak))).collect::<Vec<_>>(),
        [(Phase::Forward, (2048, 512, -1536))]
    );
}

#[test]
fn a_line_that_moved_is_matched_by_its_source_text() {
    let sites = |source: Option<&str>| {
        let [before, after] = [(10, GIB), (14, 3 * GIB)].map(|(line, bytes)| {
            let mut trace = torch_job(Level::Tensor);
            let mut summary = trace.at(&[("a.py", line, "f")]).temporary(bytes).summary();
            summary.processes[0].sites[0].frame.source = source.map(String::from);
            summary
        });
        let sites = compare(&before, &after).unwrap().sites;
        sites.iter().map(|it| (it.frame.line.unwrap(), sizes(it.at_peak))).collect::<Vec<_>>()
    };
    assert_eq!(sites(Some("x = model(batch)")), [(14, (1024, 3072, 2048))]);
    assert_eq!(sites(None), [(14, (0, 3072, 3072)), (10, (1024, 0, -1024))]);
}

#[test]
fn used_is_compared_if_one_run_lacks_allocated() {
    let mut traced = torch_job(Level::Tensor);
    traced.at(&[("a.py", 1, "f")]).alloc(GIB);
    let mut sampled = Trace::new(Level::Counters, 1, 8 * GIB);
    sampled.spawn(1, "app").driver_alloc(NCCL, 2 * GIB);
    let changes = compare(&traced.sample().summary(), &sampled.sample().summary()).unwrap();

    assert_eq!((changes.measure, sizes(changes.peak)), ("used", (1324, 2348, 1024)));
    assert_eq!(changes.devices[0].peak_allocated.change_bytes, None);
    assert!(changes.sites.is_empty(), "a run without sites must not read as zero bytes");
}

#[test]
fn findings_are_new_or_resolved_only_if_the_other_run_lacks_them() {
    let (leak, oom) = (leaking_job().summary(), out_of_memory_job().summary());
    let changes = compare(&leak, &oom).unwrap();
    assert_eq!(kinds(&changes.new_findings), [Kind::OutOfMemory]);
    assert_eq!(kinds(&changes.resolved_findings), [Kind::LeakSuspected]);

    let same = compare(&leak, &leak).unwrap();
    assert!(same.new_findings.is_empty() && same.resolved_findings.is_empty());
}

#[test]
fn a_leak_at_another_site_is_a_new_finding() {
    let mut other = leaking_job().summary();
    other.findings[0].site.as_mut().unwrap().function = Some("evaluate".into());
    let changes = compare(&leaking_job().summary(), &other).unwrap();
    assert_eq!(kinds(&changes.new_findings), [Kind::LeakSuspected]);
}

#[test]
fn a_run_that_used_no_gpu_is_named_in_the_error() {
    let (gpu, host) = (leaking_job().summary(), torch_job(Level::Tensor).summary());
    assert!(compare(&gpu, &host).unwrap_err().to_string().contains("Check that AFTER ran"));
    assert!(compare(&host, &gpu).unwrap_err().to_string().contains("Check that BEFORE ran"));
}
