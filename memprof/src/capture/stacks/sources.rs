//! Adds the source line's text to a frame, while the job's files can still be read.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::host::JobFiles;
use crate::host::job_timeout::{self, JobResource};
use crate::model::{Frame, Origin, ProcessId};

const MAX_LINE_CHARS: usize = 200;
const MAX_CACHED_FILES: usize = 64;

pub struct SourceCache {
    process: ProcessId,
    files: Option<Arc<JobFiles>>,
    texts: FxHashMap<String, Option<String>>,
}

impl SourceCache {
    pub fn new(process: ProcessId) -> Self {
        Self { process, files: None, texts: FxHashMap::default() }
    }

    pub fn files(&self) -> Option<Arc<JobFiles>> {
        self.files.clone()
    }

    pub fn inherit(&mut self, files: Option<Arc<JobFiles>>) {
        self.files = self.files.take().or(files);
    }

    /// A job can change its root and its user. After it exits, the last ones seen are used.
    pub fn refresh(&mut self) {
        let id = self.process;
        let current = job_timeout::call(id.pid(), JobResource::Process, move || JobFiles::of(id));
        self.files = current.ok().flatten().map(Arc::new).or(self.files.take());
    }

    /// Only frames that can be an allocation site get their line.
    pub fn with_source_line(&mut self, mut frame: Frame) -> Frame {
        let Some((path, line)) =
            frame.file.as_ref().zip(frame.line).filter(|_| frame.origin() >= Origin::Package)
        else {
            return frame;
        };
        if !self.texts.contains_key(path) {
            if self.texts.len() == MAX_CACHED_FILES {
                self.texts.clear();
            }
            self.refresh();
            let (files, name) = (self.files(), path.clone());
            let read = move || files?.source(&name);
            let Ok(text) = job_timeout::call(self.process.pid(), JobResource::SourceFiles, read)
            else {
                return frame;
            };
            self.texts.insert(path.clone(), text);
        }
        let text = self.texts[path]
            .as_deref()
            .and_then(|text| text.lines().nth((line as usize).checked_sub(1)?));
        frame.source = text.map(source_line);
        frame
    }
}

/// A line as a frame keeps it.
pub fn source_line(text: &str) -> String {
    text.trim_start_matches('\u{feff}').trim().chars().take(MAX_LINE_CHARS).collect()
}
