//! Tracks which files have probes attached, and for which processes.

use std::cell::Cell;
use std::fs::File;
use std::num::NonZeroU32;
use std::os::unix::fs::MetadataExt as _;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use memprof_common::Cookie;
use rustc_hash::FxHashMap;

use super::kernel::{Link, LinkCloser, Program, Programs};
use super::probes::{ProbePlan, ProbePolicy};
use crate::host::FileVersion;
use crate::model::Library;

/// An unused library stays probed for this long, so that the next job is seen from its first call.
const UNUSED_FILE_TIMEOUT: Duration = Duration::from_secs(3600);
/// The timeout for a file that is deleted or has no probes.
const DISPOSABLE_FILE_TIMEOUT: Duration = Duration::from_secs(5);

/// A file and its probe plan. The file stays open, so that its inode is not reused.
struct PlannedFile {
    file: File,
    plan: ProbePlan,
    last_used: Cell<Instant>,
}

impl PlannedFile {
    fn is_idle(&self) -> bool {
        let is_deleted = || self.file.metadata().is_ok_and(|it| it.nlink() == 0);
        let unused = self.last_used.get().elapsed();
        unused > UNUSED_FILE_TIMEOUT
            || unused > DISPOSABLE_FILE_TIMEOUT && (self.plan.points.is_empty() || is_deleted())
    }
}

struct Attachment {
    version: FileVersion,
    /// `None` for the whole node.
    pid: Option<u32>,
    links: Vec<Link>,
}

pub struct Attachments {
    pub programs: Programs,
    closer: LinkCloser,
    policy: ProbePolicy,
    files: FxHashMap<FileVersion, Rc<PlannedFile>>,
    by_id: FxHashMap<u32, Attachment>,
    last_id: u32,
}

impl Attachments {
    pub fn new(programs: Programs, policy: ProbePolicy) -> Result<Self> {
        let (files, by_id) = Default::default();
        let closer = LinkCloser::start(programs.activity.clone())?;
        Ok(Self { programs, closer, policy, files, by_id, last_id: 0 })
    }

    /// Probes `file` for `pid`, or for every process, unless that has been done.
    pub fn attach(
        &mut self,
        file: File,
        version: FileVersion,
        library: Library,
        pid: Option<u32>,
    ) -> Result<&ProbePlan> {
        if !self.files.contains_key(&version) {
            let plan = ProbePlan::new(&file, library, self.policy)?;
            self.files.insert(
                version,
                Rc::new(PlannedFile { file, plan, last_used: Instant::now().into() }),
            );
        }
        let is_new = !self.by_id.values().any(|known| (known.version, known.pid) == (version, pid));
        if is_new {
            let mut later_ids = (1..=Cookie::MAX_ATTACHMENTS)
                .map(|step| (self.last_id + step) % Cookie::MAX_ATTACHMENTS);
            self.last_id = later_ids.find(|id| !self.by_id.contains_key(id)).unwrap_or(0);
            let mut links = Vec::new();
            if let Err(error) = self.link(&Rc::clone(&self.files[&version]), pid, &mut links) {
                self.closer.close(links);
                return Err(error);
            }
            self.by_id.insert(self.last_id, Attachment { version, pid, links });
        }
        Ok(&self.files[&version].plan)
    }

    fn link(
        &mut self,
        planned: &PlannedFile,
        pid: Option<u32>,
        links: &mut Vec<Link>,
    ) -> Result<()> {
        for program in Program::ALL {
            let points = planned.plan.points.iter().filter(|point| point.program == program);
            let points: Vec<_> = points
                .map(|point| {
                    (
                        point.offset,
                        Cookie::new(self.last_id, point.probe, point.flags, point.parameter),
                    )
                })
                .collect();
            if !points.is_empty() {
                self.programs.attach(
                    program,
                    &planned.file,
                    &points,
                    pid.and_then(NonZeroU32::new),
                    links,
                )?;
            }
        }
        Ok(())
    }

    /// The PID that an attachment is for. `Some(None)` is the whole node, and `None` means
    /// detached.
    pub fn owner(&self, attachment: u32) -> Option<Option<u32>> {
        self.by_id.get(&attachment).map(|attachment| attachment.pid)
    }

    pub fn detach_process(&mut self, pid: u32) {
        self.detach_if(|attachment| attachment.pid == Some(pid));
    }

    /// Returns whether any other file has probes that are due to be detached.
    pub fn mark_used<'a>(&self, used: impl Iterator<Item = &'a FileVersion>) -> bool {
        let now = Instant::now();
        used.filter_map(|version| self.files.get(version)).for_each(|it| it.last_used.set(now));
        self.files.values().any(|it| !it.plan.points.is_empty() && it.is_idle())
    }

    /// An open file would keep a finished container's image on the disk.
    pub fn detach_rewritten_and_idle_files(&mut self) {
        self.files.retain(|&version, planned| {
            FileVersion::of(&planned.file).is_ok_and(|now| now == version) && !planned.is_idle()
        });
        let intact: Vec<_> = self.files.keys().copied().collect();
        self.detach_if(|attachment| !intact.contains(&attachment.version));
    }

    pub fn detach_all(mut self) {
        self.detach_if(|_| true);
        self.closer.finish();
    }

    fn detach_if(&mut self, mut is_done: impl FnMut(&Attachment) -> bool) {
        for (_, attachment) in self.by_id.extract_if(|_, attachment| is_done(attachment)) {
            self.closer.close(attachment.links);
        }
    }
}
