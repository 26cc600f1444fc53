//! Tracks which files have probes attached, and for which processes.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use memprof_common::Cookie;
use rustc_hash::FxHashMap;

use super::kernel::{Link, LinkCloser, Program, Programs};
use super::probes::{Action, Hook, PROBES, ProbePlan, ProbePolicy, ReportedRows};
use crate::host::job_timeout::{self, JobResource};
use crate::host::{FileVersion, JobFile};
use crate::model::Library;

/// An unused library stays probed for this long, so that the next job is seen from its first call.
const UNUSED_FILE_TIMEOUT: Duration = Duration::from_secs(3600);
/// The timeout for a file that is deleted, is private to one job, or has no probes.
const DISPOSABLE_FILE_TIMEOUT: Duration = Duration::from_secs(5);

/// A file and its probe plan. The file stays open, so that its inode is not reused.
struct PlannedFile {
    file: Arc<JobFile>,
    /// The first process that had it mapped.
    user: u32,
    plan: ProbePlan,
    last_used: Cell<Instant>,
}

impl PlannedFile {
    fn is_idle(&self) -> bool {
        let unused = self.last_used.get().elapsed();
        unused > UNUSED_FILE_TIMEOUT
            || unused > DISPOSABLE_FILE_TIMEOUT
                && (self.plan.points.is_empty() || self.file.is_disposable())
    }
}

struct Attachment {
    version: FileVersion,
    /// `None` for the whole node.
    pid: Option<u32>,
    links: Vec<Link>,
    /// The probe on `cuCtxSetCurrent`, which can be detached alone. `None` while it is.
    context_links: Option<Vec<Link>>,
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

    pub fn is_attached(&self, version: FileVersion, pid: Option<u32>) -> bool {
        self.by_id.values().any(|known| (known.version, known.pid) == (version, pid))
    }

    /// Whether a file with this inode is probed for every process.
    pub fn is_attached_for_all(&self, inode: u64) -> bool {
        self.by_id.values().any(|known| known.pid.is_none() && known.version.inode() == inode)
    }

    /// Probes `file` for `pid`, or for every process, unless that has been done. `user` is a
    /// process that has the file mapped. The rows that the preloaded library reports get no probe.
    pub fn attach(
        &mut self,
        user: u32,
        file: JobFile,
        library: Library,
        pid: Option<u32>,
        reported: &ReportedRows,
    ) -> Result<&ProbePlan> {
        let version = file.version();
        if !self.files.contains_key(&version) {
            let policy = self.policy;
            let plan = move || {
                let plan = file.read(|file| ProbePlan::new(file, library, policy));
                plan.map(|plan| (Arc::new(file), plan))
            };
            let (file, plan) = job_timeout::call(user, JobResource::Process, plan)??;
            self.files.insert(
                version,
                Rc::new(PlannedFile { file, user, plan, last_used: Instant::now().into() }),
            );
        }
        if !self.is_attached(version, pid) {
            // The preloaded library's records have the id 0.
            let mut later_ids = (self.last_id + 1..Cookie::MAX_ATTACHMENTS).chain(1..);
            self.last_id = later_ids.find(|id| !self.by_id.contains_key(id)).unwrap_or(1);
            let id = self.last_id;
            let context_links = self.link(id, version, pid, sets_context)?;
            let is_wanted = |row| !sets_context(row) && !reported.contains(row);
            match self.link(id, version, pid, is_wanted) {
                Ok(links) => {
                    let context_links = Some(context_links);
                    self.by_id.insert(id, Attachment { version, pid, links, context_links });
                }
                Err(error) => {
                    self.closer.close(context_links);
                    return Err(error);
                }
            }
        }
        Ok(&self.files[&version].plan)
    }

    /// Attaches a file's probes whose rows are wanted: all of them, or none.
    fn link(
        &mut self,
        id: u32,
        version: FileVersion,
        pid: Option<u32>,
        is_wanted: impl Fn(u8) -> bool,
    ) -> Result<Vec<Link>> {
        let (planned, pid) = (&self.files[&version], pid.and_then(NonZeroU32::new));
        let mut links = Vec::new();
        for program in Program::ALL {
            let points: Vec<_> = (planned.plan.points.iter())
                .filter(|point| point.program == program && is_wanted(point.probe))
                .map(|it| (it.offset, Cookie::new(id, it.probe, it.flags, it.parameter)))
                .collect();
            // The kernel reads each probed instruction from the file.
            let attach = |file: &_| self.programs.attach(program, file, &points, pid, &mut links);
            if !points.is_empty()
                && let Err(error) = planned.file.read(attach)
            {
                self.closer.close(links);
                return Err(error);
            }
        }
        Ok(links)
    }

    /// Attaches or detaches one process's probe on `cuCtxSetCurrent`. The whole node's stays.
    pub fn set_context_probe(&mut self, id: u32, is_wanted: bool) -> Result<()> {
        let Some(Attachment { version, pid: pid @ Some(_), context_links, .. }) =
            self.by_id.get_mut(&id)
        else {
            return Ok(());
        };
        if !is_wanted {
            self.closer.close(context_links.take().unwrap_or_default());
        } else if context_links.is_none() {
            // A failure is not tried again.
            *context_links = Some(Vec::new());
            let (version, pid) = (*version, *pid);
            let links = self.link(id, version, pid, sets_context)?;
            self.by_id.entry(id).and_modify(|it| it.context_links = Some(links));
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

    pub fn detach_file(&mut self, version: FileVersion, pid: u32) {
        self.detach_if(|attachment| (attachment.version, attachment.pid) == (version, Some(pid)));
    }

    /// Returns whether any other file has probes that are due to be detached.
    pub fn mark_used<'a>(&self, used: impl Iterator<Item = &'a FileVersion>) -> bool {
        let now = Instant::now();
        used.filter_map(|version| self.files.get(version)).for_each(|it| it.last_used.set(now));
        self.files.values().any(|it| !it.plan.points.is_empty() && it.is_idle())
    }

    /// An open file would keep a finished container's image on the disk. Returns the rewritten ones.
    pub fn detach_rewritten_and_idle_files(&mut self) -> Vec<FileVersion> {
        let rewritten = self.files.extract_if(|_, it| !it.file.is_current(it.user));
        let rewritten = rewritten.map(|(version, _)| version).collect();
        self.files.retain(|_, planned| !planned.is_idle());
        let intact: Vec<_> = self.files.keys().copied().collect();
        self.detach_if(|attachment| !intact.contains(&attachment.version));
        rewritten
    }

    pub fn detach_all(mut self) {
        self.detach_if(|_| true);
        self.closer.finish();
    }

    fn detach_if(&mut self, mut is_done: impl FnMut(&Attachment) -> bool) {
        for (_, attachment) in self.by_id.extract_if(|_, attachment| is_done(attachment)) {
            self.closer.close(attachment.links);
            self.closer.close(attachment.context_links.unwrap_or_default());
        }
    }
}

fn sets_context(row: u8) -> bool {
    PROBES[usize::from(row)].action == Action::Hook(Hook::SetContext)
}
