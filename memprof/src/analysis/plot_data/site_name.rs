//! A call site's label in a plot.

use crate::ledger::{AllocationSite, Ledger};

pub(in crate::analysis) fn site_name(ledger: &Ledger, site: Option<&AllocationSite>) -> String {
    match site {
        Some(site) if site.is_before_tracing => "allocated before tracing".into(),
        _ => site
            .and_then(|site| ledger.stacks.frame(site.frame?))
            .map_or("(no stack)".into(), |it| it.location()),
    }
}
