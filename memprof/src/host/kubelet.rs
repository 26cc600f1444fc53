//! Asks the kubelet's files, which a job cannot forge, what Kubernetes calls a container.

use std::fs;
use std::path::Path;

use crate::model::ContainerName;

/// The kubelet keeps a symlink here for each container. Only the names are read, and no log.
const LOG_LINKS: &str = "/var/log/containers";
const MAX_LINKS: usize = 1 << 14;
/// A file name that would be too long is cut, which shortens the id at its end.
const MIN_ID_DIGITS: usize = 12;

pub fn container_name(id: &str) -> Option<ContainerName> {
    let links = fs::read_dir(Path::new(LOG_LINKS)).ok()?.flatten().take(MAX_LINKS);
    links.map(|link| link.file_name()).find_map(|link| parse(link.to_str()?, id))
}

/// `logSymlink` in `pkg/kubelet/kuberuntime/legacy.go` writes `POD_NAMESPACE_CONTAINER-ID.log`.
fn parse(link: &str, wanted: &str) -> Option<ContainerName> {
    let (names, id) = link.strip_suffix(".log")?.rsplit_once('-')?;
    (id.len() >= MIN_ID_DIGITS && wanted.starts_with(id)).then_some(())?;
    let [pod, namespace, container] =
        Vec::from_iter(names.split('_').map(String::from)).try_into().ok()?;
    Some(ContainerName { namespace, pod, container })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_names_its_own_container_even_if_the_id_is_cut() {
        let id = "0123456789abcdef".repeat(4);
        let names = |link: String| parse(&link, &id).map(|it| [it.namespace, it.pod, it.container]);
        let expected = Some(["team-a", "trainer-0", "main-gpu"].map(String::from));

        assert_eq!(names(format!("trainer-0_team-a_main-gpu-{id}.log")), expected);
        assert_eq!(names(format!("trainer-0_team-a_main-gpu-{}.log", &id[..20])), expected);
        assert_eq!(names(format!("trainer-0_team-a_main-gpu-{}.log", "f".repeat(64))), None);
        assert_eq!(names("trainer-0_team-a_main-0.log".into()), None);
    }
}
