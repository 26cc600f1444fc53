use super::*;
use crate::model::{Device, EventKind, Fact, Frame, Stack};

const DEPTH: usize = 100;

/// Site `n` holds `n` blocks' worth of bytes.
fn job_with_sites(count: u32) -> Trace {
    let mut trace = torch_job(Level::Tensor);
    for id in 1..=count {
        let frame = Frame { file: Some("a.py".into()), line: Some(id), ..Frame::default() };
        let stack = Stack { frames: vec![id; DEPTH], ..Stack::default() };
        trace.node_event(Fact::Frame { id, frame }).node_event(Fact::Stack { id, stack });
        let (address, size) = (u64::from(id) * GIB, u64::from(id) * 512);
        trace.event(EventKind::Alloc { device: Device::Gpu(0), address, size, totals: None });
    }
    trace
}

#[test]
fn past_half_a_million_frames_the_smallest_sites_lose_their_stacks_and_a_caveat_says_so() {
    for (count, without_stack) in [(5000, &[][..]), (5002, &[2, 1])] {
        let mut events = job_with_sites(count).events();
        let allocations = events.iter_mut().filter(|event| event.kind.takes_memory());
        allocations.zip(1..).for_each(|(event, stack)| event.stack = stack);
        let summary = crate::analysis::Summary::of(None, &events.iter().collect(), <_>::default());

        let sites = &summary.processes[0].sites;
        let cut = sites.iter().filter(|site| site.stack.len() != DEPTH);
        assert_eq!(cut.filter_map(|site| site.frame.line).collect::<Vec<_>>(), without_stack);
        assert_eq!(sites.len(), count as usize);
        let has_caveat = summary.recordings[0].caveats.iter().any(|it| it.contains("500,000"));
        assert_eq!(has_caveat, !without_stack.is_empty());
    }
}
