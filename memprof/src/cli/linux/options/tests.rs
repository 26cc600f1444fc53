use std::time::Duration;

use clap::Parser;
use nix::sys::signal::Signal;

use super::*;
use crate::session::{FlightRecorderConfig, PipelineConfig, ProbeConfig};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    probes: ProbeOptions,
    #[command(flatten)]
    pipeline: PipelineOptions,
}

fn flags(text: &str) -> Flags {
    Flags::try_parse_from(["memprof"].into_iter().chain(text.split_whitespace())).unwrap()
}

#[test]
fn the_flags_have_the_engines_defaults() {
    assert_eq!(flags("").probes.config(), ProbeConfig::default());
    assert_eq!(flags("").pipeline.config().unwrap(), PipelineConfig::default());
    assert_eq!(
        flags("--oom-flight-recorder").pipeline.config().unwrap().flight_recorder,
        Some(FlightRecorderConfig::default())
    );
}

#[test]
fn one_threshold_moves_the_other_out_of_its_way() {
    let thresholds = |text| {
        let thresholds = flags(text).pipeline.config().ok()?.alerts.thresholds;
        Some((thresholds.warning, thresholds.critical))
    };
    assert_eq!(thresholds("--warning-threshold 62.5%"), Some((625, 950)));
    assert_eq!(thresholds("--warning-threshold 99"), Some((990, 990)));
    assert_eq!(thresholds("--critical-threshold 50"), Some((500, 500)));
    assert_eq!(thresholds("--warning-threshold 90 --critical-threshold 80"), None);
}

#[test]
fn a_time_is_in_seconds_or_has_a_unit() {
    assert_eq!(parse::duration("0.25"), Ok(Duration::from_millis(250)));
    assert_eq!(parse::duration("10m"), Ok(Duration::from_secs(600)));
    assert_eq!(parse::duration_or_zero("0"), Ok(Duration::ZERO));
    for text in ["0", "-1", "nan", "inf", "1e300", "soon", ""] {
        assert!(parse::duration(text).is_err(), "{text}");
    }
    assert!(parse::interval("10ms").is_ok() && parse::interval("9ms").is_err());
}

#[test]
fn sizes_keep_their_units_apart() {
    assert_eq!(
        ["1.5", "1GB", "1GiB"].map(parse::mebibytes),
        [3 << 19, 1_000_000_000, 1 << 30].map(Ok)
    );
    assert!(parse::mebibytes("-1").is_err());
    assert_eq!(parse::ring_size("5MiB"), Ok(8 << 20));
    assert!(parse::ring_size("2GiB").is_err());
}

#[test]
fn signals_and_addresses_have_short_forms() {
    assert_eq!(["usr1", "SIGUSR1", "10"].map(parse::signal), [Ok(Signal::SIGUSR1); 3]);
    let addresses = ["80", ":80", "0.0.0.0:80"].map(|it| parse::address(it).unwrap().to_string());
    assert_eq!(addresses, ["127.0.0.1:80", "127.0.0.1:80", "0.0.0.0:80"]);
}
