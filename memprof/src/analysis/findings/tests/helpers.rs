use serde_json::{Value, json};

use crate::analysis::{Finding, Kind};
use crate::model::Level;
use crate::testing::{GIB, Trace};

pub const PID: u32 = 100;

/// Which of two similar jobs a scenario builds.
#[derive(Clone, Copy, PartialEq)]
pub enum Variant {
    Faulty,
    NearMiss,
}

impl Variant {
    pub fn pick<T>(self, faulty: T, near_miss: T) -> T {
        if self == Self::Faulty { faulty } else { near_miss }
    }
}

pub type Scenario = fn(Variant) -> Trace;

/// A PyTorch process that has opened its context.
pub fn torch_job(level: Level) -> Trace {
    let mut trace = Trace::new(level, 1, 8 * GIB);
    trace.spawn(PID, "python train.py").load_torch().open_context().sample();
    trace
}

/// A CUDA process with no framework, which has opened its context.
pub fn cuda_job(level: Level) -> Trace {
    let mut trace = Trace::new(level, 1, 8 * GIB);
    trace.spawn(PID, "solver").load_cuda().open_context().sample();
    trace
}

/// A stack of one frame.
pub fn line(number: u32) -> [(&'static str, u32, &'static str); 1] {
    [("train.py", number, "main")]
}

pub fn kinds(trace: &Trace) -> Vec<Kind> {
    trace.summary().findings.iter().map(|finding| finding.kind).collect()
}

#[track_caller]
pub fn only_finding(trace: &Trace) -> Finding {
    let mut findings = trace.summary().findings;
    assert_eq!(findings.len(), 1, "{findings:#?}");
    findings.remove(0)
}

pub fn blamed_line(finding: &Finding) -> Option<u32> {
    finding.site.as_ref()?.line
}

pub fn evidence(finding: &Finding) -> Value {
    json!(finding.evidence)
}
