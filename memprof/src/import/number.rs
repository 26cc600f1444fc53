//! Numbers as JSON, Python and spreadsheets in any locale write them.

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::Value;

/// A double holds this many digits, and a spreadsheet shows 6.
const MIN_UNROUNDED_DIGITS: usize = 15;

/// Returns `None` for an empty cell or a null.
pub fn float(value: &Value) -> Result<Option<f64>> {
    let Some(text) = normalize(value)? else { return Ok(None) };
    let number = text.parse().ok().filter(|number: &f64| number.is_finite());
    let number = number.with_context(|| format!("{} is not a number", quoted(value)))?;
    let (digits, exponent) = digits_and_exponent(&text);
    ensure!(
        value.is_number() || exponent <= 0 || !(1..MIN_UNROUNDED_DIGITS).contains(&digits.len()),
        "{} has been rounded, as a spreadsheet does to long numbers. Use the original, or format the column as text",
        quoted(value)
    );
    Ok(Some(number))
}

pub fn integer(value: &Value) -> Result<Option<i128>> {
    let Some(text) = normalize(value)? else { return Ok(None) };
    let (digits, fraction) = text.split_once('.').unwrap_or((&text, ""));
    if let Ok(number) = digits.parse::<i128>()
        && fraction.bytes().all(|digit| digit == b'0')
    {
        ensure!(
            value.is_number() || fraction.len() != 3 || number == 0 || number.abs() > 999,
            "{} could be {number} or {number}000. Save it without thousands separators",
            quoted(value)
        );
        return Ok(Some(number));
    }
    let whole = |number: f64| match value {
        Value::Number(_) => (number.fract() == 0.0).then_some(number as i128),
        _ => exact_integer(&text),
    };
    float(value)?.and_then(whole).map(Some).with_context(|| {
        let fix = if fraction.len() == 3 { ". Save it without thousands separators" } else { "" };
        format!("{} is not a whole number{fix}", quoted(value))
    })
}

/// Reads a whole number from its digits, because a double would round those past the fifteenth.
/// One that is too large saturates.
fn exact_integer(text: &str) -> Option<i128> {
    let (digits, exponent) = digits_and_exponent(text);
    let significant = digits.trim_end_matches('0');
    if significant.is_empty() {
        return Some(0);
    }
    let zeros = exponent.saturating_add((digits.len() - significant.len()) as i64);
    let scale = 10_i128.saturating_pow(u32::try_from(zeros).ok()?);
    let magnitude = significant.parse().unwrap_or(i128::MAX).saturating_mul(scale);
    Some(if text.starts_with('-') { -magnitude } else { magnitude })
}

/// A valid number's digits without leading zeros, and the power of ten of the last one.
fn digits_and_exponent(text: &str) -> (String, i64) {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let decimals = mantissa.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    let digits = mantissa.chars().filter(char::is_ascii_digit).skip_while(|&digit| digit == '0');
    // An exponent too long to parse is negative, or else the number would not be finite.
    (digits.collect(), exponent.parse().unwrap_or(i64::MIN).saturating_sub(decimals as i64))
}

/// The cell as the file has it, so that the user can search for it.
fn quoted(value: &Value) -> String {
    value.as_str().map_or_else(|| format!("'{value}'"), |text| format!("'{}'", text.trim()))
}

/// The number's text with a decimal point, and with no thousands separators.
fn normalize(value: &Value) -> Result<Option<String>> {
    let text = match value {
        Value::Null => return Ok(None),
        Value::Number(number) => return Ok(Some(number.to_string())),
        Value::String(text) => text.trim().replace([' ', '\u{a0}', '\u{202f}', '\''], ""),
        _ => bail!("{value} is not a number"),
    };
    if ["", "none", "null", "nan", "n/a"].contains(&&*text.to_lowercase()) {
        return Ok(None);
    }
    let marks: Vec<_> = text.matches(['.', ',']).collect();
    let Some((&last, others)) = marks.split_last() else { return Ok(Some(text)) };
    let (grouped, fraction) = if others.contains(&last) {
        (&*text, None)
    } else {
        text.rsplit_once(last).map_or((&*text, None), |(a, b)| (a, Some(b)))
    };
    ensure!(
        grouped.split(['.', ',']).skip(1).all(|group| group.len() == 3),
        "{} is not a number",
        quoted(value)
    );
    Ok(Some(
        grouped.replace(['.', ','], "") + &fraction.map(|it| format!(".{it}")).unwrap_or_default(),
    ))
}
