//! AMD's counters: files that the amdgpu driver and its compute interface, KFD, keep in sysfs.

use std::fs;
use std::path::{Path, PathBuf};

use super::counters::{Counters, UsageByPid};
use crate::model::{Gpu, GpuMemory, Vendor, total};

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
    /// For one partition of a GPU, its share of the memory.
    partition_bytes: Option<u64>,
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
                let render_minor = read_property(&node, "drm_render_minor")?.try_into().ok()?;
                let device = classes.join(format!("drm/renderD{render_minor}/device"));
                let banks = numbered_entries(&node.join("mem_banks")).into_iter();
                let sizes = banks.filter_map(|(_, bank)| read_property(&bank, "size_in_bytes"));
                let partition_bytes =
                    sizes.reduce(u64::saturating_add).filter(|_| is_partition(&device));
                Some(AmdGpu { kfd_id, render_minor, device, partition_bytes })
            })
            .collect();
        Ok(Self { processes: kfd.join("proc"), gpus })
    }

    fn list(&self, gpu: &AmdGpu) -> Result<UsageByPid, String> {
        if !self.processes.is_dir() {
            return Err(format!("{} is missing", self.processes.display()));
        }
        // Every process has a file for every GPU, whether or not it uses it.
        let name = format!("vram_{}", gpu.kfd_id);
        let usage = |(pid, dir): (u32, PathBuf)| {
            Some((pid, Some(read_number(&dir.join(&name)).filter(|&bytes| bytes > 0)?)))
        };
        Ok(numbered_entries(&self.processes).into_iter().filter_map(usage).collect())
    }
}

impl AmdGpu {
    fn total_bytes(&self) -> Option<u64> {
        self.partition_bytes.or_else(|| read_number(&self.device.join("mem_info_vram_total")))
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
                .and_then(|link| Some(link.file_name()?.to_str()?.to_owned()))
                .filter(|name| name.contains(':')),
            minor: Some(gpu.render_minor),
            total_bytes: gpu.total_bytes(),
        };
        self.gpus.iter().map(describe).collect()
    }

    fn version(&self) -> Option<String> {
        read_text(Path::new("/sys/module/amdgpu/version"))
            .map(|version| format!("amdgpu {version}"))
    }

    fn memory(&self, index: usize) -> GpuMemory {
        let gpu = &self.gpus[index];
        let used = match gpu.partition_bytes {
            // Only an ioctl gives more, and that would make memprof one of the GPU's processes.
            Some(_) => self.list(gpu).ok().map(|list| total(list.into_values().flatten())),
            None => read_number(&gpu.device.join("mem_info_vram_used")),
        };
        let free = gpu.total_bytes().zip(used).map(|(total, used)| total.saturating_sub(used));
        GpuMemory { used, free, reserved: None }
    }

    fn usage_by_pid(&mut self, index: usize) -> Result<UsageByPid, String> {
        self.list(&self.gpus[index])
    }
}

/// The first partition has the PCI device, whose counters are the whole GPU's. The others have an
/// `amdgpu_xcp` device, with none.
fn is_partition(device: &Path) -> bool {
    read_text(&device.join("current_compute_partition")).is_some_and(|mode| mode != "SPX")
        || !device.join("mem_info_vram_total").exists()
}

/// A number in the `properties` file of one of KFD's directories.
fn read_property(dir: &Path, name: &str) -> Option<u64> {
    let properties = read_text(&dir.join("properties"))?;
    let mut pairs = properties.lines().filter_map(|line| line.split_once(' '));
    pairs.find(|&(key, _)| key == name)?.1.trim().parse().ok()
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

    fn sysfs(files: &[(&str, &str)]) -> tempfile::TempDir {
        let classes = tempfile::tempdir().unwrap();
        for (path, contents) in files {
            let path = classes.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        }
        classes
    }

    #[test]
    fn each_partition_has_its_own_total_and_what_its_processes_use() {
        let classes = sysfs(&[
            ("kfd/kfd/topology/nodes/2/gpu_id", "55\n"),
            ("kfd/kfd/topology/nodes/2/properties", "drm_render_minor 128\n"),
            ("kfd/kfd/topology/nodes/2/mem_banks/0/properties", "heap_type 1\nsize_in_bytes 500\n"),
            ("drm/renderD128/device/current_compute_partition", "DPX\n"),
            ("drm/renderD128/device/mem_info_vram_total", "1000\n"),
            ("drm/renderD128/device/mem_info_vram_used", "460\n"),
            ("kfd/kfd/topology/nodes/3/gpu_id", "56\n"),
            ("kfd/kfd/topology/nodes/3/properties", "drm_render_minor 129\n"),
            ("kfd/kfd/topology/nodes/3/mem_banks/0/properties", "heap_type 1\nsize_in_bytes 500\n"),
            ("kfd/kfd/proc/41/vram_55", "10\n"),
            ("kfd/kfd/proc/41/vram_56", "400\n"),
            ("kfd/kfd/proc/42/vram_56", "50\n"),
        ]);
        let amd = Amd::open(classes.path()).unwrap();

        assert!(amd.gpus().iter().map(|gpu| gpu.total_bytes).eq([Some(500); 2]));
        let memory = [0, 1].map(|index| (amd.memory(index).used, amd.memory(index).free));
        assert_eq!(memory, [(Some(10), Some(490)), (Some(450), Some(50))]);
    }

    #[test]
    fn reads_gpus_in_kfd_order_and_leaves_the_missing_unknown() {
        let classes = sysfs(&[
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
        ]);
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
