use std::path::Path;

use proptest::prelude::*;

use super::*;
use crate::ledger::Ledger;
use crate::model::arbitrary;

proptest! {
    #![proptest_config(crate::seeded(128))]

    /// A recording may hold anything, and events may be missing from any.
    #[test]
    fn any_events_give_a_summary_in_which_every_null_has_a_reason(events in arbitrary::events(300)) {
        let ledger = Ledger::from_iter(&events);
        let summary = Summary::of(Some(Path::new("x")), &ledger, Detail { blocks: true, timeline_points: Some(7), ..Detail::default() });

        for device in summary.processes.iter().flat_map(|process| &process.devices) {
            for (name, last, peak) in [
                ("allocated", device.allocated_bytes, device.peak_allocated_bytes),
                ("reserved", device.reserved_bytes, device.peak_reserved_bytes),
                ("used", device.used_bytes, device.peak_used_bytes),
            ] {
                prop_assert!(last <= peak);
                prop_assert_eq!(last.is_none(), device.unknown.contains_key(name));
            }
        }
        prop_assert!(crate::view::report(&summary).to_string().starts_with("x\n"));
    }
}
