//! Finds a process's libraries, and probes what the preloaded library does not report of them.

use anyhow::Result;

use super::image::Preload;
use super::process::TracedProcess;
use crate::allocator::torch;
use crate::capture::Clock;
use crate::capture::clock::monotonic;
use crate::capture::collector::attachments::Attachments;
use crate::capture::collector::preload::HookedImage;
use crate::capture::collector::probes::{Action, Hook, Probe, ReportedRows};
use crate::capture::collector::torch_settings::ProbeTiming;
use crate::capture::libraries::{is_preloaded_library, library_at};
use crate::capture::pools::{PoolMonitor, PriorActivity};
use crate::cpython::Runtime;
use crate::host::job_timeout::{self, JobResource, TimedOut};
use crate::host::{self, Mapping, process};
use crate::model::{Event, Fact, Level, Library, Nanos, UNTRACED_ALLOCATIONS};

/// A library that is probed this long after it was mapped has probably been called by then.
pub const MAX_PROBE_DELAY: Nanos = 2_000_000_000;

/// The settings that decide which libraries are probed, and for which processes.
#[derive(Clone, Copy)]
pub struct TraceScope {
    pub whole_node: bool,
    /// The target is a command that was started with the preloaded library.
    pub preloads: bool,
    /// That library pauses the job until the collector has caught up.
    pub hold: bool,
    pub level: Level,
    pub clock: Clock,
}

impl TracedProcess {
    /// Whether the process waits for the collector when it loads a library, hits an OOM or ends.
    pub fn is_held(&self, scope: TraceScope) -> bool {
        scope.hold
            && match &self.image.preload {
                Preload::Hooked(hooks) => !hooks.is_overdue,
                Preload::Loaded | Preload::Forked => true,
                Preload::Unknown | Preload::Absent => false,
            }
    }

    /// Takes what the preloaded library now says of the process.
    pub fn set_hooks(&mut self, hooks: HookedImage, attachments: Option<&mut Attachments>) {
        let (pid, image) = (self.id.pid(), &mut self.image);
        if let Some(build) = hooks.interpreter {
            image.stacks.set_interpreter(pid, build, 0);
        }
        if hooks.is_late {
            image.pools.iter_mut().for_each(PoolMonitor::on_events_lost);
        }
        // Probes that stood in for the hooks would report each call a second time.
        let before = image.hooks().map_or(&ReportedRows::NONE, |it| &it.reported);
        if let Some(attachments) = attachments.filter(|_| *before != hooks.reported) {
            let is_replaced = |path: &String| {
                library_at(path).is_some_and(|library| {
                    let rows =
                        |of: &ReportedRows| Vec::from_iter(of.of(|it| it.library == library));
                    rows(before) != rows(&hooks.reported)
                })
            };
            let replaced: Vec<_> =
                image.files.iter().filter(|(_, path)| is_replaced(path)).map(|it| *it.0).collect();
            for version in replaced {
                image.files.remove(&version);
                attachments.detach_file(version, pid);
            }
        }
        (image.preload, image.is_library_overdue) = (Preload::Hooked(Box::new(hooks)), false);
    }

    /// A fork has its parent's libraries and files, and may be gone before they can be read.
    pub fn inherit_image(&mut self, parent: &Self) {
        self.image.stacks.inherit_files(parent.image.stacks.files());
        self.image.preload = match parent.image.preload {
            Preload::Hooked(_) | Preload::Forked => Preload::Forked,
            Preload::Loaded => Preload::Loaded,
            Preload::Absent => Preload::Absent,
            Preload::Unknown => Preload::Unknown,
        };
    }

    /// Probes the files mapped since the last scan, the first of them at the time `mapped`. `late`
    /// means that the process has run untraced. Without `attachments` there is no eBPF.
    pub fn scan(
        &mut self,
        [mapped, time]: [Nanos; 2],
        late: bool,
        scope: TraceScope,
        mut attachments: Option<&mut Attachments>,
        events: &mut Vec<Event>,
    ) {
        self.image.scanned = monotonic();
        // After a new library, an address may be another probe's.
        self.image.attachments.clear();
        self.image.stacks.refresh_files();
        let libraries = self.libraries();
        let late = late || self.image.hooks().is_some_and(|it| it.is_late);
        // Only a framework announces the process: many programs link to CUDA and never call it.
        if libraries.iter().any(|(library, _)| library.is_framework()) {
            self.info.announce(time, events);
            let prior = if late { PriorActivity::Untraced } else { PriorActivity::Traced };
            self.image.pools.get_or_insert_with(|| PoolMonitor::new(self.id, scope.level, prior));
        }
        let allocates = libraries.iter().any(|(library, _)| library.allocates());
        let awaits_hooks = libraries.iter().any(|&(library, _)| is_hookable(library))
            && self.awaits_hooks(mapped, scope);
        // Until its exec the command is a fork of memprof, which has all that LD_PRELOAD names.
        self.image.is_library_overdue |= allocates
            && scope.preloads
            && matches!(self.image.preload, Preload::Absent)
            && process::executable(self.id.pid()) != process::executable(std::process::id());
        for (library, mapping) in libraries {
            let is_wanted = match library {
                Library::Python => {
                    allocates || self.info.is_announced() || !(scope.whole_node || scope.preloads)
                }
                _ => !(awaits_hooks && is_hookable(library)),
            };
            let probed = match attachments.as_deref_mut() {
                _ if !is_wanted => continue,
                Some(attachments) => {
                    self.probe(library, &mapping, mapped, late, scope, attachments)
                }
                None => Ok(self.describe_hooks(library, &mapping, late, scope)),
            };
            let facts = probed
                .unwrap_or_else(|error| self.explain(&error, library, &mapping, time, events));
            facts.into_iter().for_each(|fact| self.info.emit(time, fact, events));
        }
    }

    /// Whether PyTorch, which was mapped at the time `mapped`, may yet be hooked by the library.
    fn awaits_hooks(&mut self, mapped: Nanos, scope: TraceScope) -> bool {
        let image = &mut self.image;
        match image.preload {
            Preload::Loaded if scope.preloads => {
                let first = image.deferred_scan.map_or(mapped, |(_, first)| first.min(mapped));
                let due = first + MAX_PROBE_DELAY;
                let is_early = scope.clock.now() <= due;
                image.deferred_scan = is_early.then_some((due, first));
                if !is_early {
                    image.preload = Preload::Absent;
                }
                is_early
            }
            Preload::Forked => true,
            _ => false,
        }
    }

    fn explain(
        &mut self,
        error: &anyhow::Error,
        library: Library,
        mapping: &Mapping,
        time: Nanos,
        events: &mut Vec<Event>,
    ) -> Vec<Fact> {
        log::debug!("process {}: {}: {error:#}", mapping.pid, mapping.path);
        let is_gone = || host::mappings(mapping.pid, |path| path == mapping.path).is_empty();
        if error.is::<TimedOut>() || is_gone() {
            return Vec::new();
        }
        if library.allocates() {
            self.info.announce(time, events);
        }
        let (path, cause) = (&mapping.path, error.root_cause());
        vec![note(format!("Cannot probe {path}: {cause}. {}.", cost(library, path)))]
    }

    /// The recognized libraries, each with its first mapping. The interpreter comes first, so that
    /// no allocation lacks its stack.
    fn libraries(&mut self) -> Vec<(Library, Mapping)> {
        let mut mappings = host::mappings(self.id.pid(), |_| true);
        mappings
            .iter()
            .filter(|mapping| mapping.is_code)
            .for_each(|code| self.image.stacks.map_code(code.clone()));
        let is_torch = |it: &&Mapping| library_at(&it.path) == Some(Library::Torch);
        self.image.torch_settings.set_libraries(mappings.iter().filter(is_torch));
        if let Preload::Unknown = self.image.preload {
            let is_loaded = mappings.iter().any(|it| is_preloaded_library(&it.path));
            // The linker loads it before all that it does not itself need.
            if is_loaded
                || mappings.iter().any(|it| library_at(&it.path).is_some_and(Library::allocates))
            {
                self.image.preload = if is_loaded { Preload::Loaded } else { Preload::Absent };
            }
        }
        host::keep_first_of_each_file(&mut mappings);
        let mut libraries: Vec<_> = mappings
            .iter()
            .filter_map(|file| Some((library_at(&file.path)?, file.clone())))
            .collect();

        // A program of any name may have an interpreter linked into it.
        let has =
            |wanted: fn(Library) -> bool| libraries.iter().any(|&(library, _)| wanted(library));
        if has(Library::allocates) && !has(|library| library == Library::Python) {
            let executable = process::executable(self.id.pid());
            libraries.extend(
                mappings
                    .into_iter()
                    .find(|file| Some(&file.path) == executable.as_ref())
                    .map(|file| (Library::Python, file)),
            );
        }
        libraries.sort_by_key(|&(library, _)| library != Library::Python);
        libraries
    }

    /// What is traced of a file where there is no eBPF.
    fn describe_hooks(
        &mut self,
        library: Library,
        mapping: &Mapping,
        late: bool,
        scope: TraceScope,
    ) -> Vec<Fact> {
        let (path, image) = (&mapping.path, &mut self.image);
        let Some(HookedImage { reported, interpreter, .. }) = image.hooks().cloned() else {
            return Vec::new();
        };
        if reported.of(is_parser).any(|is_reported| is_reported) {
            image.torch_settings.on_parser_probed(if late {
                ProbeTiming::Late
            } else {
                ProbeTiming::Held
            });
        }
        let is_needed = |it: &Probe| {
            it.library == library
                && it.action.level() <= scope.level
                && (library != Library::Torch || matches!(it.action, Action::Allocator { .. }))
        };
        match library {
            Library::Python if interpreter.is_none() && library_at(path).is_some() => {
                vec![note(format!(
                    "No Python stacks from {path}: this memprof knows Python 3.9 to 3.15, with the GIL."
                ))]
            }
            _ if library.is_gpu_api() => {
                image.decoder.library_probed(library, late);
                Vec::new()
            }
            _ if !is_hookable(library) || torch::is_in_library(path) => Vec::new(),
            _ => {
                let is_whole = reported.of(is_needed).all(|is_reported| is_reported);
                let lack = (!is_whole).then(|| note(format!(
                    "Cannot hook all of {path}, which calls its functions directly; --sudo can probe them. {}.",
                    cost(library, path)
                )));
                let is_new = library.allocates() && image.libraries.insert(library);
                lack.into_iter()
                    .chain(is_new.then(|| Fact::Library { library, path: path.clone(), late }))
                    .collect()
            }
        }
    }

    fn probe(
        &mut self,
        library: Library,
        mapping: &Mapping,
        mapped: Nanos,
        late: bool,
        scope: TraceScope,
        attachments: &mut Attachments,
    ) -> Result<Vec<Fact>> {
        let is_held = self.is_held(scope);
        let (pid, path, image) = (mapping.pid, &mapping.path, &mut self.image);
        let reported = image.hooks().map_or(ReportedRows::NONE, |it| it.reported.clone());
        // Its symbols take a tenth of a second to search.
        if library == Library::TorchOperators
            && reported.of(|it| it.library == library).all(|it| it)
        {
            return Ok(Vec::new());
        }
        let (owned, files) = (mapping.clone(), image.stacks.files());
        let known: Vec<_> = image.files.keys().copied().collect();
        let open = move || {
            let file = owned.open_file(files.as_deref())?;
            anyhow::Ok((!known.contains(&file.version())).then_some(file))
        };
        let Some(file) = job_timeout::call(pid, JobResource::Process, open)?? else {
            return Ok(Vec::new());
        };
        let (version, owner) = (file.version(), (!scope.whole_node).then_some(pid));
        let was_attached = attachments.is_attached(version, owner);
        let plan = attachments.attach(pid, file, library, owner, &reported);
        if !plan.as_ref().is_err_and(|error| error.is::<TimedOut>()) {
            image.files.insert(version, path.clone());
        }
        let plan = plan?;
        let has_run_on = !is_held
            && !reported.of(|it| it.library == library).any(|is_reported| is_reported)
            && scope.clock.now().saturating_sub(mapped) > MAX_PROBE_DELAY;
        let late = late || has_run_on && !was_attached;
        log::debug!("process {pid}: {} probes on {path}", plan.points.len());

        if plan.probes().any(is_parser) {
            image.torch_settings.on_parser_probed(match (late, is_held) {
                (true, _) => ProbeTiming::Late,
                (false, true) => ProbeTiming::Held,
                (false, false) => ProbeTiming::Prompt,
            });
        }
        let mut facts = Vec::new();
        // No allocation is reported from this file, so libc10 stands for it.
        if torch::is_in_library(path) {
            return Ok(facts);
        }
        if !plan.skipped.is_empty() {
            let names = plan.skipped.join(", ");
            facts.push(note(format!("Not traced in {path}: {names}. They need return probes, which are unsafe or turned off here.")));
        }
        if library.allocates() && plan.points.is_empty() && plan.skipped.is_empty() {
            facts.push(note(format!(
                "{path} has none of the functions that memprof probes; it may be stripped."
            )));
        } else if library.allocates() {
            image.decoder.library_probed(library, late);
            image.libraries.insert(library);
            facts.push(Fact::Library { library, path: path.clone(), late });
        }
        if let Some(build) = plan.interpreter.clone().filter(|_| !image.has_probed_interpreter) {
            match build.and_then(|build| {
                if !host::mappings(pid, |path| path.contains("/ld-musl")).is_empty() {
                    return Err("a thread's state is found through glibc, and this is musl".into());
                }
                let flag = Runtime::new(build, mapping.load_address()).collecting_flag();
                attachments.programs.register_interpreter(pid, build.layout, flag).map(|()| build)
            }) {
                Ok(build) => {
                    image.has_probed_interpreter = true;
                    image.stacks.set_interpreter(pid, build, mapping.load_address());
                }
                Err(reason) => facts.push(note(format!("No Python stacks from {path}: {reason}."))),
            }
        }
        Ok(facts)
    }
}

/// Whether the preloaded library has hooks for it.
fn is_hookable(library: Library) -> bool {
    matches!(library, Library::Torch | Library::TorchOperators)
}

fn is_parser(probe: &Probe) -> bool {
    matches!(probe.action, Action::Hook(Hook::ParseSettings(_)))
}

/// What a trace lacks without the probes of the file at `path`.
fn cost(library: Library, path: &str) -> &'static str {
    match library {
        Library::Python => "Allocations have no Python stacks",
        _ if torch::is_in_library(path) => "Calls of empty_cache() are not traced",
        Library::TorchOperators => "Ranges and backward passes are not traced",
        _ => UNTRACED_ALLOCATIONS,
    }
}

fn note(text: String) -> Fact {
    Fact::Note { text }
}
