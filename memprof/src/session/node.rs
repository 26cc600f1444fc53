//! One look at this node: its devices, their processes, and which levels work.

use anyhow::{Result, bail};

use crate::analysis::{DeviceName, NodeInfo};
use crate::capture;
use crate::host::Gpus;
use crate::ledger::Ledger;
use crate::model::Event;

/// With `redact_commands`, commands have no arguments.
pub fn describe(redact_commands: bool) -> NodeInfo {
    let probes = capture::check_probes();
    let lacks_return_probes = probes.is_ok() && !capture::return_probes_are_safe();
    let (mut events, gpus) = capture::snapshot(&[], true);
    if redact_commands {
        events = events.into_iter().map(Event::redacted).collect();
    }
    let mut node = NodeInfo::new(gpus.read_node(), &Ledger::from_iter(&events), &probes);
    if probes.is_err() && capture::HAS_LIBRARY {
        node.notes.push("`memprof run` needs no probes to trace PyTorch at level tensor.".into());
    }
    if lacks_return_probes {
        node.notes.push(
            "This kernel's return probes can kill a process under seccomp, so memprof does without them and may skip \
             some CUDA or HIP functions. Linux 6.12.14, 6.13.3 and later have the fix."
                .into(),
        );
    }
    node
}

/// Keeps only the device that the user named.
pub fn select_device(node: &mut NodeInfo, wanted: &str) -> Result<DeviceName> {
    let names: Vec<_> = node.devices.iter().map(|device| device.device.to_string()).collect();
    node.devices.retain(|it| is_named(it.device, it.uuid.as_deref(), wanted));
    match node.devices.first() {
        Some(device) => Ok(device.device),
        None => bail!("there is no device '{wanted}'. This node has {}", names.join(", ")),
    }
}

/// gpu-memory-profiler defaults to the first GPU. On a node with none, that means the host.
pub fn device_or_host(device: Option<&str>) -> Option<&str> {
    let is_first = device.is_none_or(|it| ["0", "/gpu:0", "gpu:0"].contains(&&*it.to_lowercase()));
    if is_first && Gpus::discover().list.is_empty() { Some("cpu") } else { device }
}

fn is_named(device: DeviceName, uuid: Option<&str>, wanted: &str) -> bool {
    let (name, wanted) = (device.to_string(), wanted.to_ascii_lowercase());
    let uuid = uuid.unwrap_or_default().to_ascii_lowercase();
    // PyTorch and TensorFlow have spellings of their own.
    let wanted = wanted
        .trim_start_matches('/')
        .trim_start_matches("device:")
        .replace("cuda:", "gpu:")
        .replace("cpu:0", "cpu");
    name == wanted
        || name.strip_prefix("gpu:") == Some(wanted.as_str())
        || (["gpu-", "mig-"].iter().any(|it| wanted.starts_with(it)) && uuid.starts_with(&wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_known_by_each_frameworks_spelling() {
        let is_gpu_1 = |wanted| is_named(DeviceName::Gpu(1), Some("GPU-ab12cd"), wanted);
        for wanted in ["1", "gpu:1", "cuda:1", "/GPU:1", "/device:GPU:1", "GPU-AB12"] {
            assert!(is_gpu_1(wanted), "{wanted}");
        }
        for wanted in ["0", "11", "cuda:10", "cpu", "GPU-ff", ""] {
            assert!(!is_gpu_1(wanted), "{wanted}");
        }
        assert!(is_named(DeviceName::Cpu, None, "/CPU:0"));
    }
}
