use super::*;
use crate::analysis::{Detail, JobSummary, Summary};
use crate::testing::scenarios::leaking_job;

/// One rank of "job-7" on a node of its own, holding 1 GiB from the start.
fn node(rank: u32) -> Trace {
    let mut trace = torch_job(Level::Tensor);
    trace.session().hostname = Some(format!("node-{rank}"));
    trace.rank("job-7", rank, 3).alloc(GIB);
    trace.sample();
    trace
}

fn jobs(traces: &[Trace]) -> Vec<JobSummary> {
    let mut summary = Summary::default();
    traces.iter().for_each(|trace| summary.add(None, &trace.ledger(), Detail::default()));
    summary.finish();
    summary.jobs
}

#[test]
fn the_first_oom_is_by_wall_clock_and_not_by_time_in_the_recording() {
    let mut nodes = [0, 1, 2].map(node);
    nodes[0].advance(8 * SECOND).oom(16 * GIB).advance(20 * SECOND).oom(16 * GIB);
    nodes[1].session().started += 10 * SECOND;
    nodes[1].advance(SECOND).oom(16 * GIB);
    let job = jobs(&nodes).remove(0);

    assert_eq!((job.first_out_of_memory, job.lead_seconds), (Some(0), Some(3.0)));
    let times: Vec<_> = job.ranks.iter().map(|rank| rank.out_of_memory_seconds).collect();
    assert_eq!(times, [Some(8.0), Some(11.0), None]);
}

#[test]
fn the_outlier_and_the_first_to_peak_are_named() {
    let mut nodes = [0, 1, 2].map(node);
    nodes[0].advance(2 * SECOND).temporary(MIB);
    nodes[1].advance(3 * SECOND).temporary(2 * GIB);
    nodes[2].advance(SECOND).temporary(MIB);
    let job = jobs(&nodes).remove(0);

    assert_eq!(
        (job.job.as_deref(), job.outlier, job.first_to_peak),
        (Some("job-7"), Some(1), Some(2))
    );
    assert_eq!(
        job.ranks.iter().map(|it| mib(it.peak_bytes)).collect::<Vec<_>>(),
        [1025, 3072, 1025]
    );
}

#[test]
fn a_finding_belongs_to_its_own_node_even_if_another_has_the_same_pid() {
    let mut leaking = leaking_job();
    leaking.rank("job-7", 5, 6);
    let mut healthy = Trace::new(Level::Tensor, 1, 8 * GIB);
    healthy.session().hostname = Some("node-2".into());
    healthy.spawn(leaking.process_id().pid(), "python").load_torch().rank("job-7", 0, 6).alloc(GIB);
    assert_eq!(jobs(&[leaking, healthy])[0].growing, [5]);
}

#[test]
fn clock_skew_is_twice_the_worst_error_and_unknown_if_a_clock_is_unsynchronized() {
    let skew = |errors: [Option<u64>; 2]| {
        let mut nodes = [0, 1].map(node);
        nodes.iter_mut().zip(errors).for_each(|(node, error)| node.session().clock_error = error);
        jobs(&nodes)[0].clock_error_seconds
    };
    assert_eq!(skew([Some(MILLISECOND), Some(250 * MILLISECOND)]), Some(0.5));
    assert_eq!(skew([Some(MILLISECOND), None]), None);
}

#[test]
fn a_worker_that_inherits_a_rank_does_not_replace_it() {
    let mut trace = node(0);
    trace.spawn_child(101, "python worker").load_torch().rank("job-7", 0, 3).alloc(MIB);
    trace.spawn(200, "python train.py").load_torch().rank("job-7", 1, 3).alloc(GIB);
    let job = jobs(&[trace]).remove(0);

    assert_eq!(
        job.ranks.iter().map(|it| (it.rank, it.pid)).collect::<Vec<_>>(),
        [(0, 100), (1, 200)]
    );
    assert_eq!(job.clock_error_seconds, Some(0.0), "one node has one clock");
}

#[test]
fn ranks_of_different_jobs_are_not_compared() {
    let mut nodes = [0, 1].map(node);
    nodes[1].rank("job-8", 1, 3);
    assert!(jobs(&nodes).is_empty());
}
