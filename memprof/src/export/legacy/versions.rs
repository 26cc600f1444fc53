//! The versions of Python and the frameworks, which gpu-memory-profiler reports.

use std::fmt::{self, Display};

use serde::Deserialize;

/// A field is `None` if that software is not installed.
#[derive(Debug, Default, Deserialize)]
pub(crate) struct InstalledVersions {
    pub python: Option<String>,
    pub torch: Option<FrameworkVersion>,
    pub tensorflow: Option<FrameworkVersion>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct FrameworkVersion {
    pub version: String,
    /// What the framework was built for, such as `CUDA 12.4` or `CPU`.
    pub build: String,
}

impl Display for InstalledVersions {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Some(python) = &self.python else { return writeln!(out, "Python Version: not found") };
        writeln!(out, "Python Version: {python}")?;
        for (name, framework) in [("PyTorch", &self.torch), ("TensorFlow", &self.tensorflow)] {
            match framework {
                Some(it) => writeln!(out, "{name} Version: {} ({} build)", it.version, it.build)?,
                None => writeln!(out, "{name} Version: not installed")?,
            }
        }
        Ok(())
    }
}
