//! Reads the rows of `nvidia-smi --query-gpu` and `--query-compute-apps`, under any number of headers.

use std::sync::LazyLock;
use std::time::UNIX_EPOCH;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use regex::Regex;
use serde_json::Value;

use super::patterns::pattern;
use super::smi_header::{Column, Header, cells};
use crate::import::number;
use crate::import::stacks::Interner;

const MIB: u64 = 1 << 20;
/// A pebibyte.
const MAX_MIB: i128 = 1 << 30;
const MAX_ROWS: usize = 50_000_000;
pub const SEVERAL_NODES: &str =
    "its rows are from several nodes or writers. Give each one's as a file of its own";
pub const GPU_QUERY: &str =
    "nvidia-smi --query-gpu=timestamp,index,memory.used,memory.total --format=csv -l 1";

/// A row with units, or one of plain numbers after a timestamp or an index.
static ROW_WITHOUT_HEADER: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?:^|, )[0-9]+ MiB(?:,|\s*$)|^[0-9]{4}/[0-9/]{5} [0-9:]{8}\.[0-9]{3}, |^[0-9]+(?:(?:, [^,]+)*, [0-9]+)?\s*$",
    )
});
/// What `srun --label` puts before each line.
static LABEL: LazyLock<Regex> = LazyLock::new(|| pattern("^ *[0-9]+: "));
static OTHER_HEADER: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"utilization\.(?:gpu|memory) \[%\]|memory\.total \[MiB\]"));

/// What a row says of its GPU, apart from its usage.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct GpuLabel {
    pub index: Option<u64>,
    pub uuid: Option<String>,
    pub bus: Option<String>,
    pub serial: Option<String>,
    pub name: Option<String>,
    pub total: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Row {
    /// In nanoseconds since 1970, taking the local time for UTC.
    pub time: Option<u64>,
    pub used: Option<u64>,
    /// An index into [`SmiLog::gpus`].
    pub gpu: u32,
    /// An index into [`SmiLog::processes`], for a process's row.
    pub process: Option<u32>,
    pub follows_header: bool,
}

#[derive(Default)]
pub struct SmiLog {
    pub rows: Vec<Row>,
    pub gpus: Interner<GpuLabel>,
    /// Each process's PID and name.
    pub processes: Interner<(u64, String)>,
    /// The value of the column `count`.
    pub gpu_count: Option<u64>,
    /// How many lines among the rows are none, and the number of the first.
    pub skipped: Option<(u64, u64)>,
}

#[derive(Default)]
pub struct SmiTable {
    log: SmiLog,
    header: Option<Header>,
    is_after_header: bool,
    /// The last row's usage had a unit.
    has_units: bool,
    /// The first row's label, and its host.
    node: Option<[Option<String>; 2]>,
    error: Option<anyhow::Error>,
    /// Why the first skipped line that had a row's cells is none.
    doubt: Option<anyhow::Error>,
    lines: u64,
    /// Of the lines before any header.
    rows_without_header: u64,
    has_other_header: bool,
    has_default_table: bool,
}

impl SmiTable {
    /// `is_whole` is false for a last line with no line break.
    pub fn add_line(&mut self, line: &str, number: u64, is_whole: bool) {
        self.lines += 1;
        let label = LABEL.find(line).map(|it| it.as_str());
        let line = &line[label.map_or(0, str::len)..];
        if let Some(header) = Header::parse(line) {
            // A restarted nvidia-smi may append its header to half a row.
            let known = self.header.take().filter(|it| line.ends_with(&it.text));
            (self.header, self.is_after_header) = (known.or(Some(header)), true);
        } else if self.header.is_none() {
            self.rows_without_header += u64::from(ROW_WITHOUT_HEADER.is_match(line));
            self.has_other_header |= OTHER_HEADER.is_match(line);
            self.has_default_table |= line.contains("NVIDIA-SMI ");
        } else if self.error.is_none() {
            match self.add_row(line, label, number, is_whole) {
                Ok(true) => {}
                // An interrupted nvidia-smi leaves half a row.
                _ if !is_whole && !self.log.rows.is_empty() => {}
                Ok(false) => self.log.skipped.get_or_insert((0, number)).0 += 1,
                Err(error) => self.error = Some(anyhow!("line {number}: {error:#}")),
            }
        }
    }

    /// `None` if nothing looks like nvidia-smi's.
    pub fn finish(self) -> Result<Option<SmiLog>> {
        if let Some(error) = self.error {
            return Err(error);
        }
        if let Some((count, first)) = self.log.skipped.filter(|it| {
            it.0 > 2 * self.log.rows.len() as u64
                && (self.doubt.is_some() || self.log.rows.is_empty())
        }) {
            return Err(self.doubt.unwrap_or(anyhow!("line {first} and {} others lack the cells of nvidia-smi's header. Use the original file", count - 1)));
        }
        if self.header.is_some() {
            ensure!(
                self.log.rows.iter().any(|it| it.used.is_some()),
                "it has nvidia-smi's header, but no row with a figure for used memory. A process's \
                 is [N/A] on Windows, and a GPU's under MIG or with unified memory: query the other"
            );
            return Ok(Some(self.log));
        }
        ensure!(
            !self.has_other_header,
            "it is a log of nvidia-smi without the column memory.used. Log with `{GPU_QUERY}`"
        );
        ensure!(
            !self.has_default_table,
            "it has nvidia-smi's table, which is for people to read. Log with `{GPU_QUERY}`"
        );
        ensure!(
            self.rows_without_header <= self.lines / 2,
            "it looks like a log of nvidia-smi with no header, so its columns are unknown. Drop \
             `noheader` from --format, or add the query's fields as a first line, as in \
             `timestamp, index, memory.used`"
        );
        Ok(None)
    }

    /// Returns false if the line is no row.
    fn add_row(
        &mut self,
        line: &str,
        label: Option<&str>,
        line_number: u64,
        is_whole: bool,
    ) -> Result<bool> {
        let Some(header) = &self.header else { return Ok(false) };
        let mut cells: Vec<_> = cells(line, header.delimiter).collect();
        if cells.iter().all(|it| it.is_empty()) {
            return Ok(true);
        }
        while cells.len() > header.columns.len() && cells.pop_if(|it| it.is_empty()).is_some() {}
        let Some(extra) = cells.len().checked_sub(header.columns.len()) else { return Ok(false) };
        match header.position(Column::ProcessName) {
            // nvidia-smi does not quote a command that has commas.
            Some(name) => drop(cells.drain(name + 1..=name + extra)),
            None if extra > 0 => return Ok(false),
            None => {}
        }
        let cell =
            |column| header.position(column).map(|it| cells[it]).filter(|it| is_available(it));
        let text = |column| cell(column).map(String::from);
        let number = |column| cell(column).map(integer).transpose();
        let bytes = |column| Ok::<_, anyhow::Error>(number(column)?.map(|it| it * MIB));
        let usage = cell(Column::Used).or(cell(Column::ProcessUsed)).or(cell(Column::Free));
        // A line of prose among the rows can have as many cells.
        if usage.is_some_and(|it| it.starts_with(char::is_alphabetic)) {
            return Ok(false);
        }
        let ids = || {
            anyhow::Ok((
                cell(Column::Time).map(timestamp).transpose()?,
                number(Column::Index)?,
                number(Column::Pid)?,
            ))
        };
        let (time, index, pid) = match ids() {
            Ok(ids) => ids,
            Err(error) => {
                self.doubt.get_or_insert(anyhow!("line {line_number}: {error:#}"));
                return Ok(false);
            }
        };
        let node = [label.map(|it| it.trim().into()), text(Column::Host)];
        ensure!(*self.node.get_or_insert_with(|| node.clone()) == node, SEVERAL_NODES);
        let has_units = usage.map_or(self.has_units, |it| it.ends_with(['B', 'b']));
        ensure!(is_whole || has_units || !self.has_units, "it is cut off");
        self.has_units = has_units;

        let (free, reserved) = (bytes(Column::Free)?, bytes(Column::Reserved)?.unwrap_or(0));
        let (total, used) =
            (bytes(Column::Total)?, bytes(Column::Used)?.or(bytes(Column::ProcessUsed)?));
        let has_usage = |column| header.position(column).is_some();
        ensure!(
            has_usage(Column::Used) || has_usage(Column::ProcessUsed) || has_usage(Column::Total),
            "memory.free alone does not say what is used. Log with `{GPU_QUERY}`"
        );
        ensure!(
            has_usage(Column::Pid) || !has_usage(Column::ProcessUsed),
            "there is no column pid, so its processes cannot be told apart. Add it to the query"
        );
        let used =
            used.or(total.zip(free).map(|(total, free)| total.saturating_sub(free + reserved)));
        ensure!(
            used.zip(total).is_none_or(|(used, total)| used <= total),
            "memory.used is above memory.total. Use the original file"
        );
        let label = GpuLabel {
            index,
            uuid: text(Column::Uuid),
            bus: text(Column::Bus),
            serial: text(Column::Serial),
            name: text(Column::GpuName),
            total,
        };
        let process = pid.map(|pid| (pid, text(Column::ProcessName).unwrap_or_default()));
        if process.is_none() && has_usage(Column::Pid) {
            return Ok(false);
        }
        let count = number(Column::Count)?;
        ensure!(self.log.rows.len() < MAX_ROWS, "there are over 50 million rows. Split the file");
        self.log.gpu_count = count.or(self.log.gpu_count);
        self.log.rows.push(Row {
            time,
            used,
            gpu: self.log.gpus.insert_full(label).0 as u32,
            process: process.map(|it| self.log.processes.insert_full(it).0 as u32),
            follows_header: std::mem::take(&mut self.is_after_header),
        });
        Ok(true)
    }
}

/// nvidia-smi puts a reason in brackets, as in `[N/A]` or `[Insufficient Permissions]`.
fn is_available(cell: &str) -> bool {
    !(cell.is_empty() || cell.starts_with('[') || cell.eq_ignore_ascii_case("n/a"))
}

fn integer(cell: &str) -> Result<u64> {
    let unit = cell
        .len()
        .checked_sub(3)
        .filter(|&it| cell.get(it..).is_some_and(|it| it.eq_ignore_ascii_case("MiB")));
    let number = number::integer(&Value::from(&cell[..unit.unwrap_or(cell.len())]))?;
    match number {
        Some(number @ 0..MAX_MIB) => Ok(number as u64),
        _ => bail!("'{cell}' is out of range"),
    }
}

/// As in `2026/05/17 10:00:00.000` or, from a loop in the shell, as `date` prints it: in ISO 8601, or
/// in seconds since 1970.
fn timestamp(cell: &str) -> Result<u64> {
    if let Ok(seconds @ 1e9..4e9) = cell.parse::<f64>() {
        return Ok((seconds * 1e6).round() as u64 * 1000);
    }
    let time = humantime::parse_rfc3339_weak(&cell.replace('/', "-").replace(',', "."));
    let since = time.ok().and_then(|it| it.duration_since(UNIX_EPOCH).ok());
    since.and_then(|it| it.as_nanos().try_into().ok()).with_context(|| {
        format!("'{cell}' is not a timestamp as nvidia-smi writes it. A spreadsheet drops part of those, so use the original file")
    })
}
