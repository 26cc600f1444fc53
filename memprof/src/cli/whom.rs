//! Which processes a command is about.

use anyhow::{Result, ensure};
use clap::Args;

use crate::capture::{self, Target};
use crate::host::process;
use crate::model::{Identity, Level, ProcessId};

#[derive(Args, Clone)]
pub struct WhomOptions {
    /// A process, with its descendants; may be repeated [default: the whole node]
    #[arg(short, long, value_name = "PID", value_delimiter = ',')]
    pub pid: Vec<u32>,
    /// Leave out the descendants
    #[arg(long, requires = "pid")]
    pub no_children: bool,
    #[command(flatten)]
    pub filter: Filter,
}

#[derive(Args, Clone)]
pub struct Filter {
    /// Only this job: a Slurm job's number, or torchrun's run id
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Only this container or pod: the start of its id, or the pod's name
    #[arg(long, value_name = "ID")]
    container: Option<String>,
    /// Only this user's processes, by name or number
    #[arg(long, value_name = "USER")]
    user: Option<String>,
}

pub struct Whom {
    pub target: Target,
    /// For a file's name, and for a sentence.
    pub subject: String,
    pub words: String,
}

impl Filter {
    fn labels(&self) -> Vec<(&'static str, &str)> {
        let given = [("job", &self.job), ("container", &self.container), ("user", &self.user)];
        given.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?))).collect()
    }

    pub fn is_set(&self) -> bool {
        !self.labels().is_empty()
    }

    pub fn admits(&self, identity: &Identity) -> bool {
        let is_container = |wanted: &String| {
            let ids = [&identity.container, &identity.pod_uid].into_iter().flatten();
            identity.pod.as_ref() == Some(wanted)
                || ids.into_iter().any(|id| !wanted.is_empty() && id.starts_with(wanted))
        };
        let is_user = |wanted: &String| {
            identity.user.as_ref() == Some(wanted)
                || identity.uid.is_some_and(|uid| uid.to_string() == *wanted)
        };
        self.job.as_ref().is_none_or(|job| identity.job.as_ref() == Some(job))
            && self.container.as_ref().is_none_or(is_container)
            && self.user.as_ref().is_none_or(is_user)
    }
}

impl WhomOptions {
    pub fn of(pid: u32) -> Self {
        Self { pid: vec![pid], no_children: true, ..super::options::defaults() }
    }

    pub fn find(&self) -> Result<Whom> {
        let mut roots = process::find_all(&self.pid)?;
        let pids: Vec<_> = roots.iter().map(|root| root.pid().to_string()).collect();
        let (subject, words) = match pids.as_slice() {
            _ if self.filter.is_set() => {
                let labels = self.filter.labels();
                let words = labels
                    .iter()
                    .map(|(name, value)| format!("{name} {value}"))
                    .collect::<Vec<_>>()
                    .join(", ");
                roots = self.matching(roots);
                ensure!(
                    !roots.is_empty(),
                    "no process {} is of {words}. `memprof info --detailed` shows whose each GPU process is; reading another user's needs root",
                    if pids.is_empty() { "here" } else { "that --pid names" }
                );
                (labels[0].1.to_owned(), words)
            }
            [] => {
                return Ok(Whom {
                    target: Target::Node,
                    subject: "node".into(),
                    words: "the whole node".into(),
                });
            }
            [pid] => (pid.clone(), format!("process {pid}")),
            _ => (pids.join("-"), format!("processes {}", pids.join(", "))),
        };
        Ok(Whom {
            target: Target::Processes { roots, children: !self.no_children },
            subject,
            words,
        })
    }

    /// Of `named` or, if that is empty, of all. memprof is never among them.
    fn matching(&self, mut named: Vec<ProcessId>) -> Vec<ProcessId> {
        if named.is_empty() {
            let others = process::all_pids().into_iter().filter(|&pid| pid != std::process::id());
            named = others
                .filter_map(process::identify)
                .filter(|it| it.is_running)
                .map(|it| it.id)
                .collect();
        }
        named.retain(|id| capture::identify(id.pid()).is_some_and(|it| self.filter.admits(&it)));
        named
    }
}

impl Whom {
    pub fn default_level(&self) -> Level {
        if matches!(self.target, Target::Node) { Level::Driver } else { Level::Tensor }
    }
}
