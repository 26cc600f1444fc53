//! Reads a JSON, JSON Lines or CSV file as one JSON value, whose keys are in lower case.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context as _, Result, anyhow, ensure};
use encoding_rs::UTF_8;
use serde_json::Value;

use super::table;

const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_DEPTH: usize = 32;

pub fn load(path: &Path) -> Result<Value> {
    parse(&decode(path, &read_bytes(path)?))
}

/// Loads a file that a bundle can do without: null if it is missing or does not parse.
pub fn load_optional(path: &Path) -> Value {
    load(path).unwrap_or_default()
}

fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    // A pipe in a bundle would never end.
    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
    let mut bytes = Vec::new();
    read_all(File::open(path)?, &mut bytes).map(|()| bytes)
}

/// After an error, `bytes` has what was taken from `input`.
pub fn read_all(input: impl Read, bytes: &mut Vec<u8>) -> Result<()> {
    input.take(MAX_FILE_BYTES + 1).read_to_end(bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "it is too large, and the limit for such files is 256 MiB. Split it"
    );
    Ok(())
}

/// Decodes UTF-8, or UTF-16 with a byte order mark. A file in a code page still has its figures,
/// which are ASCII, so it gets a warning and not an error.
pub fn decode<'a>(path: &Path, bytes: &'a [u8]) -> Cow<'a, str> {
    let (text, encoding, is_malformed) = UTF_8.decode(bytes);
    if is_malformed {
        log::warn!(
            "{} is not valid {} text, so some of its characters are read as \u{fffd}. Save it as UTF-8",
            path.display(),
            encoding.name()
        );
    }
    text
}

pub fn is_json(text: &str) -> bool {
    text.trim_start().strip_prefix(['[', '{']).is_some_and(|rest| {
        rest.trim_start().starts_with(['[', ']', '{', '}', '"']) || !text.contains('\n')
    })
}

/// A table or JSON Lines becomes a list of objects.
pub fn parse(text: &str) -> Result<Value> {
    if !is_json(text) {
        return table::parse(text);
    }
    let values: Vec<Value> = serde_json::Deserializer::from_str(text)
        .into_iter()
        .collect::<Result<_, _>>()
        .map_err(|error| explain(text, &error))?;
    let value = if values.len() == 1 {
        values.into_iter().next().context("it is empty")?
    } else {
        values.into()
    };
    lowercase_keys(value, 0)
}

fn explain(text: &str, error: &serde_json::Error) -> anyhow::Error {
    let (line, column) = (error.line(), error.column());
    // serde_json reports its own recursion limit as a syntax error like any other.
    let lines_before = text.split_inclusive('\n').take(line.saturating_sub(1));
    let offset = lines_before.map(str::len).sum::<usize>() + column;
    if open_brackets(text.bytes().take(offset)) > MAX_DEPTH {
        return too_deep();
    }
    let state = if error.is_eof() { "cut off" } else { "broken" };
    anyhow!("its JSON is {state} at line {line}, column {column}. Export or copy it again")
}

/// How many arrays and objects are still open after `json`, which is the start of valid JSON.
fn open_brackets(mut json: impl Iterator<Item = u8>) -> usize {
    let (mut depth, mut in_string) = (0_usize, false);
    while let Some(byte) = json.next() {
        match (byte, in_string) {
            (b'\\', true) => drop(json.next()),
            (b'"', _) => in_string = !in_string,
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    depth
}

fn too_deep() -> anyhow::Error {
    anyhow!("it is nested more than {MAX_DEPTH} deep, which is the limit")
}

fn lowercase_keys(value: Value, depth: usize) -> Result<Value> {
    ensure!(depth <= MAX_DEPTH, too_deep());
    Ok(match value {
        Value::Array(items) => {
            items.into_iter().map(|item| lowercase_keys(item, depth + 1)).collect::<Result<_>>()?
        }
        Value::Object(fields) => {
            let lowered = fields
                .into_iter()
                .map(|(key, value)| Ok((key.to_lowercase(), lowercase_keys(value, depth + 1)?)));
            Value::Object(lowered.collect::<Result<_>>()?)
        }
        other => other,
    })
}
