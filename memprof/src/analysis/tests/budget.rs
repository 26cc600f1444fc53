use super::*;
use crate::analysis::{Budget, Increase, Kind, Severity, Summary, Trigger, compare};
use crate::model::{ExitStatus, Extension, Fact, Gap, LossReason};
use crate::testing::scenarios::{leaking_job, out_of_memory_job};

fn peaking_at(bytes: u64) -> Summary {
    torch_job(Level::Tensor).temporary(bytes).sample().close().summary()
}

fn max_peak(bytes: u64) -> Budget {
    Budget { max_peak: Some(bytes), ..Budget::default() }
}

fn fail_on(trigger: Trigger) -> Budget {
    Budget { fail_on: vec![trigger], ..Budget::default() }
}

#[test]
fn a_peak_may_equal_max_peak_but_not_exceed_it() {
    let summary = peaking_at(2 * GIB);
    assert!(max_peak(2 * GIB).breaches(&summary).unwrap().is_empty());
    assert_eq!(
        max_peak(2 * GIB - 1).breaches(&summary).unwrap(),
        ["process 100 peaked at 2.0 GiB on gpu:0, exceeding --max-peak 2.0 GiB"]
    );
}

#[test]
fn max_peak_applies_to_each_process_on_a_gpu_and_not_to_their_sum_or_the_host() {
    let mut trace = torch_job(Level::Tensor);
    trace.temporary(GIB).sample_host(40 * GIB, GIB);
    let summary =
        trace.spawn(200, "python").load_torch().temporary(2 * GIB).sample().close().summary();

    assert!(max_peak(2 * GIB).breaches(&summary).unwrap().is_empty());
    assert!(max_peak(GIB).breaches(&summary).unwrap()[0].starts_with("process 200 "));
}

#[test]
fn a_budget_never_passes_when_nothing_was_measured() {
    let empty = Trace::new(Level::Tensor, 1, GIB).close().summary();
    for (flag, budget) in
        [("--max-peak", max_peak(GIB)), ("--fail-on", fail_on(Trigger::Severity(Severity::Info)))]
    {
        let error = budget.breaches(&empty).unwrap_err().to_string();
        assert!(error.starts_with(&format!("{flag} cannot be checked")), "{error}");
    }
    let budget = Budget { max_increase: Some(Increase::Bytes(GIB)), ..Budget::default() };
    assert!(budget.increase_breach(&compare(&empty, &empty).unwrap()).is_err());
    assert!(Budget::default().breaches(&empty).unwrap().is_empty());
}

#[test]
fn fail_on_a_kind_matches_only_that_kind() {
    let budget = fail_on(Trigger::Kind(Kind::OutOfMemory));
    assert_eq!(
        budget.breaches(&out_of_memory_job().summary()).unwrap(),
        ["--fail-on matches out_of_memory in process 4242"]
    );
    assert!(budget.breaches(&leaking_job().summary()).unwrap().is_empty());
}

#[test]
fn fail_on_matches_by_severity_and_takes_growth_for_a_leak() {
    use Kind::{HighMemoryGrowth, LeakSuspected};
    use Severity::{Critical, Info, Warning};
    let mut summary = leaking_job().summary();
    for (trigger, kind, severity, fails) in [
        (Trigger::Kind(LeakSuspected), LeakSuspected, Warning, true),
        (Trigger::Kind(LeakSuspected), LeakSuspected, Info, false),
        (Trigger::Kind(LeakSuspected), HighMemoryGrowth, Warning, true),
        (Trigger::Kind(LeakSuspected), HighMemoryGrowth, Info, false),
        (Trigger::Kind(HighMemoryGrowth), LeakSuspected, Warning, false),
        (Trigger::Severity(Warning), LeakSuspected, Critical, true),
        (Trigger::Severity(Warning), LeakSuspected, Warning, true),
        (Trigger::Severity(Warning), LeakSuspected, Info, false),
    ] {
        (summary.findings[0].kind, summary.findings[0].severity) = (kind, severity);
        let breaches = fail_on(trigger).breaches(&summary).unwrap();
        assert_eq!(!breaches.is_empty(), fails, "{trigger:?} on {severity:?} {kind:?}");
    }
}

#[test]
fn max_increase_is_a_size_or_a_share_of_the_earlier_peak() {
    let (small, large) = (peaking_at(4 * GIB), peaking_at(5 * GIB));
    let breach = |before, after, allowed| {
        let budget = Budget { max_increase: Some(allowed), ..Budget::default() };
        budget.increase_breach(&compare(before, after).unwrap()).unwrap()
    };

    assert_eq!(breach(&small, &large, Increase::Share(0.25)), None);
    assert_eq!(
        breach(&small, &large, Increase::Share(0.24)).unwrap(),
        "the peak rose from 4.0 GiB to 5.0 GiB, exceeding --max-increase 24%"
    );
    assert_eq!(breach(&small, &large, Increase::Bytes(GIB)), None);
    assert!(breach(&small, &large, Increase::Bytes(GIB - 1)).is_some());
    assert_eq!(breach(&large, &small, Increase::Bytes(0)), None);
}

/// A job that peaks at 1 GiB, in traces that lack events, each with the cause that its error gives.
fn incomplete_traces() -> [(Summary, &'static str); 8] {
    let with = |fact| torch_job(Level::Tensor).temporary(GIB).node_event(fact).close().summary();
    let mut crashed = torch_job(Level::Counters);
    crashed.temporary(GIB).sample().event(Fact::from(Extension::Exit(ExitStatus::Code(1))));
    let mut unprobed = torch_job(Level::Tensor);
    let text = "Cannot probe /lib/libcuda.so: no space. What it allocates is not traced.".into();
    unprobed.temporary(GIB).event(Fact::Note { text });
    [
        (unprobed.close().summary(), "a library could not be probed"),
        (with(Gap::CollectorDied.note(".")), "the collector died"),
        (with(Gap::CollectorStalled.note(".")), "the collector stopped answering"),
        (with(Gap::Damage.note(".")), "the file is damaged"),
        (with(Gap::LateProbes.note(".")), "memprof stalled"),
        (with(Fact::Lost { reason: LossReason::RingFull, count: 1 }), "events were lost"),
        (torch_job(Level::Tensor).temporary(GIB).summary(), "the recording was not closed"),
        (crashed.exit().close().summary(), "a process failed between two readings"),
    ]
}

#[test]
fn an_incomplete_trace_can_break_a_budget_but_never_pass_one() {
    for (summary, cause) in incomplete_traces() {
        for budget in [max_peak(2 * GIB), fail_on(Trigger::Kind(Kind::OutOfMemory))] {
            let error = budget.breaches(&summary).unwrap_err().to_string();
            assert!(error.contains(&format!("cannot be checked, as {cause}")), "{error}");
        }
        assert_eq!(max_peak(GIB - 1).breaches(&summary).unwrap().len(), 1);
        assert!(Budget::default().breaches(&summary).unwrap().is_empty());
    }
}

#[test]
fn a_job_that_fails_before_any_reading_passes_no_budget_but_a_failed_helper_is_harmless() {
    let passes = |failed| {
        let mut trace = Trace::new(Level::Counters, 1, GIB);
        trace.spawn(1, "python").sample_host(MIB, MIB).spawn_child(2, "grep").select(failed);
        trace.event(Fact::from(Extension::Exit(ExitStatus::Code(1)))).exit().close();
        fail_on(Trigger::Kind(Kind::OutOfMemory)).breaches(&trace.summary()).is_ok()
    };
    assert_eq!([passes(1), passes(2)], [false, true]);
}

#[test]
fn an_increase_is_certain_only_over_a_complete_baseline() {
    let budget = Budget { max_increase: Some(Increase::Bytes(0)), ..Budget::default() };
    let check = |before: &Summary, after: &Summary| {
        let breaches =
            budget.breaches_of_comparison(before, after, &compare(before, after).unwrap());
        breaches.ok().map(|breaches| breaches.len())
    };
    let (small, large) = (peaking_at(MIB), peaking_at(2 * GIB));
    for (incomplete, cause) in incomplete_traces() {
        let outcomes =
            [check(&small, &incomplete), check(&large, &incomplete), check(&incomplete, &large)];
        assert_eq!(outcomes, [Some(1), None, None], "{cause}");
    }
}

#[test]
fn a_stall_that_lost_nothing_leaves_a_budget_checkable() {
    let mut trace = torch_job(Level::Tensor);
    trace
        .node_event(Gap::CollectorStalled.note("."))
        .node_event(Fact::from(Extension::CollectorRecovered));
    assert!(max_peak(GIB).breaches(&trace.temporary(GIB).close().summary()).unwrap().is_empty());
}
