//! AMD's counters: files that the amdgpu driver and its compute interface, KFD, keep in sysfs.

use std::fs;
use std::path::{Path, PathBuf};

use super::counters::{Counters, UsageByPid};
use crate::model::{Gpu, GpuMemory, Vendor};

pub(super) struct Amd {
    /// Holds a directory for each compute process, named by its PID.
    processes: PathBuf,
    /// The GPUs in KFD's order, which is ROCm's.
    gpus: Vec<AmdGpu>,
}

struct AmdGpu {
    kfd_id: u64,
    render_minor: u32,
    device: PathBuf,
}

impl Amd {
    /// `classes` is `/sys/class`.
    pub fn open(classes: &Path) -> Result<Self, String> {
        let kfd = classes.join("kfd/kfd");
        let nodes = kfd.join("topology/nodes");
        if !nodes.is_dir() {
            return Err(format!("{} is missing; it comes with the amdgpu driver", kfd.display()));
        }
        let gpus = numbered_entries(&nodes)
            .into_iter()
            .filter_map(|(_, node)| {
                // CPUs are nodes too, with the id 0.
                let kfd_id = read_number(&node.join("gpu_id")).filter(|&id| id != 0)?;
                let properties = read_text(&node.join("properties"))?;
                let minor =
                    properties.lines().find_map(|line| line.strip_prefix("drm_render_minor "))?;
                let render_minor = minor.trim().parse().ok()?;
                Some(AmdGpu {
                    kfd_id,
                    render_minor,
                    device: classes.join(format!("drm/renderD{render_minor}/device")),
                })
            })
            .collect();
        Ok(Self { processes: kfd.join("proc"), gpus })
    }
}

impl Counters for Amd {
    fn gpus(&self) -> Vec<Gpu> {
        let describe = |gpu: &AmdGpu| Gpu {
            vendor: Vendor::Amd,
            name: read_text(&gpu.device.join("product_name")),
            // As `ROCR_VISIBLE_DEVICES` spells it.
            uuid: read_text(&gpu.device.join("unique_id")).map(|id| format!("GPU-{id}")),
            pci_address: fs::read_link(&gpu.device)
                .ok()
                .and_then(|link| Some(link.file_name()?.to_str()?.to_owned())),
            minor: Some(gpu.render_minor),
            total_bytes: read_number(&gpu.device.join("mem_info_vram_total")),
        };
        self.gpus.iter().map(describe).collect()
    }

    fn version(&self) -> Option<String> {
        read_text(Path::new("/sys/module/amdgpu/version"))
            .map(|version| format!("amdgpu {version}"))
    }

    fn memory(&self, index: usize) -> GpuMemory {
        let read = |name| read_number(&self.gpus[index].device.join(name));
        let used = read("mem_info_vram_used");
        let free =
            read("mem_info_vram_total").zip(used).map(|(total, used)| total.saturating_sub(used));
        GpuMemory { used, free, reserved: None }
    }

    fn usage_by_pid(&mut self, index: usize) -> Result<UsageByPid, String> {
        if !self.processes.is_dir() {
            return Err(format!("{} is missing", self.processes.display()));
        }
        // Every process has a file for every GPU, whether or not it uses it.
        let name = format!("vram_{}", self.gpus[index].kfd_id);
        let usage = |(pid, dir): (u32, PathBuf)| {
            Some((pid, Some(read_number(&dir.join(&name)).filter(|&bytes| bytes > 0)?)))
        };
        Ok(numbered_entries(&self.processes).into_iter().filter_map(usage).collect())
    }
}

/// The entries of `dir` whose names are numbers, in order.
fn numbered_entries(dir: &Path) -> Vec<(u32, PathBuf)> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut found: Vec<_> = entries
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
        .collect();
    found.sort();
    found
}

fn read_text(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}

fn read_number(path: &Path) -> Option<u64> {
    read_text(path)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_gpus_in_kfd_order_and_leaves_the_missing_unknown() {
        let classes = tempfile::tempdir().unwrap();
        for (path, contents) in [
            ("kfd/kfd/topology/nodes/0/gpu_id", "0\n"),
            ("kfd/kfd/topology/nodes/10/gpu_id", "77\n"),
            ("kfd/kfd/topology/nodes/10/properties", "drm_render_minor 128\n"),
            ("kfd/kfd/topology/nodes/2/gpu_id", "55\n"),
            ("kfd/kfd/topology/nodes/2/properties", "simd_count 4\ndrm_render_minor 129\n"),
            ("drm/renderD129/device/mem_info_vram_total", "1000\n"),
            ("drm/renderD129/device/mem_info_vram_used", "300\n"),
            ("drm/renderD129/device/unique_id", "abc\n"),
            ("kfd/kfd/proc/41/vram_55", "200\n"),
            ("kfd/kfd/proc/41/vram_77", "0\n"),
        ] {
            let path = classes.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        }
        let mut amd = Amd::open(classes.path()).unwrap();

        let gpus: Vec<_> =
            amd.gpus().into_iter().map(|gpu| (gpu.minor, gpu.uuid, gpu.total_bytes)).collect();
        assert_eq!(
            gpus,
            [(Some(129), Some("GPU-abc".into()), Some(1000)), (Some(128), None, None)]
        );
        assert_eq!(amd.memory(0), GpuMemory { used: Some(300), free: Some(700), reserved: None });
        assert_eq!(amd.memory(1), GpuMemory::default());
        assert_eq!(amd.usage_by_pid(0), Ok(UsageByPid::from([(41, Some(200))])));
        assert_eq!(amd.usage_by_pid(1), Ok(UsageByPid::new()));
    }
}
