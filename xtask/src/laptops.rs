//! Builds the file commands for macOS and Windows.

use std::path::PathBuf;

use anyhow::{Result, bail};

use crate::workspace;

pub fn directory() -> PathBuf {
    workspace::target().join("laptops")
}

pub fn build() -> Result<()> {
    bail!("memprof does not build for macOS or Windows yet")
}
