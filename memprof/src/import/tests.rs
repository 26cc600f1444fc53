use proptest::prelude::*;

use super::*;
use crate::model::{EventKind, Polled};

fn allocated(text: &[u8]) -> Result<Vec<u64>> {
    let events =
        events::of(layouts::read(Path::new("/nowhere/x"), parse(&decode(text))?)?)?.concat();
    let figure = |event: Event| {
        if let EventKind::Polled(Polled::Bytes { allocated, .. }) = event.kind {
            Some(allocated.current)
        } else {
            None
        }
    };
    Ok(events.into_iter().filter_map(figure).collect())
}

#[test]
fn what_cannot_be_read_exactly_is_refused_with_its_cause() {
    for (row, cause) in [
        ("1;3,69099E+09", "rounded"),
        ("1;512.000", "thousands"),
        ("1;1.024", "whole number"),
        ("1;-5", "out of range"),
        ("17.981.756.241.751.200;5", "spreadsheet"),
        ("1", "line 2 has 1 cells"),
        ("", "no data"),
    ] {
        let error =
            allocated(format!("timestamp;allocated_memory\n{row}\n").as_bytes()).unwrap_err();
        assert!(format!("{error:#}").contains(cause), "{row}: {error:#}");
    }
    assert!(allocated("[".repeat(100_000).as_bytes()).unwrap_err().to_string().contains("nested"));
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn any_spreadsheets_habits_give_the_same_samples(
        values in prop::collection::btree_set(0..1_u64 << 40, 1..20),
        delimiter in prop::sample::select(&[",", ";", "\t"][..]),
        line_end in prop::sample::select(&["\n", "\r\n", "\r", "\n\n"][..]),
        [has_title, is_upper, has_commas, has_fraction, is_wide] in any::<[bool; 5]>(),
    ) {
        let cell = |number: String| if has_commas { format!("\"{}\"", number.replace('.', ",")) } else { number };
        let rows = (0..).zip(&values).map(|(index, value)| {
            [cell(format!("1798175624.{index:02}")), "monitor".into(), cell(format!("{value}{}", if has_fraction { ".0" } else { "" }))].join(delimiter)
        });
        let lines = has_title.then(|| "Memory, by time".into()).into_iter().chain([["timestamp", "operation", "allocated_memory"].join(delimiter)]).chain(rows);
        let text = format!("\u{feff}{}", lines.collect::<Vec<_>>().join(line_end));
        let text = if is_upper { text.to_uppercase() } else { text };
        let bytes = if is_wide { text.encode_utf16().flat_map(u16::to_le_bytes).collect() } else { text.into_bytes() };
        prop_assert_eq!(allocated(&bytes).unwrap(), Vec::from_iter(values));
    }

    #[test]
    fn a_cut_file_gives_an_error_or_none_of_what_it_lacks(length in 0..150_usize) {
        let text = r#"{"timestamps": [1.5, 2.5, 3.5], "memory_usage": [1.0, 2.0, 3.0], "alerts": []}"#;
        let read = allocated(&text.as_bytes()[..length.min(text.len())]);
        prop_assert_eq!(read.ok(), (length >= text.len()).then(|| vec![1 << 20, 2 << 20, 3 << 20]));
    }
}
