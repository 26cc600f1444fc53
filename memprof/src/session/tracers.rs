//! Chooses between eBPF, the preloaded library and counters alone, and starts the collector.

use std::hash::{BuildHasher as _, RandomState};
use std::path::PathBuf;

use anyhow::Result;
use memprof_common::preload::{Config, Ebpf};

use super::config::{CaptureMethod, ProbeConfig};
use crate::capture::{self, Collector, LibraryUse, PreloadRequest, Request, Target, UseEbpf};
use crate::model::{Level, WITHOUT_EBPF};

/// What traces a session, besides the sampler.
#[derive(Default)]
pub(super) struct Tracers {
    pub collector: Option<Collector>,
    pub library: Option<PreloadedLibrary>,
    /// What the trace will lack, and why.
    pub notes: Vec<String>,
}

/// What a job needs to load the library.
#[derive(Clone, Debug)]
pub struct PreloadedLibrary {
    pub path: PathBuf,
    pub config: Config,
}

/// `method` is `None` for processes that will not load the library.
pub(super) fn start(
    request: Request,
    probes: ProbeConfig,
    method: Option<CaptureMethod>,
) -> Result<Tracers> {
    let level = request.level;
    let is_required =
        probes.level.is_some() || probes.sudo || method.is_some_and(|it| it != CaptureMethod::Auto);
    if level == Level::Counters {
        return Ok(Tracers::default());
    }
    match start_collector(request, probes, method) {
        Ok(tracers) => Ok(tracers),
        Err(error) if is_required => Err(error.context(format!("cannot trace at level {level}"))),
        Err(error) => {
            let text = format!("Only counters are recorded, so no line can be named: {error:#}.");
            log::warn!("{text}");
            Ok(Tracers { notes: vec![text], ..Tracers::default() })
        }
    }
}

fn start_collector(
    request: Request,
    probes: ProbeConfig,
    method: Option<CaptureMethod>,
) -> Result<Tracers> {
    let (command, holds) = match request.target {
        Target::Command { process, hold } => (Some(process.pid()), hold),
        _ => (None, false),
    };
    let (level, ring_bytes, mut notes) = (request.level, request.ring_bytes, Vec::new());
    let purpose = if command.is_some() { LibraryUse::Preload } else { LibraryUse::PythonPackage };
    let wanted = method.filter(|&method| method != CaptureMethod::Ebpf || holds);
    let (path, library_error) = match wanted.map(|_| capture::install_library(purpose)).transpose()
    {
        Err(error) if method == Some(CaptureMethod::Preload) => return Err(error),
        outcome => outcome.map_or_else(|error| (None, Some(error)), |path| (path, None)),
    };
    let ebpf = match method {
        Some(CaptureMethod::Preload) => UseEbpf::Never,
        Some(CaptureMethod::Auto) if level == Level::Tensor && !probes.sudo => UseEbpf::IfAvailable,
        _ => UseEbpf::Required,
    };
    let [socket, token] = [0, 1].map(|index| RandomState::new().hash_one(index));
    let preload = path.as_ref().map(|_| PreloadRequest { socket, token, ebpf });
    let through_sudo = probes.sudo && !nix::unistd::geteuid().is_root();
    let collector =
        Collector::start_with(request, preload, through_sudo).map_err(
            |error| match &library_error {
                Some(first) => error.context(format!("{first:#}")),
                None => error,
            },
        )?;

    if command.is_some() && (!holds || library_error.is_some()) && collector.has_ebpf {
        let cause = library_error.map_or("--no-hold".into(), |error| format!("{error:#}"));
        notes.push(format!(
            "The command was not paused while probes were attached ({cause}), so its first allocations may be missing."
        ));
    }
    if !collector.has_ebpf {
        let cause =
            collector.ebpf_error.as_deref().unwrap_or("it was turned off by --capture preload");
        notes.push(format!(
            "{WITHOUT_EBPF}, so other libraries' GPU memory has totals and no call sites: {cause}."
        ));
    }
    let config = Config {
        socket,
        token,
        // A collector with eBPF needs no permission, and the Python package names its reader itself.
        reader: command.filter(|_| !collector.has_ebpf).map_or(0, |_| std::process::id()),
        root: command.unwrap_or(0),
        ring_bytes,
        ebpf: match method {
            Some(CaptureMethod::Ebpf) => Ebpf::Everything,
            _ if collector.has_ebpf => Ebpf::TheRest,
            _ => Ebpf::Nothing,
        },
        traces_tensors: level == Level::Tensor,
        holds,
    };
    Ok(Tracers {
        collector: Some(collector),
        library: path.map(|path| PreloadedLibrary { path, config }),
        notes,
    })
}
