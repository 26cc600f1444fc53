//! The former way to build a [`NodeInfo`].

use crate::analysis::NodeInfo;
use crate::host::Gpus;
use crate::ledger::Ledger;

impl NodeInfo {
    #[deprecated = "use `NodeInfo::new` with `Gpus::read_node`"]
    pub fn gather(gpus: Gpus, now: &Ledger, probes: &anyhow::Result<()>) -> Self {
        Self::new(gpus.read_node(), now, probes)
    }
}
