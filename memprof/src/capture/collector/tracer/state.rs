//! The tracer's state, and how it starts.

use anyhow::{Context as _, Result};
use rustc_hash::FxHashMap;

use crate::capture::Target;
use crate::capture::collector::attachments::Attachments;
use crate::capture::collector::heap_triggers::HeapTriggers;
use crate::capture::collector::input::InputQueue;
use crate::capture::collector::kernel::{self, ProcessWatcher, RingBuffer};
use crate::capture::collector::preload::SharedRings;
use crate::capture::collector::probes::{MAX_PROBES, ProbePolicy};
use crate::capture::collector::stacks::SharedStacks;
use crate::capture::collector::traced_process::{TraceScope, TracedProcess};
use crate::capture::protocol::{PreloadRequest, Request, UseEbpf};
use crate::capture::stacks::Catalog;
use crate::host::job_timeout;
use crate::model::{Event, Nanos, ProcessId};

/// While the collector waits for a job, it queues this many ring buffers' worth of records.
const BACKLOG_RINGS: usize = 4;

/// Takes a batch of events, and the time up to which no more will come.
pub type Sink<'a> = dyn FnMut(Vec<Event>, Nanos) -> Result<()> + 'a;

pub struct Tracer {
    pub heaps: HeapTriggers,
    pub rings: SharedRings,
    /// Why there are no probes, if they were tried.
    pub ebpf_error: Option<String>,
    pub(super) target: Target,
    pub(super) scope: TraceScope,
    pub(super) ebpf: Option<Ebpf>,
    pub(super) processes: FxHashMap<u32, TracedProcess>,
    pub(super) stacks: SharedStacks,
    pub(super) events: Vec<Event>,
    /// Processes that have hit an OOM or begun to tear down, and have yet to be sampled.
    pub(super) sample_requests: Vec<ProcessId>,
    pub(super) is_function_named: [bool; MAX_PROBES],
    pub(super) files_checked: u64,
    pub(super) interval: Nanos,
    pub(super) next_poll: Nanos,
    pub(super) last_probe_time: Nanos,
    /// The latest time that an event has had, or up to which all have been sent.
    pub(super) time: Nanos,
}

pub(super) struct Ebpf {
    pub ring: RingBuffer,
    pub watcher: ProcessWatcher,
    pub attachments: Attachments,
}

impl Ebpf {
    fn load(request: &Request, inputs: &InputQueue) -> Result<Self> {
        let Request { level, ring_bytes, features, .. } = *request;
        let (programs, ring, watcher) = kernel::load(ring_bytes, features.multi_links)?;
        let return_probes = features.return_probes && kernel::return_probes_are_safe();
        inputs.wake_for(ring.descriptor()?)?;
        watcher.descriptors().try_for_each(|descriptor| inputs.wake_for(descriptor))?;
        Ok(Self {
            ring,
            watcher,
            attachments: Attachments::new(programs, ProbePolicy { level, return_probes })?,
        })
    }
}

impl Tracer {
    pub fn start(
        request: Request,
        preload: Option<PreloadRequest>,
        last_id: u32,
        inputs: &InputQueue,
    ) -> Result<Self> {
        let (ebpf, ebpf_error) = match preload.map_or(UseEbpf::Required, |it| it.ebpf) {
            UseEbpf::Required => (Some(Ebpf::load(&request, inputs)?), None),
            UseEbpf::IfAvailable => Ebpf::load(&request, inputs)
                .map_or_else(|error| (None, Some(format!("{error:#}"))), |it| (Some(it), None)),
            UseEbpf::Never => (None, None),
        };
        let Request { target, level, clock, interval, ring_bytes, .. } = request;
        let mut rings = SharedRings::default();
        if let Some(PreloadRequest { socket, token, .. }) = preload {
            let sockets = rings
                .listen(socket, token)
                .context("cannot open a socket for the preloaded library")?;
            sockets.into_iter().try_for_each(|socket| inputs.wake_for(socket))?;
        }
        let (controls, mut drain) = (rings.controls.clone(), None);
        if let Some(Ebpf { ring, attachments, .. }) = &ebpf {
            let controls = controls.clone();
            attachments.programs.activity.on_mark(move || controls.extend_holds());
            drain = Some(ring.drainer(BACKLOG_RINGS * ring_bytes as usize));
        }
        job_timeout::enable(move || {
            drain.iter_mut().for_each(|drain| drain());
            controls.beat();
        });

        let (whole_node, catalog) = (matches!(target, Target::Node), Catalog::after(last_id));
        let preloads = preload.is_some() && matches!(target, Target::Command { .. });
        let hold = preloads && matches!(target, Target::Command { hold: true, .. });
        let mut tracer = Self {
            scope: TraceScope { whole_node, preloads, hold, level, clock },
            processes: FxHashMap::default(),
            stacks: SharedStacks { catalog, retires_unused: whole_node, ..<_>::default() },
            sample_requests: Vec::new(),
            heaps: HeapTriggers::new(clock),
            is_function_named: [false; MAX_PROBES],
            files_checked: 0,
            interval: interval.as_nanos() as Nanos,
            next_poll: 0,
            last_probe_time: 0,
            time: 0,
            events: Vec::new(),
            target,
            ebpf,
            ebpf_error,
            rings,
        };
        for root in tracer.target.roots().to_vec() {
            tracer.add_process(root, None).info.mark_announced();
        }
        if tracer.has_ebpf() {
            tracer.rescan_proc();
        }
        tracer.poll_pools(clock.now());
        Ok(tracer)
    }

    pub fn has_ebpf(&self) -> bool {
        self.ebpf.is_some()
    }

    /// The time for an event. Records are not quite in the order of their times, and events are.
    #[inline]
    pub(super) fn advance_to(&mut self, monotonic: u64) -> Nanos {
        self.time = self.time.max(self.scope.clock.since_origin(monotonic));
        self.time
    }

    pub fn detach(self) {
        self.ebpf.into_iter().for_each(|ebpf| ebpf.attachments.detach_all());
    }
}
