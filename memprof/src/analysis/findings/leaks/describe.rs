//! Words a leak's finding.

use super::advice::{advice, explanation};
use super::leak::Leak;
use super::surviving::Surviving;
use crate::analysis::device_name::DeviceName;
use crate::analysis::device_view::DeviceView;
use crate::analysis::findings::finding::{Finding, Kind, Severity, frame};
use crate::analysis::findings::growth_rate::{GrowthRate, MIN_WARNING_BYTES};
use crate::analysis::holder_name::holder_name;
use crate::model::words::size;
use crate::model::{KeptBy, total};

const MAX_OTHER_SITES: usize = 3;
/// A line with less than the leak divided by this goes unnamed.
const MIN_NAMED_DIVISOR: u64 = 100;

impl Leak<'_> {
    /// `all_bytes` is the growth of all the device's leaks together.
    pub fn describe(&self, view: &DeviceView, all_bytes: u64) -> Finding {
        let (first, pool) = (self.first(), &view.account.pool);
        let is_pinned = view.name == DeviceName::Cpu && !first.is_tensor(view);
        let pace = self.bytes_per_turn();
        let per_second = first.growth.bytes_per_second() * pace / first.bytes_per_turn();
        let rate = GrowthRate { per_turn: Some((pace, first.unit)), per_second };
        let held = total(self.lines.iter().map(Surviving::held));
        let name = self.holder.map(|it| holder_name(it.group()));
        let is_native = self.kept_by() == Some(KeptBy::NativeCode);
        let subject = match (&name, &first.site.owner) {
            (Some(name), _) if self.is_kv_cache(view) => format!("The KV cache `{name}` gains"),
            (None, _) if self.is_kv_cache(view) => "A KV cache gains".into(),
            (Some(_), _) if is_native => "Native code keeps".into(),
            (Some(name), _) if self.kept_by() == Some(KeptBy::Cycle) => {
                let links = name.rsplit(": ").next().unwrap_or(name);
                format!("A reference cycle through `{links}` keeps")
            }
            (Some(name), _) => format!("`{name}` gains"),
            (None, Some(owner)) if !first.is_tensor(view) && !is_pinned && pool.is_known() => {
                format!("Through {}, this line keeps", owner.name())
            }
            _ => "This line keeps".into(),
        };
        let what = if is_pinned { " of pinned host memory" } else { "" };
        let summary = format!(
            "{subject} {}, and has accumulated {}{what}.{}",
            rate.describe(view),
            size(held),
            explanation(self, view).map(|it| format!(" {it}")).unwrap_or_default()
        );
        let advice = match first.is_tensor(view) {
            true => advice(self, view),
            false if is_pinned => {
                "Reuse a few pinned buffers, and drop the references to the rest.".into()
            }
            false => {
                "Free each allocation once it has been used, or allocate once and reuse it.".into()
            }
        };
        let kind = if is_pinned { Kind::HostMemoryGrowth } else { Kind::LeakSuspected };
        let mut finding = Finding::new(kind, Severity::Info, view, self.bytes)
            .with_site(view.ledger, Some(first.site))
            .with_text(summary, advice)
            .with_holder(name)
            .with_evidence("held_bytes", held);
        let others = self.other_sites(view);
        if !others.is_empty() {
            finding = finding.with_evidence("other_sites", others);
        }
        let mut finding = rate.forecast(finding, view, all_bytes as f64 / self.bytes as f64);
        if first.was_freed && !view.has_run_out() {
            let ended = if view.ledger.is_imported() { "history" } else { "job" };
            finding.summary += &format!(" It was freed only as the {ended} ended.");
        }
        // A ring shows the last few turns of what has long been piling up.
        if view.ledger.is_imported() && held >= MIN_WARNING_BYTES {
            finding.severity = finding.severity.max(Severity::Warning);
        }
        let is_reconciled = first.is_tensor(view) && pool.totals_source().is_reconciled();
        if view.ledger.lost_events() > 0 && !is_reconciled {
            finding.severity = Severity::Info;
            finding.summary += " Events were lost, though, and a lost free looks like a leak.";
        }
        finding
    }

    fn other_sites(&self, view: &DeviceView) -> Vec<String> {
        let is_notable = |it: &&Surviving| it.growth.bytes >= self.bytes / MIN_NAMED_DIVISOR;
        let mut all = Vec::new();
        for line in self.lines.iter().filter(is_notable) {
            let location = frame(view.ledger, line.site.frame).map(|it| it.location());
            all.extend(location.filter(|it| !all.contains(it)));
        }
        all.into_iter().skip(1).take(MAX_OTHER_SITES).collect()
    }
}
