use proptest::prelude::*;

use crate::analysis::whatif::allocator::Settings;
use crate::testing::MIB;

fn parse(conf: &str) -> Settings {
    conf.parse().unwrap()
}

#[test]
fn spaces_a_trailing_comma_and_keys_for_other_pools_change_nothing() {
    let conf = " expandable_segments : True,\tpinned_num_register_threads:8, backend:native,";
    assert_eq!(parse(conf), parse("expandable_segments:True"));
    assert_ne!(parse(conf), parse(""));
}

#[test]
fn a_list_of_divisions_gives_each_interval_its_own() {
    let settings = parse("roundup_power2_divisions:[4:8,16:2,>:4],max_split_size_mb:64");
    let divisions = [0, 7, 8, 16, 32, 1 << 20].map(|it| settings.divisions(it * MIB));
    assert_eq!((divisions, settings.max_split_size), ([8, 8, 0, 2, 4, 4], Some(64 * MIB)));
}

#[test]
fn a_second_parse_keeps_expandable_segments_and_resets_the_split_size() {
    let first = parse("expandable_segments:True,max_split_size_mb:64");
    assert_eq!(first.updated("").unwrap(), parse("expandable_segments:True"));
}

#[test]
fn an_error_names_the_key_and_what_it_needs() {
    for (conf, part) in [
        ("expandable_segments=True", "is not key:value"),
        ("expandable_segments:true", "must be True or False, not `true`"),
        ("expandable_segment:True", "`expandable_segment` is not a setting"),
        ("max_split_size_mb:10", "max_split_size_mb must be at least 20"),
        ("max_split_size_mb:1GB", "a whole number"),
        ("garbage_collection_threshold:80", "from 0 to 1"),
        ("roundup_power2_divisions:3", "powers of two"),
        ("roundup_power2_divisions:[4:2", "a list such as"),
        ("backend:cudaMallocAsync", "only backend:native"),
    ] {
        let error = conf.parse::<Settings>().unwrap_err().to_string();
        assert!(error.contains(part), "{conf}: {error}");
    }
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn whatever_parses_gives_the_same_when_it_is_repeated(
        conf in "((max_split_size_mb|roundup_power2_divisions|large_segment_size_mb|é):?(\\[([0-9>]{1,2}:[0-9],?){0,3}\\]?|[0-9]{0,21}),?){0,3}",
    ) {
        if let Ok(settings) = conf.parse::<Settings>() {
            let twice = format!("{0},{0}", conf.trim_end_matches(','));
            prop_assert!(conf.is_empty() || parse(&twice) == settings);
        }
    }
}
