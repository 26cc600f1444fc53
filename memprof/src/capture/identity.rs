//! Reads a process's user, container and job.

use super::environment::Variables;
use crate::host::{container_name, process};
use crate::model::Identity;

/// `None` if the process has exited. Without permission there are no `variables`, and less is
/// known.
pub fn read(pid: u32, variables: Option<Variables>) -> Option<Identity> {
    let (status, cgroups) = (process::status(pid)?, process::cgroups(pid));
    let identity = Identity::of(&cgroups, &variables.unwrap_or_default());
    // A pod on the host's network has the node's name in `HOSTNAME`.
    let name =
        identity.pod_uid.as_ref().and(identity.container.as_deref()).and_then(container_name);
    Some(Identity {
        pod: name.map(|name| name.pod).or(identity.pod),
        user: process::user_name(pid),
        uid: Some(status.ruid),
        container_pid: status.nspid.and_then(|pids| Some(*pids.get(1..)?.last()? as u32)),
        ..identity
    })
}

/// A process's identity, from the environment that it was started with.
pub fn identify(pid: u32) -> Option<Identity> {
    read(pid, super::environment::initial(pid))
}
