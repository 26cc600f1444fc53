//! The header of an nvidia-smi query, which says what each cell of a row is.

use std::sync::LazyLock;

use regex::Regex;

use super::patterns::pattern;

const DELIMITERS: [char; 3] = [',', ';', '\t'];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Column {
    /// A script may add the node's name.
    Host,
    Time,
    Count,
    Index,
    Uuid,
    Bus,
    Serial,
    GpuName,
    Total,
    Used,
    Free,
    Reserved,
    Pid,
    ProcessName,
    ProcessUsed,
}

pub struct Header {
    pub delimiter: char,
    pub columns: Vec<Option<Column>>,
    pub text: String,
}

pub fn has_header(text: &str) -> bool {
    text.split(['\r', '\n']).any(|line| Header::parse(line).is_some())
}

pub fn cells(line: &str, delimiter: char) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let cells = line.split(move |it| {
        is_quoted ^= it == '"';
        it == delimiter && !is_quoted
    });
    cells.map(|cell| cell.trim().trim_matches('"').trim())
}

impl Header {
    pub fn parse(line: &str) -> Option<Self> {
        static KEY: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"memory\.(?:used|free)|used_(?:gpu_)?memory"));
        KEY.find(line)?;
        let delimiter = DELIMITERS.into_iter().find(|&it| line.contains(it)).unwrap_or(',');
        let mut names: Vec<_> = cells(line, delimiter).map(str::to_lowercase).collect();
        while names.pop_if(|it| it.is_empty()).is_some() {}
        // The command that made the log may stand above it.
        names.iter().all(|it| !it.contains('=')).then_some(())?;
        let has_pid = names.iter().any(|it| it == "pid");
        let column = |name: &String| {
            Some(match name.strip_suffix("[mib]").unwrap_or(name).trim_end() {
                "timestamp" => Column::Time,
                "host" | "hostname" | "node" => Column::Host,
                "count" => Column::Count,
                "index" => Column::Index,
                "uuid" | "gpu_uuid" => Column::Uuid,
                "pci.bus_id" | "gpu_bus_id" => Column::Bus,
                "serial" | "gpu_serial" => Column::Serial,
                "name" if has_pid => Column::ProcessName,
                "name" | "gpu_name" => Column::GpuName,
                "memory.total" => Column::Total,
                "memory.used" => Column::Used,
                "memory.free" => Column::Free,
                "memory.reserved" => Column::Reserved,
                "pid" => Column::Pid,
                "process_name" => Column::ProcessName,
                "used_gpu_memory" | "used_memory" => Column::ProcessUsed,
                _ => return None,
            })
        };
        let header =
            Self { delimiter, columns: names.iter().map(column).collect(), text: line.into() };
        [Column::Used, Column::Free, Column::ProcessUsed]
            .into_iter()
            .any(|it| header.position(it).is_some())
            .then_some(header)
    }

    pub fn position(&self, column: Column) -> Option<usize> {
        self.columns.iter().position(|&it| it == Some(column))
    }
}
