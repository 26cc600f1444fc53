//! Parsers for the values of flags. Each error says what a good value looks like.

use std::time::Duration;

use bytesize::ByteSize;
use strum::VariantArray as _;

use crate::analysis::{Increase, Kind, NewKind, Severity, Trigger, whatif};
use crate::model::Nanos;

/// A smaller number is surely one of MiB or GiB, without its unit.
const MIN_CAPACITY: u64 = 1 << 20;
const MAX_CAPACITY: u64 = 1 << 50;
/// A longer time could overflow an `Instant`.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// A percentage, in thousandths.
pub fn thousandths(text: &str) -> Result<u16, &'static str> {
    let percent =
        text.trim_end_matches('%').parse::<f64>().ok().filter(|it| (0.1..=100.0).contains(it));
    percent
        .map(|it| (it * 10.0).round() as u16)
        .ok_or("give a percentage from 0.1 to 100, such as 80")
}

pub fn mebibytes(text: &str) -> Result<u64, &'static str> {
    match text.parse::<f64>() {
        Ok(number @ 0.0..1e12) => Ok((number * f64::from(1 << 20)) as u64),
        Ok(_) => Err("give a number of MiB that is not negative"),
        Err(_) => size(text),
    }
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    text.parse::<ByteSize>()
        .map(|size| size.as_u64())
        .map_err(|_| "give a size, such as 500MiB or 10GiB")
}

/// A GPU's size. Vendors say GB for GiB, and nvidia-smi prints MiB.
pub fn capacity(text: &str) -> Result<u64, &'static str> {
    let binary = text.trim().to_lowercase().replace("ib", "").replace('b', "") + "ib";
    let bytes = size(&binary)
        .or_else(|_| size(text))
        .ok()
        .filter(|it| (MIN_CAPACITY..=MAX_CAPACITY).contains(it));
    bytes.ok_or("give the whole card's size with its unit, such as 24GiB or 81559MiB")
}

pub fn alloc_conf(text: &str) -> Result<String, String> {
    // People paste the whole assignment from a shell.
    let conf =
        text.split_once("ALLOC_CONF=").map_or(text, |it| it.1).trim_matches(['"', '\'', ' ']);
    whatif::check_alloc_conf(conf).map(|()| conf.into()).map_err(|error| error.to_string())
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    parsed
        .filter(|time| !time.is_zero() && *time < MAX_DURATION)
        .ok_or("give a positive time, such as 0.5, 200ms or 10m")
}

/// A time since the start of a recording.
pub fn moment(text: &str) -> Result<Nanos, &'static str> {
    let time = if text.parse() == Ok(0.0) { Ok(Duration::ZERO) } else { duration(text) };
    time.map(|it| it.as_nanos() as Nanos)
        .map_err(|_| "give the seconds since the recording's start, such as 12.5, or 200ms or 10m")
}

/// A value of `--fail-on`.
#[derive(Clone, Copy)]
pub enum FailOn {
    Trigger(Trigger),
    NewKind(NewKind),
}

pub fn trigger(text: &str) -> Result<FailOn, String> {
    let kinds = Kind::VARIANTS.iter().map(|&kind| (kind.name(), Trigger::Kind(kind)));
    let all = kinds.chain(Severity::VARIANTS.iter().map(|&it| (it.name(), Trigger::Severity(it))));
    let newer = NewKind::VARIANTS.iter().map(|&it| (it.into(), FailOn::NewKind(it)));
    let all = newer.chain(all.map(|(name, it)| (name, FailOn::Trigger(it))));
    let found = all.clone().find(|(name, _)| *name == text.replace('-', "_").to_lowercase());
    found
        .map(|it| it.1)
        .ok_or_else(|| format!("give one of {}", all.map(|it| it.0).collect::<Vec<_>>().join(", ")))
}

pub fn increase(text: &str) -> Result<Increase, &'static str> {
    let share =
        |number: &str| number.trim().parse::<f64>().ok().filter(|it| it.is_finite() && *it >= 0.0);
    let parsed = match text.strip_suffix('%') {
        Some(number) => share(number).map(|percent| Increase::Share(percent / 100.0)),
        // A bare number could be either.
        None => {
            size(text).ok().filter(|_| share(text).is_none_or(|it| it == 0.0)).map(Increase::Bytes)
        }
    };
    parsed.ok_or("give a percentage or a size, such as 5% or 200MiB")
}

pub fn inches(text: &str) -> Result<(f64, f64), &'static str> {
    let side = |text: &str| text.trim().parse().ok().filter(|side| (2.0..=100.0).contains(side));
    let size =
        text.split_once(['x', 'X', ',']).and_then(|(width, height)| side(width).zip(side(height)));
    size.ok_or("give a width and a height from 2 to 100 inches, such as 12x8")
}

pub fn points(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|size| (2.0..=72.0).contains(size)).ok_or("give a size from 2 to 72")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_increase_needs_a_percent_sign_or_a_unit() {
        assert!(matches!(increase("25%"), Ok(Increase::Share(0.25))));
        assert!(matches!(increase("1KiB"), Ok(Increase::Bytes(1024))));
        assert!(matches!(increase("0"), Ok(Increase::Bytes(0))));
        assert!(increase("5").is_err() && increase("-5%").is_err());
    }
}
