//! How a process's PyTorch allocator is set up.

use std::collections::BTreeMap;

use crate::model::{Device, Extension};

/// A job may switch a setting at every step.
const MAX_CHANGES: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct AllocatorConfig {
    pub version: Option<String>,
    /// The settings from the environment: empty if there are none, and `None` if they are unknown.
    pub initial: Option<String>,
    /// The settings that the job has passed since, oldest first. One that recurs keeps its last place.
    pub changes: Vec<String>,
    /// The most that each pool may reserve, by the process's own device ordinals.
    pub limits: BTreeMap<Device, u64>,
}

impl AllocatorConfig {
    pub(super) fn apply(&mut self, extension: Extension) {
        match extension {
            Extension::TorchVersion(version) => self.version = Some(version),
            // A collector that takes over knows only the environment, so the first report is the best.
            Extension::AllocatorSettings { conf, at_run_time: false } => {
                self.initial.get_or_insert(conf);
            }
            Extension::AllocatorSettings { conf, at_run_time: true } => {
                self.changes.retain(|earlier| *earlier != conf);
                if self.changes.len() == MAX_CHANGES {
                    self.changes.remove(0);
                }
                self.changes.push(conf);
            }
            Extension::MemoryLimit { device, bytes: Extension::NO_LIMIT } => {
                self.limits.remove(&device);
            }
            Extension::MemoryLimit { device, bytes } => drop(self.limits.insert(device, bytes)),
            _ => {}
        }
    }

    /// The settings that were parsed last, which is what PyTorch itself reports.
    pub fn last_conf(&self) -> Option<&str> {
        self.changes.last().or(self.initial.as_ref()).map(String::as_str)
    }

    pub(super) fn checkpoint(&self) -> impl Iterator<Item = Extension> {
        let settings = |at_run_time| {
            move |conf: &String| Extension::AllocatorSettings { conf: conf.clone(), at_run_time }
        };
        let limit = |(&device, &bytes)| Extension::MemoryLimit { device, bytes };
        (self.version.clone().map(Extension::TorchVersion).into_iter())
            .chain(self.initial.iter().map(settings(false)))
            .chain(self.changes.iter().map(settings(true)))
            .chain(self.limits.iter().map(limit))
    }
}
