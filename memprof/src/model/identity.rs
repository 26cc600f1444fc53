//! The user, container, pod, job and rank that a process belongs to.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const RANK_VARIABLES: [&str; 5] =
    ["RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];
const WORLD_SIZE_VARIABLES: [&str; 4] =
    ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS"];
const MAX_NAME_BYTES: usize = 128;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    pub user: Option<String>,
    pub uid: Option<u32>,
    /// The process's PID in its own namespace, if that is not memprof's.
    pub container_pid: Option<u32>,
    pub container: Option<String>,
    pub pod: Option<String>,
    pub pod_uid: Option<String>,
    pub slurm_job: Option<String>,
    /// What the ranks of one run have in common, on any node.
    pub job: Option<String>,
    pub rank: Option<u32>,
    pub world_size: Option<u32>,
}

impl Identity {
    /// Reads `/proc/PID/cgroup` first, which a job cannot forge, and then a few environment
    /// variables.
    pub fn of(cgroups: &str, environment: &BTreeMap<String, String>) -> Self {
        let parts = || cgroups.lines().flat_map(|line| line.split('/').skip(1));
        let container = parts().filter_map(container_id).last();
        let pod_uid = parts().find_map(pod_uid);
        let variable = |name: &str| {
            let is_name = |c: char| c.is_ascii_alphanumeric() || "-_.:@".contains(c);
            environment
                .get(name)
                .filter(|it| (1..=MAX_NAME_BYTES).contains(&it.len()) && it.chars().all(is_name))
                .cloned()
        };
        let number = |names: &[&str]| names.iter().find_map(|name| variable(name)?.parse().ok());
        let slurm_job = (parts().filter(|_| cgroups.contains("slurm")))
            .find_map(|part| {
                part.strip_prefix("job_").filter(|id| id.parse::<u64>().is_ok()).map(str::to_owned)
            })
            .or_else(|| variable("SLURM_JOB_ID"));
        let job = (slurm_job.clone())
            .or_else(|| variable("TORCHELASTIC_RUN_ID").filter(|id| id != "none"))
            .or_else(|| Some(format!("{}:{}", variable("MASTER_ADDR")?, variable("MASTER_PORT")?)))
            .or_else(|| variable("PMIX_NAMESPACE"));
        Self {
            pod: pod_uid.as_ref().and_then(|_| variable("HOSTNAME")),
            rank: number(&RANK_VARIABLES),
            world_size: number(&WORLD_SIZE_VARIABLES),
            container,
            pod_uid,
            slurm_job,
            job,
            ..Self::default()
        }
    }

    /// The labels to show, such as `rank 2`, `job 77` and `user ada`.
    pub fn labels(&self) -> Vec<String> {
        let short = |id: &String| id.chars().take(12).collect();
        let labels = [
            ("rank", self.rank.map(|rank| rank.to_string())),
            (if self.slurm_job.is_some() { "Slurm job" } else { "job" }, self.job.clone()),
            ("pod", self.pod.clone().or(self.pod_uid.clone())),
            ("container", self.container.as_ref().map(short)),
            ("inner PID", self.container_pid.map(|pid| pid.to_string())),
            ("user", self.user.clone()),
        ];
        labels.into_iter().filter_map(|(name, value)| Some(format!("{name} {}", value?))).collect()
    }
}

/// What Kubernetes calls a container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ContainerName {
    pub namespace: String,
    pub pod: String,
    pub container: String,
}

/// The id in `docker-ID.scope`, in `cri-containerd-ID.scope`, or alone.
fn container_id(part: &str) -> Option<String> {
    let id = part.trim_end_matches(".scope").rsplit(['-', ':']).next()?;
    (id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| id.to_owned())
}

/// The UID in `kubepods-burstable-podUID.slice` or `podUID`.
fn pod_uid(part: &str) -> Option<String> {
    let uid = part.rsplit_once("pod")?.1.get(..36)?.replace('_', "-");
    uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-').then_some(uid)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(cgroups: &str, variables: &[(&str, &str)]) -> Identity {
        Identity::of(
            cgroups,
            &variables.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
        )
    }

    #[test]
    fn a_pod_is_found_under_either_cgroup_driver() {
        let (id, uid) = ("ab".repeat(32), "12345678-90ab-cdef-1234-567890abcdef");
        for cgroups in [
            format!(
                "0::/kubepods.slice/kubepods-pod{}.slice/cri-containerd-{id}.scope",
                uid.replace('-', "_")
            ),
            format!("5:cpu:/\n4:memory:/kubepods/burstable/pod{uid}/{id}"),
        ] {
            let Identity { container, pod, pod_uid, .. } =
                of(&cgroups, &[("HOSTNAME", "trainer-0")]);
            assert_eq!(
                [container, pod, pod_uid],
                [&id, "trainer-0", uid].map(|it| Some(it.into()))
            );
        }
    }

    #[test]
    fn the_cgroup_outranks_the_environment_and_torchrun_outranks_slurm() {
        let variables =
            [("SLURM_JOB_ID", "1"), ("SLURM_PROCID", "0"), ("RANK", "5"), ("HOSTNAME", "n")];
        let identity =
            of("0::/system.slice/slurmstepd.scope/job_77/step_0/user/task_0", &variables);
        assert_eq!(identity.labels(), ["rank 5", "Slurm job 77"]);
        assert_eq!(of("0::/", &[("SLURM_JOB_ID", "a\"}\n"), ("RANK", "-1")]), Identity::default());
    }
}
