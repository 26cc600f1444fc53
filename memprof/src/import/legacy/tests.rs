use std::fs;

use proptest::prelude::*;

use super::*;
use crate::analysis::{Detail, Summary};
use crate::import::{is_text, read};
use crate::ledger::Ledger;
use crate::model::{EventKind, Polled};

fn allocated(text: &[u8]) -> Result<Vec<u64>> {
    let events = from_bytes(Path::new("/nowhere/x"), text)?.concat();
    let value = |event: Event| {
        if let EventKind::Polled(Polled::Bytes { allocated, .. }) = event.kind {
            Some(allocated.current)
        } else {
            None
        }
    };
    Ok(events.into_iter().filter_map(value).collect())
}

#[test]
fn what_cannot_be_read_exactly_is_refused_with_its_cause() {
    for (row, cause) in [
        ("1;3,69099E+09", "'3,69099E+09' has been rounded"),
        ("1;0,369098751E+10", "has been rounded"),
        ("1,79818E+09;5", "'1,79818E+09' has been rounded"),
        ("1;9007199254740993,5", "not a whole number"),
        ("1;512.000", "thousands"),
        ("1;1,024", "'1,024' is not a whole number. Save it without thousands separators"),
        ("1;about 5", "'about 5' is not a number"),
        ("1;-5", "out of range"),
        ("17.981.756.241.751.200;5", "spreadsheet"),
        ("1", "line 2 has 1 cells"),
        ("", "it holds no data. Record again while the job runs"),
    ] {
        let error =
            allocated(format!("timestamp;allocated_memory\n{row}\n").as_bytes()).unwrap_err();
        assert!(format!("{error:#}").contains(cause), "{row}: {error:#}");
    }
    assert!(allocated("[".repeat(100_000).as_bytes()).unwrap_err().to_string().contains("nested"));
}

#[test]
fn processes_are_added_up_only_if_their_rows_overlap() {
    let share_in_use = |second_starts: u64| {
        let rows = [(7, 0), (8, second_starts)].map(|(pid, start)| {
            (start..start + 10).map(|it| format!("{it},{pid},3000,3000,8000\n")).collect::<String>()
        });
        let header =
            "timestamp,pid,allocator_allocated_bytes,allocator_reserved_bytes,device_total_bytes\n";
        let text = format!("{header}{}", rows.concat());
        let mut ledger = Ledger::default();
        let events = from_bytes(Path::new("/nowhere/x"), text.as_bytes()).unwrap().concat();
        events.iter().for_each(|event| ledger.apply(event));
        Summary::of(None, &ledger, Detail::default()).recordings[0].peak_share_in_use
    };
    assert_eq!([share_in_use(5), share_in_use(20)], [Some(0.75), Some(0.375)]);
}

#[test]
fn a_row_of_totals_is_not_a_sample() {
    let table = "schema_version,timestamp_ns,allocator_allocated_bytes\n2,10,5\n2,20,6\n";
    assert_eq!(allocated(table.as_bytes()).unwrap(), [5, 6]);
    let error = allocated(format!("{table}Total,30,11\n").as_bytes()).unwrap_err();
    assert!(format!("{error:#}").contains("row 3: schema_version: 'Total'"), "{error:#}");
}

#[test]
fn a_number_given_as_text_is_read_to_the_byte() {
    let row = |number| format!("timestamp;allocated_memory\n1;{number}\n");
    let lists = |number| format!(r#"{{"timestamps": [1], "allocated": ["{number}"]}}"#);
    for layout in [row, lists] {
        for (number, expected) in [
            ("300000000000000009", 300_000_000_000_000_009),
            ("3.00000000000000009e17", 300_000_000_000_000_009),
            ("3,690987520E+09", 3_690_987_520),
            ("409600e-2", 4096),
            ("0.00E+00", 0),
        ] {
            assert_eq!(allocated(layout(number).as_bytes()).unwrap(), [expected], "{number}");
        }
        let error = allocated(layout("3.69098751E+09").as_bytes()).unwrap_err();
        assert!(format!("{error:#}").contains("has been rounded"), "{error:#}");
    }
}

const CSV: &str = "timestamp,operation,allocated_memory\n1.5,café,4096\n";

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(unit).collect()
}

fn latin1(text: &str) -> Vec<u8> {
    text.chars().map(|letter| u8::try_from(letter).unwrap()).collect()
}

fn is_text_file(bytes: &[u8]) -> bool {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    is_text(file.path())
}

#[test]
fn utf8_utf16_and_latin1_files_are_text_and_give_the_same_samples() {
    let with_bom = format!("\u{feff}{CSV}").into_bytes();
    let [little, big] = [u16::to_le_bytes, u16::to_be_bytes].map(|unit| utf16(CSV, unit));
    for bytes in [CSV.into(), with_bom, little, big, latin1(CSV)] {
        assert!(is_text_file(&bytes));
        assert_eq!(allocated(&bytes).unwrap(), [4096]);
    }
}

#[test]
fn a_recording_is_not_text_even_with_a_damaged_header() {
    let intact = include_bytes!("../../../tests/format-1.memprof");
    for start in [&b""[..], b"garbage garbage garbage", b"\xff\xfe", b"\xfe\xff"] {
        assert!(!is_text_file(&[start, &intact[start.len()..]].concat()), "{start:?}");
    }
    assert!(!is_text_file(&intact[..20]));
    assert!(!is_text_file(b""));
}

#[test]
fn a_bundles_side_file_may_be_missing_or_in_a_code_page() {
    let dir = tempfile::tempdir().unwrap();
    let timeline = dir.path().join("telemetry_timeline.json");
    fs::write(&timeline, r#"{"timestamps": [1.5], "allocated": [4096]}"#).unwrap();
    let ooms = || {
        read(&timeline).map(|it| it[0].iter().filter(|event| event.kind.is_out_of_memory()).count())
    };
    assert_eq!(ooms().unwrap(), 0);

    let (path, summary) =
        (dir.path().join("diagnostic_summary.json"), r#"{"num_ooms": 1, "é": 0}"#);
    fs::write(&path, summary).unwrap();
    assert_eq!(ooms().unwrap(), 1);
    fs::write(&path, latin1(summary)).unwrap();
    assert_eq!(ooms().unwrap(), 1);
}

#[test]
fn broken_json_is_told_from_deep_nesting() {
    let error = |text: String| allocated(text.as_bytes()).unwrap_err().to_string();
    let too_deep = "it is nested more than 32 deep, which is the limit";
    for depth in [40, 200] {
        assert_eq!(error("[\n".repeat(depth) + &"]".repeat(depth)), too_deep);
    }
    assert_eq!(
        error(format!("[\"\\\"{}\",\n?]", "[".repeat(200))),
        "its JSON is broken at line 2, column 1. Export or copy it again"
    );
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn any_spreadsheets_habits_give_the_same_samples(
        values in prop::collection::btree_set(0..1_u64 << 40, 1..20),
        delimiter in prop::sample::select(&[",", ";", "\t"][..]),
        line_end in prop::sample::select(&["\n", "\r\n", "\r", "\n\n"][..]),
        [has_title, is_upper, has_commas, has_fraction, is_utf16] in any::<[bool; 5]>(),
    ) {
        let cell = |number: String| if has_commas { format!("\"{}\"", number.replace('.', ",")) } else { number };
        let rows = (0..).zip(&values).map(|(index, value)| {
            [cell(format!("1798175624.{index:02}")), "monitor".into(), cell(format!("{value}{}", if has_fraction { ".0" } else { "" }))].join(delimiter)
        });
        let lines = has_title.then(|| "Memory, by time".into()).into_iter().chain([["timestamp", "operation", "allocated_memory"].join(delimiter)]).chain(rows);
        let text = format!("\u{feff}{}", lines.collect::<Vec<_>>().join(line_end));
        let text = if is_upper { text.to_uppercase() } else { text };
        let bytes = if is_utf16 { text.encode_utf16().flat_map(u16::to_le_bytes).collect() } else { text.into_bytes() };
        prop_assert_eq!(allocated(&bytes).unwrap(), Vec::from_iter(values));
    }

    #[test]
    fn a_cut_file_gives_an_error_or_none_of_what_it_lacks(length in 0..150_usize) {
        let text = r#"{"timestamps": [1.5, 2.5, 3.5], "memory_usage": [1.0, 2.0, 3.0], "alerts": []}"#;
        let read = allocated(&text.as_bytes()[..length.min(text.len())]);
        prop_assert_eq!(read.ok(), (length >= text.len()).then(|| vec![1 << 20, 2 << 20, 3 << 20]));
    }
}
