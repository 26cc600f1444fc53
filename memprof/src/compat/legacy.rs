//! Former names in [`crate::export::legacy`].

use crate::analysis::{DeviceTotals, NodeInfo};
use crate::export::legacy::{FrameworkVersion, InstalledVersions, environment_file};

#[deprecated = "renamed to `TelemetrySample`"]
pub type Moment = crate::export::legacy::TelemetrySample;

/// `versions` has lines such as `Python Version: 3.12.1`.
#[deprecated = "`memprof diagnose` writes this file"]
pub fn environment(node: &NodeInfo, totals: &DeviceTotals, versions: &str) -> serde_json::Value {
    let version = |name: &str| {
        let rest =
            versions.lines().find_map(|it| it.strip_prefix(name)?.strip_prefix(" Version: "))?;
        let number = rest.split(' ').next()?;
        number.starts_with(|c: char| c.is_ascii_digit()).then(|| number.to_owned())
    };
    let framework =
        |name| version(name).map(|version| FrameworkVersion { version, build: String::new() });
    let installed = InstalledVersions {
        python: version("Python"),
        torch: framework("PyTorch"),
        tensorflow: framework("TensorFlow"),
    };
    environment_file(node, totals, (!versions.is_empty()).then_some(&installed))
}
