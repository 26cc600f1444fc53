//! Follows one process's PyTorch version and allocator settings.
//!
//! PyTorch reads its environment when the allocator is first used, and a script may change it both
//! before and after that. So the settings come from a probe on their parser, and from the
//! environment only if that probe may have missed them.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memprof_common::StringArgument;

use crate::capture::environment::{self, Variables};
use crate::host::job_timeout::{self, JobResource};
use crate::host::{JobFiles, Mapping, process};
use crate::model::{Extension, torch_release};

/// The first that is set counts, even if it is empty (c10/cuda/CUDAAllocatorConfig.h).
const VARIABLES: [&str; 3] =
    ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];
/// Older versions ignore the last of those.
const FIRST_VERSION_WITH_ALLOC_CONF: (u32, u32) = (2, 9);
const MAX_VERSION_BYTES: usize = 64;

/// When the parser got its probe, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProbeTiming {
    /// The job was held, so none of the library's code had run.
    Held,
    /// The library was loading, so only its constructors may have run.
    Prompt,
    Late,
}

#[derive(Default)]
pub struct TorchSettings {
    /// The code of PyTorch's allocator libraries, and the path of one of them.
    code: Vec<Range<u64>>,
    library: Option<String>,
    /// `None` if the parser has no probe.
    timing: Option<ProbeTiming>,
    /// The version and the initial settings have been reported.
    has_started: bool,
    has_parsed: bool,
    last_conf: Option<String>,
}

impl TorchSettings {
    pub fn set_libraries<'a>(&mut self, mappings: impl Iterator<Item = &'a Mapping>) {
        self.code.clear();
        for mapping in mappings.filter(|mapping| mapping.is_code) {
            self.code.push(mapping.start..mapping.end);
            self.library.get_or_insert_with(|| mapping.path.clone());
        }
    }

    pub fn on_parser_probed(&mut self, timing: ProbeTiming) {
        self.timing = self.timing.max(Some(timing));
    }

    pub fn has_started(&self) -> bool {
        self.has_started || self.library.is_none()
    }

    /// The allocator is in use. Returns the version and the initial settings, if they are still due.
    pub fn start(&mut self, pid: u32, files: Option<Arc<JobFiles>>) -> Vec<Extension> {
        if self.has_started() {
            return Vec::new();
        }
        let version = self.read_version(pid, files.clone());
        let (timing, known) = (self.timing, version.clone());
        let read = move || {
            // A forked child inherits what its parent has parsed.
            let is_fork = process::stat(pid).is_some_and(|stat| stat.is_fork);
            let variables = match timing.filter(|_| !is_fork) {
                Some(ProbeTiming::Held) => Variables::new(),
                Some(ProbeTiming::Prompt) => environment::initial(pid)?,
                Some(ProbeTiming::Late) | None => environment::current(pid, files.as_deref())?,
            };
            Some(conf_in(&variables, known.as_deref()))
        };
        let conf = job_timeout::call(pid, JobResource::Process, read).ok().flatten();
        let settings = conf.map(|conf| self.settings(conf, false));
        version.map(Extension::TorchVersion).into_iter().chain(settings).collect()
    }

    /// The parser has been called with `argument`.
    pub fn on_parse(
        &mut self,
        argument: &StringArgument,
        pid: u32,
        files: Option<Arc<JobFiles>>,
    ) -> Vec<Extension> {
        // The libraries parse the environment themselves. A job's call comes from outside them, or
        // passes through only after that.
        let is_internal = self.code.iter().any(|code| code.contains(&argument.return_address));
        let at_run_time = std::mem::replace(&mut self.has_parsed, true) || !is_internal;
        let mut facts = if at_run_time || self.has_started {
            self.start(pid, files)
        } else {
            Vec::from_iter(self.read_version(pid, files).map(Extension::TorchVersion))
        };
        let conf = argument.text().map(|text| String::from_utf8_lossy(text).into_owned());
        // Some versions have two parsers, each of which reads the environment.
        let conf = conf.filter(|conf| !is_internal || self.last_conf.as_ref() != Some(conf));
        facts.extend(conf.map(|conf| self.settings(conf, at_run_time)));
        facts
    }

    fn settings(&mut self, conf: String, at_run_time: bool) -> Extension {
        self.last_conf = Some(conf.clone());
        Extension::AllocatorSettings { conf, at_run_time }
    }

    /// The libraries are in `torch/lib`.
    fn read_version(&mut self, pid: u32, files: Option<Arc<JobFiles>>) -> Option<String> {
        self.has_started = true;
        let path = Path::new(self.library.as_ref()?).parent()?.with_file_name("version.py");
        let read = move || files?.source(path.to_str()?);
        version_in(&job_timeout::call(pid, JobResource::SourceFiles, read).ok()??)
    }
}

/// The `__version__` in the text of `torch/version.py`.
fn version_in(source: &str) -> Option<String> {
    let value = source.lines().find_map(|line| line.strip_prefix("__version__"))?;
    let version = value.split(['\'', '"']).nth(1)?;
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || ".+-_".contains(it);
    ((1..=MAX_VERSION_BYTES).contains(&version.len()) && version.chars().all(is_allowed))
        .then(|| version.into())
}

fn conf_in(variables: &Variables, version: Option<&str>) -> String {
    let release = version.and_then(torch_release);
    let is_old = release.is_some_and(|release| release < FIRST_VERSION_WITH_ALLOC_CONF);
    let names = &VARIABLES[..VARIABLES.len() - usize::from(is_old)];
    names.iter().find_map(|&name| variables.get(name)).cloned().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable as _;

    use super::ProbeTiming::*;
    use super::*;

    /// Linux never assigns this PID, so its environment cannot be read.
    const PID: u32 = 0;
    const INSIDE: u64 = 0x1800;
    const OUTSIDE: u64 = 0x9000;

    fn probed(timing: ProbeTiming) -> TorchSettings {
        let path = "/v/torch/lib/libc10.so".into();
        let (start, end) = (0x1000, 0x2000);
        let code = Mapping { pid: PID, path, inode: 1, start, end, offset: 0, is_code: true };
        let mut settings = TorchSettings::default();
        settings.set_libraries([code].iter());
        settings.on_parser_probed(timing);
        settings
    }

    fn parse(settings: &mut TorchSettings, return_address: u64, text: &str) -> Vec<Extension> {
        let size = text.len() as i64 + 1;
        let mut argument = StringArgument { return_address, size, ..StringArgument::zeroed() };
        argument.bytes[..text.len()].copy_from_slice(text.as_bytes());
        settings.on_parse(&argument, PID, None)
    }

    fn conf(conf: &str, at_run_time: bool) -> Extension {
        Extension::AllocatorSettings { conf: conf.into(), at_run_time }
    }

    #[test]
    fn the_libraries_first_parse_is_the_environment_and_is_reported_once() {
        let settings = &mut probed(Held);
        assert_eq!(parse(settings, INSIDE, "a:1"), [conf("a:1", false)]);
        assert_eq!(parse(settings, INSIDE, "a:1"), []);
        assert_eq!(settings.start(PID, None), []);
        assert_eq!(parse(settings, INSIDE, "a:2"), [conf("a:2", true)]);
        assert_eq!(parse(settings, OUTSIDE, "a:2"), [conf("a:2", true)]);
    }

    #[test]
    fn no_parse_means_no_settings_only_if_the_job_was_held() {
        assert_eq!(probed(Held).start(PID, None), [conf("", false)]);
        assert_eq!(probed(Prompt).start(PID, None), []);
        assert_eq!(probed(Late).start(PID, None), []);
    }

    #[test]
    fn a_call_by_the_job_follows_the_initial_settings() {
        assert_eq!(parse(&mut probed(Held), OUTSIDE, "a:1"), [conf("", false), conf("a:1", true)]);
    }

    #[test]
    fn settings_that_fill_the_record_are_unknown() {
        let settings = &mut probed(Held);
        assert_eq!(parse(settings, INSIDE, &"a".repeat(2047)), []);
        assert_eq!(settings.start(PID, None), []);
    }

    #[test]
    fn the_variables_count_in_pytorchs_order() {
        let read = |pairs: &[(&str, &str)], version| {
            conf_in(&pairs.iter().map(|&(name, it)| (name.into(), it.into())).collect(), version)
        };
        let newer = ("PYTORCH_ALLOC_CONF", "a:1");
        assert_eq!(read(&[newer], Some("2.16.0+cu132")), "a:1");
        assert_eq!(read(&[newer], None), "a:1");
        assert_eq!(read(&[newer], Some("2.6.0")), "");
        assert_eq!(read(&[newer, ("PYTORCH_CUDA_ALLOC_CONF", "a:2")], None), "a:2");
        assert_eq!(read(&[newer, ("PYTORCH_CUDA_ALLOC_CONF", "")], None), "");
    }

    #[test]
    fn only_a_plain_version_is_taken_from_the_file() {
        let source = "__all__ = ['__version__']\n__version__ = '2.16.0+cu132'\ndebug = False\n";
        assert_eq!(version_in(source).as_deref(), Some("2.16.0+cu132"));
        assert_eq!(version_in("__version__ = '2\u{1b}[0m'"), None);
        assert_eq!(version_in("__version__ = compute()"), None);
    }
}
