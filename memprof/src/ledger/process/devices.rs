//! Maps a process's device ordinals to the node's GPUs.

use std::collections::{BTreeMap, BTreeSet};

use super::state::Process;
use crate::model::{Device, Gpu, GpuIndex, Vendor, Visibility};

impl Process {
    /// The node's GPU for each ordinal in use, where that can be determined.
    pub fn gpus(&self, node: &[Gpu]) -> BTreeMap<u8, GpuIndex> {
        let ordinal =
            |device: &Device| if let Device::Gpu(ordinal) = *device { Some(ordinal) } else { None };
        let ordinals = self.accounts().keys().filter_map(ordinal).collect();
        self.visibility(node).resolve(node, &ordinals, &self.charged_gpus())
    }

    /// Resolves an unknown GPU to the only one that the process sees, or the only one that charges
    /// it.
    pub(super) fn resolve_device(&self, device: Device, node: &[Gpu]) -> Device {
        if device != Device::UnknownGpu {
            return device;
        }
        let visible = self.visibility(node).visible(node);
        let charged = self.charged_gpus();
        match (charged.first(), charged.len(), visible.len()) {
            (_, _, 1) => Device::Gpu(0),
            (Some(gpu), 1, _) => {
                let known = self
                    .gpus(node)
                    .into_iter()
                    .find(|(_, known)| known == gpu)
                    .map(|(ordinal, _)| ordinal);
                let expected = visible.iter().position(|visible| visible == gpu).unwrap_or(0) as u8;
                Device::Gpu(known.unwrap_or(expected))
            }
            _ => device,
        }
    }

    fn visibility(&self, node: &[Gpu]) -> Visibility {
        let vendor = node.first().map_or(Vendor::Nvidia, |gpu| gpu.vendor);
        self.visibility.clone().unwrap_or_else(|| Visibility::unrestricted(vendor))
    }

    fn charged_gpus(&self) -> BTreeSet<GpuIndex> {
        self.usage.gpus.keys().copied().collect()
    }
}
