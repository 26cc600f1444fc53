//! The files that native stacks pass through, and the symbolizers that read them.

use std::os::unix::fs::MetadataExt as _;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustc_hash::FxHashMap;

use crate::binary::UnwindRule;
use crate::capture::symbolizer::Symbolizer;
use crate::host::job_timeout::{self, JobResource};
use crate::host::{FileVersion, JobFile, JobFiles, Mapping};
use crate::model::Frame;

/// PyTorch's symbols take 40 MB, and a job in its steady state needs none of them.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const NOBODY: u32 = 65534;

#[derive(Default)]
pub struct ModuleCache {
    by_version: FxHashMap<FileVersion, Weak<OpenModule>>,
    /// By the user that each runs as.
    symbolizers: FxHashMap<u32, Symbolizer>,
    last_used: Option<Instant>,
}

pub struct OpenModule {
    file: JobFile,
    /// Nobody, or the file's owner if nobody may not read it.
    reader: u32,
}

impl ModuleCache {
    pub fn open(
        &mut self,
        mapping: &Mapping,
        files: Option<Arc<JobFiles>>,
    ) -> Result<Arc<OpenModule>> {
        let (pid, mapping) = (mapping.pid, mapping.clone());
        let (version, opened) = job_timeout::call(pid, JobResource::Process, move || {
            let file = mapping.open(files.as_deref())?;
            let (version, status) = (FileVersion::of(&file)?, file.metadata()?);
            let reader = if status.mode() & libc::S_IROTH != 0 { NOBODY } else { status.uid() };
            anyhow::Ok((version, Arc::new(OpenModule { file: file.into(), reader })))
        })??;
        let module = self.by_version.get(&version).and_then(Weak::upgrade).unwrap_or(opened);
        self.by_version.insert(version, Arc::downgrade(&module));
        Ok(module)
    }

    /// The frames and the unwind rule at an offset in the file, unless that is not in its code.
    pub fn look_up(
        &mut self,
        module: &Arc<OpenModule>,
        mapping: &Mapping,
        offset: u64,
    ) -> Result<Option<(Vec<Frame>, UnwindRule)>> {
        self.last_used = Some(Instant::now());
        let (reader, module, path) = (module.reader, Arc::clone(module), mapping.path.clone());
        let running = self.symbolizers.remove(&reader);
        let (symbolizer, reply) =
            job_timeout::call(mapping.pid, JobResource::Symbols, move || {
                let mut symbolizer = running.map_or_else(|| Symbolizer::start(reader), Ok)?;
                let reply = symbolizer.look_up(&module.file, offset, path)?;
                anyhow::Ok((symbolizer, reply))
            })??;
        self.symbolizers.insert(reader, symbolizer);
        Ok(reply.map(|reply| (reply.frames, reply.rule)))
    }

    pub fn release_if_idle(&mut self) {
        if self.last_used.take_if(|used| used.elapsed() > IDLE_TIMEOUT).is_some() {
            self.symbolizers.clear();
            self.by_version.retain(|_, module| module.strong_count() > 0);
        }
    }
}
