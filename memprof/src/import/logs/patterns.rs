//! What the readers of PyTorch's messages share.

use regex::Regex;

/// A size as PyTorch prints it. `memory_summary()` once wrote MB for MiB.
pub const SIZE: &str = r"([0-9]{1,12}(?:[.,][0-9]{1,2})? *(?:bytes|[KMGTP]i?B|B))";

/// Compiles a constant pattern, which ignores case, and in which `SIZE` captures a size.
pub fn pattern(text: &str) -> Regex {
    Regex::new(&format!("(?i){}", text.replace("SIZE", SIZE))).expect("the pattern is valid")
}

/// The bytes of a text that [`SIZE`] has matched.
pub fn bytes(size: &str) -> Option<u64> {
    let (number, unit) = size.split_at(size.find(char::is_alphabetic)?);
    let power = "BKMGTP".find(unit.chars().next()?.to_ascii_uppercase())?;
    let number: f64 = number.trim().replace(',', ".").parse().ok()?;
    Some((number * 1024_f64.powi(power as i32)).round().min((1_u64 << 60) as f64) as u64)
}
