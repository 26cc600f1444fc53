//! What is known of the program that a process runs.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::capture::collector::decode::Decoder;
use crate::capture::collector::preload::HookedImage;
use crate::capture::collector::probes::{Action, Hook};
use crate::capture::collector::record::Record;
use crate::capture::collector::stacks::StackTracker;
use crate::capture::collector::torch_settings::TorchSettings;
use crate::capture::pools::PoolMonitor;
use crate::host::FileVersion;
use crate::model::{Event, EventKind, Fact, Library, Nanos, ProcessId};

/// The state that an exec replaces.
pub struct ProcessImage {
    pub decoder: Decoder,
    pub stacks: StackTracker,
    /// `None` until the process loads a framework.
    pub pools: Option<PoolMonitor>,
    /// When the mappings were last read.
    pub scanned: u64,
    /// When they are to be read again, and when what that is for was mapped.
    pub deferred_scan: Option<(Nanos, Nanos)>,
    pub preload: Preload,
    /// The library has not been seen where it should be. It may still be loading, so the note waits
    /// for a probe to fire or the image to end.
    pub(super) is_library_overdue: bool,
    /// The kernel programs take this image's Python stacks.
    pub(super) has_probed_interpreter: bool,
    /// The files that have been probed, with their paths.
    pub files: FxHashMap<FileVersion, String>,
    pub(super) libraries: BTreeSet<Library>,
    pub(super) has_read_visibility: bool,
    pub(super) torch_settings: TorchSettings,
    /// PyTorch's memory limits have been read since the job last set one.
    has_read_limits: bool,
    /// The first attachment seen at each address. Containers of one image show one inode as
    /// several files, and each of those then reports every hit.
    pub(super) attachments: FxHashMap<u64, u32>,
}

/// Whether memprof's preloaded library is at work in an image.
pub enum Preload {
    /// The mappings have not been read since the exec.
    Unknown,
    /// It is not loaded, or has not been heard from in time.
    Absent,
    /// It is loaded, and has had nothing to do.
    Loaded,
    /// The image is a fork of a hooked one, and opens its ring when it first calls PyTorch.
    Forked,
    Hooked(Box<HookedImage>),
}

impl ProcessImage {
    pub fn new(id: ProcessId) -> Self {
        let (decoder, scanned, files, libraries, has_read_visibility, attachments) =
            Default::default();
        Self {
            stacks: StackTracker::new(id),
            pools: None,
            deferred_scan: None,
            preload: Preload::Unknown,
            is_library_overdue: false,
            has_probed_interpreter: false,
            torch_settings: TorchSettings::default(),
            has_read_limits: false,
            decoder,
            scanned,
            files,
            libraries,
            has_read_visibility,
            attachments,
        }
    }

    /// Whether a library that allocates has been probed.
    pub fn allocates(&self) -> bool {
        !self.libraries.is_empty()
    }

    pub fn hooks(&self) -> Option<&HookedImage> {
        if let Preload::Hooked(hooks) = &self.preload { Some(hooks) } else { None }
    }

    pub fn has_torch(&self) -> bool {
        self.libraries.contains(&Library::Torch)
    }

    /// Whether a framework's pool on a GPU has been read.
    pub fn has_gpu_pool(&self) -> bool {
        self.pools.as_ref().is_some_and(PoolMonitor::has_gpu_pool)
    }

    /// What must precede the events that one of PyTorch's records was `decoded` to: the version,
    /// the settings and the limits, where they are new.
    pub(super) fn torch_facts(
        &mut self,
        pid: u32,
        record: &Record,
        action: Action,
        decoded: &[Event],
    ) -> Vec<EventKind> {
        let uses_pool = matches!(
            decoded.last().map(|event| &event.kind),
            Some(
                EventKind::Alloc { totals: Some(_), .. }
                    | EventKind::OutOfMemory { totals: Some(_), .. }
            )
        );
        let sets_limit = action == Action::Hook(Hook::SetMemoryFraction);
        let settings = match record {
            Record::String(argument) => {
                self.torch_settings.on_parse(argument, pid, self.stacks.files())
            }
            _ if uses_pool && !self.torch_settings.has_started() => {
                self.torch_settings.start(pid, self.stacks.files())
            }
            // Nearly every record ends here.
            _ if !sets_limit && (self.has_read_limits || !uses_pool) => return Vec::new(),
            _ => Vec::new(),
        };
        let mut facts: Vec<_> = settings.into_iter().map(|it| Fact::from(it).into()).collect();
        if uses_pool && !std::mem::replace(&mut self.has_read_limits, true) {
            facts.extend(self.pools.iter_mut().flat_map(PoolMonitor::poll_limits));
        }
        self.has_read_limits &= !sets_limit;
        facts
    }
}
