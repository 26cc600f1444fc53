//! What heap walks add to devices, sites, findings and roles.

use serde_json::{Value, json};

use super::{mib, torch_job};
use crate::analysis::{Detail, Report};
use crate::ledger::Ledger;
use crate::model::{Event, Extension, Fact, Level, Role, WalkFailure, WalkReason};
use crate::testing::heap::{Walk, secret_path};
use crate::testing::{GIB, MIB, SECOND, Trace};

fn json_of(events: &[Event]) -> Value {
    json!(Report::of(None, &Ledger::from_iter(events), Detail::default()))
}

fn gpu(trace: &Trace) -> Value {
    json_of(&trace.events())["processes"][0]["devices"][0].take()
}

#[test]
fn a_device_has_no_holders_until_a_walk_and_keeps_them_after_a_failed_one() {
    let mut trace = torch_job(Level::Tensor);
    let block = trace.alloc(GIB);
    let exited = || Fact::from(Extension::HeapUnreadable(WalkFailure::Exited));
    let process = json_of(&trace.event(exited()).events())["processes"][0].take();
    assert_eq!(process["devices"][0]["held_by"], Value::Null);
    assert_eq!(process["heap_error"], WalkFailure::Exited.reason());

    Walk::new(&trace, WalkReason::Start).holder("cache", &[(block, GIB)]).add_to(&mut trace);
    assert_eq!(gpu(trace.event(exited()))["held_by"][0]["path"], "cache");
}

#[test]
fn a_later_block_at_the_same_address_does_not_get_the_holder() {
    let mut trace = torch_job(Level::Tensor);
    let [kept, brief] = [1, 2].map(|line| trace.at(&[("a.py", line, "f")]).alloc(GIB));
    let walk = Walk::new(&trace, WalkReason::Loop)
        .holder("kept", &[(kept, GIB)])
        .holder("x", &[(brief, GIB)]);
    assert_eq!(trace.advance(SECOND).free(brief).at(&[("a.py", 3, "f")]).alloc(GIB), brief);
    walk.add_to(&mut trace);
    let sites = json_of(&trace.events())["processes"][0]["sites"].take();
    let holders = sites.as_array().unwrap().iter().map(|it| json!([it["line"], it["held_by"]]));
    assert_eq!(json!(holders.collect::<Vec<_>>()), json!([[1, "kept"], [3, null], [2, null]]));
}

#[test]
fn the_holder_that_grows_is_not_the_largest_or_a_new_one() {
    let mut trace = torch_job(Level::Counters);
    trace.alloc(GIB);
    let walk = |trace: &Trace, log| {
        Walk::new(trace, WalkReason::Growth)
            .holder("weights", &[(1, GIB)])
            .holder("log[*]", &[(2, log)])
    };
    walk(trace.sample(), MIB).add_to(&mut trace);
    assert_eq!(gpu(&trace)["heap"]["growing"], Value::Null);
    walk(trace.advance(SECOND), 9 * MIB).holder("batch", &[(3, 99 * MIB)]).add_to(&mut trace);
    assert_eq!(gpu(&trace)["heap"]["growing"], "log[*]");

    let resumed = json_of(&trace.ledger().checkpoint(2 * SECOND));
    assert_eq!(resumed["processes"][0]["devices"][0]["heap"]["growing"], "log[*]");
}

#[test]
fn the_first_walk_is_the_baseline_if_the_walk_of_growth_has_no_later_one_to_compare() {
    let growing = |wait, is_cut| {
        let mut trace = torch_job(Level::Counters);
        trace.alloc(GIB);
        let walk =
            |trace: &Trace, reason, log| Walk::new(trace, reason).holder("log[*]", &[(2, log)]);
        walk(trace.sample(), WalkReason::Start, MIB).add_to(&mut trace);
        let mut of_growth = walk(trace.advance(SECOND), WalkReason::Growth, 9 * MIB);
        of_growth.0.is_cut = is_cut;
        of_growth.add_to(&mut trace);
        walk(trace.advance(wait), WalkReason::End, 9 * MIB).add_to(&mut trace);
        gpu(&trace)["heap"]["growing"].take()
    };
    assert_eq!(growing(SECOND / 200, false), "log[*]");
    assert_eq!(growing(5 * SECOND, true), "log[*]");
    assert_eq!(growing(5 * SECOND, false), Value::Null);
}

#[test]
fn an_oom_gets_the_holders_of_its_own_walk() {
    let mut trace = torch_job(Level::Tensor);
    let block = trace.alloc(6 * GIB);
    let mut walk = |reason, path, wait| {
        Walk::new(trace.advance(wait), reason).holder(path, &[(block, 6 * GIB)]).add_to(&mut trace);
        if path == "before" {
            trace.advance(SECOND).oom(4 * GIB);
        }
    };
    walk(WalkReason::Start, "before", 0);
    walk(WalkReason::OutOfMemory, "during", 0);
    walk(WalkReason::End, "after", 60 * SECOND);
    let oom = json_of(&trace.events())["findings"][0].take();
    assert_eq!([&oom["held_by"], &oom["post_mortem"]["held_by"][0]["path"]], ["during"; 2]);
}

#[test]
fn an_oom_does_not_get_what_was_allocated_after_it() {
    let mut trace = torch_job(Level::Tensor);
    let small = trace.alloc(GIB);
    let large = trace.oom(100 * GIB).advance(SECOND).alloc(6 * GIB);
    Walk::new(&trace, WalkReason::End)
        .holder("large", &[(large, 6 * GIB)])
        .holder("small", &[(small, GIB)])
        .add_to(&mut trace);
    assert_eq!(json_of(&trace.events())["findings"][0]["held_by"], Value::Null);
}

#[test]
fn a_job_that_has_freed_everything_keeps_its_fullest_walk() {
    let mut trace = torch_job(Level::Tensor);
    let block = trace.alloc(GIB);
    Walk::new(&trace, WalkReason::Loop).holder("main → model", &[(block, GIB)]).add_to(&mut trace);
    Walk::new(trace.advance(SECOND).free(block), WalkReason::End).add_to(&mut trace);
    let device = gpu(&trace);
    assert_eq!(
        [&device["held_by"], &device["fullest_heap"]["held_by"][0]["path"]],
        [&json!([]), &json!("main → model")]
    );
}

#[test]
fn gradients_go_to_the_modules_that_their_sizes_settle() {
    let mut trace = torch_job(Level::Tensor);
    let weights = trace.alloc(GIB);
    let mut walk = Walk::new(&trace, WalkReason::Loop)
        .holder("model", &[(weights, GIB)])
        .role(Role::Parameter)
        .module("model", "Net", 1)
        .module(".layers[*]", "Layer", 3);
    walk.0.devices[0].trained =
        vec![(8 * MIB, Some(0), 1), (8 * MIB, Some(1), 3), (64 * MIB, Some(1), 3)];
    walk.add_to(&mut trace);
    trace
        .at(&[("a.py", 1, "f")])
        .backward(|trace| _ = [8, 8, 64, 64].map(|size| trace.alloc(size * MIB)));
    let tree = gpu(&trace)["by_module"].take();
    assert_eq!(
        [&tree["modules"][1]["gradients_bytes"], &tree["outside"]["gradients_bytes"]],
        [128 * MIB, 16 * MIB]
    );
}

#[test]
fn roles_from_the_heap_replace_inferred_ones_also_once_the_blocks_are_freed() {
    let mut trace = torch_job(Level::Tensor);
    let [weights, state, _bucket] =
        [128, 256, 64].map(|size| trace.at(&[("a.py", 1, "f")]).alloc(size * MIB));
    trace.backward(|trace| _ = trace.temporary(MIB));
    let roles = |trace: &Trace| {
        let roles = trace.summary().processes[0].training[0].inferred_peak_bytes;
        [roles.parameters, roles.optimizer_state, roles.other].map(mib)
    };
    assert_eq!(roles(&trace), [448, 0, 1]);

    let walk = Walk::new(&trace, WalkReason::Loop)
        .holder("model", &[(weights, 128 * MIB)])
        .role(Role::Parameter);
    walk.holder("adam", &[(state, 256 * MIB)]).role(Role::OptimizerState).add_to(&mut trace);
    assert_eq!(roles(&trace), [128, 256, 65]);
    assert_eq!(roles(trace.free(weights).free(state)), [128, 256, 65]);
}

#[test]
fn a_redacted_walk_has_no_key_anywhere() {
    let mut trace = torch_job(Level::Counters);
    Walk::new(&trace, WalkReason::End).holder(secret_path(), &[(1, GIB)]).add_to(&mut trace);
    let redacted: Vec<_> = trace.events().into_iter().map(Event::redacted).collect();
    assert_eq!(
        [trace.events(), redacted].map(|it| format!("{it:?}").matches("secret").count()),
        [3, 0]
    );
}
