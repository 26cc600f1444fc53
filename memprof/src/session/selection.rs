//! Turns the user's PIDs and filters into the processes to trace.

use anyhow::{Result, ensure};

use crate::capture::{self, Target};
use crate::host::process;
use crate::model::{Identity, ProcessId};

/// What the user asked to trace. The default is the whole node.
#[derive(Clone, Debug, Default)]
pub struct TargetQuery {
    pub pids: Vec<u32>,
    pub no_children: bool,
    pub filter: ProcessFilter,
}

/// A process must match every field that is set.
#[derive(Clone, Debug, Default)]
pub struct ProcessFilter {
    pub job: Option<String>,
    /// A prefix of a container's or a pod's id, or a pod's name.
    pub container: Option<String>,
    /// A name or a UID.
    pub user: Option<String>,
}

/// The processes that a query found.
pub struct TargetSelection {
    pub target: Target,
    /// For a file's name, such as `4242`.
    pub label: String,
    /// For a sentence, such as `process 4242`.
    pub description: String,
}

impl ProcessFilter {
    fn conditions(&self) -> Vec<(&'static str, &str)> {
        let given = [("job", &self.job), ("container", &self.container), ("user", &self.user)];
        given.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?))).collect()
    }

    fn is_set(&self) -> bool {
        !self.conditions().is_empty()
    }

    fn matches(&self, identity: &Identity) -> bool {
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

impl TargetQuery {
    /// One process, without its descendants.
    pub fn single(pid: u32) -> Self {
        Self { pids: vec![pid], no_children: true, ..Self::default() }
    }

    pub fn resolve(&self) -> Result<TargetSelection> {
        let mut roots = process::find_all(&self.pids)?;
        let pids: Vec<_> = roots.iter().map(|root| root.pid().to_string()).collect();
        let (label, description) = match pids.as_slice() {
            _ if self.filter.is_set() => {
                let conditions = self.filter.conditions();
                let description = conditions
                    .iter()
                    .map(|(name, value)| format!("{name} {value}"))
                    .collect::<Vec<_>>()
                    .join(", ");
                roots = self.matching(roots);
                ensure!(
                    !roots.is_empty(),
                    "no process {} matches {description}. `memprof info --detailed` shows the owner of each GPU process; reading another user's process needs root",
                    if pids.is_empty() { "here" } else { "that --pid names" }
                );
                (conditions[0].1.to_owned(), description)
            }
            [] => {
                return Ok(TargetSelection {
                    target: Target::Node,
                    label: "node".into(),
                    description: "the whole node".into(),
                });
            }
            [pid] => (pid.clone(), format!("process {pid}")),
            _ => (pids.join("-"), format!("processes {}", pids.join(", "))),
        };
        Ok(TargetSelection {
            target: Target::Processes { roots, children: !self.no_children },
            label,
            description,
        })
    }

    /// Filters `named` or, if that is empty, every process but memprof.
    fn matching(&self, mut named: Vec<ProcessId>) -> Vec<ProcessId> {
        if named.is_empty() {
            let others = process::all_pids().into_iter().filter(|&pid| pid != std::process::id());
            named = others
                .filter_map(process::stat)
                .filter(|it| it.is_running)
                .map(|it| it.id)
                .collect();
        }
        named.retain(|id| capture::identify(id.pid()).is_some_and(|it| self.filter.matches(&it)));
        named
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(job: Option<&str>, container: Option<&str>, user: Option<&str>) -> bool {
        let identity = Identity {
            job: Some("1234".into()),
            container: Some("abcdef012345".into()),
            pod: Some("trainer-0".into()),
            user: Some("alice".into()),
            uid: Some(1000),
            ..Identity::default()
        };
        let [job, container, user] = [job, container, user].map(|it| it.map(String::from));
        ProcessFilter { job, container, user }.matches(&identity)
    }

    #[test]
    fn only_a_container_id_matches_by_prefix() {
        assert!(matches(None, Some("abc"), None) && matches(None, Some("trainer-0"), None));
        assert!(!matches(None, Some("trainer"), None) && !matches(None, Some(""), None));
        assert!(matches(Some("1234"), None, None) && !matches(Some("123"), None, None));
    }

    #[test]
    fn every_filter_must_match() {
        assert!(matches(Some("1234"), None, Some("alice")));
        assert!(matches(Some("1234"), None, Some("1000")));
        assert!(!matches(Some("1234"), None, Some("100")));
    }

    #[test]
    fn a_pid_selects_that_process_and_no_pid_the_node() {
        let pid = std::process::id();
        let selection = TargetQuery::single(pid).resolve().unwrap();
        assert_eq!(selection.description, format!("process {pid}"));
        assert_eq!(selection.target.roots().iter().map(|it| it.pid()).collect::<Vec<_>>(), [pid]);
        assert!(matches!(TargetQuery::default().resolve().unwrap().target, Target::Node));
    }
}
