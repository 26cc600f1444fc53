//! The files that native stacks pass through, and the symbolizers that read them.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustc_hash::FxHashMap;

use crate::binary::UnwindRule;
use crate::capture::symbolizer::Symbolizer;
use crate::host::job_timeout::{self, JobResource};
use crate::host::{FileVersion, JobFile, JobFiles, JobIds, Mapping};
use crate::model::Frame;

/// PyTorch's symbols take 40 MB, and a job in its steady state needs none of them.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const NOBODY: u32 = 65534;

#[derive(Default)]
pub struct ModuleCache {
    by_version: FxHashMap<FileVersion, Weak<OpenModule>>,
    /// By the user that each runs as, and by the job for files that only it can read.
    symbolizers: FxHashMap<(u32, Option<JobIds>), Symbolizer>,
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
            let file = mapping.open_file(files.as_deref())?;
            let reader = if file.status.is_world_readable { NOBODY } else { file.status.owner };
            anyhow::Ok((file.version(), Arc::new(OpenModule { file, reader })))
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
        let key = (reader, module.file.reader().map(|job| job.ids.clone()));
        let running = self.symbolizers.remove(&key);
        let (symbolizer, reply) =
            job_timeout::call(mapping.pid, JobResource::Symbols, move || {
                let start = || Symbolizer::start(reader, module.file.reader().map(Arc::as_ref));
                let mut symbolizer = running.map_or_else(start, Ok)?;
                let reply = module.file.read(|file| symbolizer.look_up(file, offset, path))?;
                anyhow::Ok((symbolizer, reply))
            })??;
        self.symbolizers.insert(key, symbolizer);
        Ok(reply.map(|reply| (reply.frames, reply.rule)))
    }

    pub fn release_if_idle(&mut self) {
        if self.last_used.take_if(|used| used.elapsed() > IDLE_TIMEOUT).is_some() {
            self.symbolizers.clear();
            self.by_version.retain(|_, module| module.strong_count() > 0);
        }
    }
}
