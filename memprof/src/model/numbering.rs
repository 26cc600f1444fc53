//! Maps a process's device ordinals to the node's GPUs.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Gpu, GpuIndex, Vendor};

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";

/// A [`Visibility`] has this variable even where it is unset, with CUDA's default.
pub(crate) const DEVICE_ORDER: &str = "CUDA_DEVICE_ORDER";
pub(crate) const FASTEST_FIRST: &str = "FASTEST_FIRST";

/// The variables that choose a process's GPUs.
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
            self.in_runtime_order(node)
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
        // Which of several MIG instances a process gets is left to the driver's list.
        let only_instance = |index: GpuIndex| {
            let mut instances = node.get(usize::from(index))?.mig_instances(node);
            instances.next().filter(|_| instances.next().is_none())
        };
        gpus.into_iter().map(|index| only_instance(index).unwrap_or(index)).collect()
    }

    /// The whole GPUs that the process can open, before any variable filters them.
    fn in_runtime_order(&self, node: &[Gpu]) -> Vec<GpuIndex> {
        let all = (0..).zip(node).filter(|(_, gpu)| self.can_open(gpu) && !gpu.is_mig_instance());
        let mut gpus: Vec<_> = all.collect();
        let order = self.variables.get(DEVICE_ORDER).filter(|_| self.vendor == Vendor::Nvidia);
        // CUDA does not publish how it judges speed. Among unlike GPUs, size is the best sign.
        if order.is_some_and(|order| order == FASTEST_FIRST) {
            let size_of_model = |gpu: &Gpu| {
                node.iter().filter(|it| it.name == gpu.name).map(|it| it.total_bytes).max()
            };
            gpus.sort_by_key(|(_, gpu)| std::cmp::Reverse(size_of_model(gpu)));
        }
        gpus.into_iter().map(|(index, _)| index).collect()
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
        let mut visible = self.visible(node);
        if visible.len() == listed.len() {
            renumber(visible.iter_mut().collect(), listed);
        }
        let mut gpus: BTreeMap<u8, GpuIndex> = ordinals
            .iter()
            .filter_map(|&ordinal| Some((ordinal, *visible.get(usize::from(ordinal))?)))
            .collect();
        if gpus.len() == listed.len() {
            renumber(gpus.values_mut().collect(), listed);
        }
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

/// A cgroup hides GPUs, and the rest are numbered from 0 in their old order. So an index that the
/// driver also lists may still mean another GPU.
fn renumber(mut assumed: Vec<&mut GpuIndex>, listed: &BTreeSet<GpuIndex>) {
    assumed.sort();
    if assumed.iter().zip(listed).all(|(assumed, listed)| **assumed <= *listed) {
        assumed.into_iter().zip(listed).for_each(|(assumed, &listed)| *assumed = listed);
    }
}

/// An entry is an index into `gpus`, or the start of the UUID of exactly one of them or of their
/// MIG instances.
fn select(entry: &str, gpus: &[GpuIndex], node: &[Gpu]) -> Option<GpuIndex> {
    if let Ok(index) = entry.parse::<usize>() {
        return gpus.get(index).copied();
    }
    let prefix = entry.to_ascii_lowercase();
    let known = gpus.iter().filter_map(|&index| node.get(usize::from(index)));
    let instances = known.flat_map(|gpu| gpu.mig_instances(node));
    let mut matches = gpus.iter().copied().chain(instances).filter(|&index| {
        let uuid = node.get(usize::from(index)).and_then(|gpu| gpu.uuid.as_deref());
        (prefix.starts_with("gpu-") || prefix.starts_with("mig-"))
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
    fn a_cgroup_renumbers_the_gpus_that_it_allows_in_their_order() {
        for (list, ordinals, listed, expected) in [
            ("0,1", &[0, 1][..], &[1, 2][..], &[1, 2][..]),
            ("1,0", &[0, 1], &[1, 2], &[2, 1]),
            ("0,1", &[1], &[1, 2], &[2]),
            ("0,1,2", &[0, 1], &[1, 3], &[1, 3]),
            ("0,1,2", &[0, 1, 2], &[0, 2, 3], &[0, 2, 3]),
            ("GPU-bb,GPU-aa22", &[0, 1], &[1, 2], &[2, 1]),
        ] {
            let (ordinals, listed) =
                (ordinals.iter().copied().collect(), listed.iter().copied().collect());
            let visibility = with(Vendor::Nvidia, &[(CUDA, list)]);
            let gpus = visibility.resolve(&node(Vendor::Nvidia), &ordinals, &listed);
            assert_eq!(Vec::from_iter(gpus.into_values()), expected, "{list}");
        }
    }

    #[test]
    fn unlike_gpus_are_in_pci_order_only_on_request() {
        let mut node = node(Vendor::Nvidia);
        let models = [("T400", 4), ("A100", 79), ("A100", 80), ("T400", 4)];
        for (gpu, (name, size)) in node.iter_mut().zip(models) {
            (gpu.name, gpu.total_bytes) = (Some(name.into()), Some(size));
        }
        let visible = |order| with(Vendor::Nvidia, &[(DEVICE_ORDER, order)]).visible(&node);
        assert_eq!(visible(FASTEST_FIRST), [1, 2, 0, 3]);
        assert_eq!(visible("PCI_BUS_ID"), [0, 1, 2, 3]);
    }

    #[test]
    fn a_mig_instance_is_chosen_by_uuid_or_as_the_only_one_of_its_gpu() {
        let mut node = node(Vendor::Nvidia);
        for (parent, uuid) in [(1, "MIG-01"), (1, "MIG-02"), (2, "MIG-03")] {
            node.push(Gpu { uuid: Some(uuid.into()), ..node[parent].clone() });
        }
        for (list, expected) in [("MIG-02", [5]), ("2", [6]), ("1", [1]), ("3,4", [3])] {
            assert_eq!(with(Vendor::Nvidia, &[(CUDA, list)]).visible(&node), expected, "{list}");
        }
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
