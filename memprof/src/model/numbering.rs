//! Maps a process's device ordinals to the node's GPUs.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Gpu, GpuIndex, Vendor};

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";

/// The only environment variables that a recording holds.
pub const VISIBILITY_VARIABLES: [&str; 3] = [CUDA, HIP, ROCR];

/// What decides which GPUs a process sees.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Visibility {
    pub vendor: Vendor,
    pub variables: BTreeMap<String, String>,
    /// The minor numbers of the GPU device files in its root, if it has any.
    pub device_files: Option<Vec<u32>>,
}

impl Visibility {
    /// What to assume of a process whose environment could not be read.
    pub fn unrestricted(vendor: Vendor) -> Self {
        Self { vendor, variables: BTreeMap::new(), device_files: None }
    }

    /// The node's GPUs in the order of the process's ordinals.
    pub fn visible(&self, node: &[Gpu]) -> Vec<GpuIndex> {
        let mut gpus: Vec<GpuIndex> = if node.iter().any(|gpu| gpu.vendor == self.vendor) {
            (0..).zip(node).filter(|(_, gpu)| self.can_open(gpu)).map(|(index, _)| index).collect()
        } else {
            // With no list of the vendor's GPUs, indices are all there is to go by.
            (node.len() as GpuIndex..).take(usize::from(u8::MAX)).collect()
        };
        let variable = |name| self.variables.get(name);
        let filters = match self.vendor {
            Vendor::Nvidia => [variable(CUDA), None],
            // HIP takes an empty value for an unset one.
            Vendor::Amd => [
                variable(ROCR),
                [HIP, CUDA].into_iter().filter_map(variable).find(|list| !list.is_empty()),
            ],
        };
        for list in filters.into_iter().flatten() {
            gpus = list.split(',').map_while(|entry| select(entry.trim(), &gpus, node)).collect();
        }
        gpus
    }

    /// The GPU behind each of `ordinals`. The environment does not show cgroups or CUDA's
    /// fastest-first order, so `listed`, the GPUs that charge the process, corrects it where only
    /// one reading fits.
    pub fn resolve(
        &self,
        node: &[Gpu],
        ordinals: &BTreeSet<u8>,
        listed: &BTreeSet<GpuIndex>,
    ) -> BTreeMap<u8, GpuIndex> {
        let visible = self.visible(node);
        let mut gpus: BTreeMap<u8, GpuIndex> = ordinals
            .iter()
            .filter_map(|&ordinal| Some((ordinal, *visible.get(usize::from(ordinal))?)))
            .collect();
        let unconfirmed: Vec<u8> = ordinals
            .iter()
            .copied()
            .filter(|ordinal| !gpus.get(ordinal).is_some_and(|gpu| listed.contains(gpu)))
            .collect();
        let unexplained: Vec<GpuIndex> =
            listed.iter().copied().filter(|gpu| !gpus.values().any(|known| known == gpu)).collect();
        if unconfirmed.len() == unexplained.len() {
            gpus.extend(unconfirmed.into_iter().zip(unexplained));
        }
        gpus
    }

    fn can_open(&self, gpu: &Gpu) -> bool {
        let files = self.device_files.as_ref().zip(gpu.minor);
        gpu.vendor == self.vendor && files.is_none_or(|(files, minor)| files.contains(&minor))
    }
}

/// An entry is an index into `gpus`, or the start of exactly one's UUID.
fn select(entry: &str, gpus: &[GpuIndex], node: &[Gpu]) -> Option<GpuIndex> {
    if let Ok(index) = entry.parse::<usize>() {
        return gpus.get(index).copied();
    }
    let prefix = entry.to_ascii_lowercase();
    let mut matches = gpus.iter().copied().filter(|&index| {
        let uuid = node.get(usize::from(index)).and_then(|gpu| gpu.uuid.as_deref());
        prefix.starts_with("gpu-")
            && uuid.is_some_and(|uuid| uuid.to_ascii_lowercase().starts_with(&prefix))
    });
    matches.next().filter(|_| matches.next().is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(vendor: Vendor) -> Vec<Gpu> {
        (0..)
            .zip(["GPU-aa11", "GPU-aa22", "GPU-bb33", "GPU-cc44"])
            .map(|(minor, uuid)| Gpu {
                vendor,
                name: None,
                uuid: Some(uuid.into()),
                pci_address: None,
                minor: Some(minor),
                total_bytes: None,
            })
            .collect()
    }

    fn with(vendor: Vendor, variables: &[(&str, &str)]) -> Visibility {
        let variables =
            variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Visibility { vendor, variables, device_files: None }
    }

    #[test]
    fn cuda_lists_filter_and_reorder() {
        for (list, expected) in [
            ("2,0", &[2, 0][..]),
            ("", &[]),
            ("3, 1", &[3, 1]),
            ("1,-1,2", &[1]),
            ("1,9,2", &[1]),
            ("GPU-bb,GPU-AA22", &[2, 1]),
            ("GPU-cc44,GPU-aa,0", &[3]),
            ("MIG-aa11", &[]),
        ] {
            let visibility = with(Vendor::Nvidia, &[(CUDA, list), (HIP, "0")]);
            assert_eq!(visibility.visible(&node(Vendor::Nvidia)), expected, "{list}");
        }
        assert_eq!(with(Vendor::Nvidia, &[]).visible(&node(Vendor::Nvidia)), [0, 1, 2, 3]);
    }

    #[test]
    fn hip_indexes_what_rocr_leaves() {
        let node = node(Vendor::Amd);
        assert_eq!(
            with(Vendor::Amd, &[(ROCR, "3,1"), (HIP, "1"), (CUDA, "0")]).visible(&node),
            [1]
        );
        assert_eq!(with(Vendor::Amd, &[(ROCR, "3,1"), (CUDA, "0")]).visible(&node), [3]);
        assert_eq!(with(Vendor::Amd, &[(ROCR, "2"), (CUDA, "")]).visible(&node), [2]);
    }

    #[test]
    fn a_container_counts_only_its_device_files() {
        let visibility =
            Visibility { device_files: Some(vec![1, 3]), ..with(Vendor::Nvidia, &[(CUDA, "1")]) };
        assert_eq!(visibility.visible(&node(Vendor::Nvidia)), [3]);
    }

    #[test]
    fn indices_work_without_a_device_list() {
        assert_eq!(with(Vendor::Nvidia, &[(CUDA, "5,2")]).visible(&[]), [5, 2]);
    }

    #[test]
    fn the_drivers_list_corrects_the_environment_only_where_one_reading_fits() {
        let resolve = |ordinals: &[u8], listed: &[GpuIndex]| {
            let (ordinals, listed) =
                (ordinals.iter().copied().collect(), listed.iter().copied().collect());
            Vec::from_iter(with(Vendor::Nvidia, &[]).resolve(
                &node(Vendor::Nvidia),
                &ordinals,
                &listed,
            ))
        };
        assert_eq!(resolve(&[0], &[2]), [(0, 2)]);
        assert_eq!(resolve(&[0, 1], &[2, 3]), [(0, 2), (1, 3)]);
        assert_eq!(resolve(&[1], &[0, 1]), [(1, 1)]);
        assert_eq!(resolve(&[0], &[2, 3]), [(0, 0)]);
        assert_eq!(resolve(&[1], &[]), [(1, 1)]);
    }
}
