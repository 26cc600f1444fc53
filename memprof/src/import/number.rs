//! Numbers as JSON, Python and spreadsheets in any locale write them.

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::Value;

/// Returns `None` for an empty cell or a null.
pub fn float(value: &Value) -> Result<Option<f64>> {
    let Some(text) = normalize(value)? else { return Ok(None) };
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite())
        .map(Some)
        .with_context(|| format!("{} is not a number", quoted(value)))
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
    let number = float(value)?.filter(|number| number.fract() == 0.0).with_context(|| {
        let fix = if fraction.len() == 3 { ". Save it without thousands separators" } else { "" };
        format!("{} is not a whole number{fix}", quoted(value))
    })?;
    let kept = text
        .split(['e', 'E'])
        .next()
        .unwrap_or_default()
        .bytes()
        .filter(u8::is_ascii_digit)
        .count() as i32;
    // A double holds 15 digits, and a spreadsheet shows 6.
    let is_exact = value.is_number() || kept >= 15 || number.abs() < 10_f64.powi(kept);
    ensure!(
        is_exact,
        "{} has been rounded, as a spreadsheet does to long numbers. Use the original, or format the column as text",
        quoted(value)
    );
    Ok(Some(number as i128))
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
