//! Tells by its first bytes what a file is, and passes it to its reader.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Result, anyhow, bail, ensure};
use encoding_rs::UTF_8;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use regex::Regex;

use super::trace::ImportedTrace;
use super::{legacy, logs, profiler, snapshot};

const START_BYTES: u64 = 64 << 10;
/// A recording has many NULs within this many bytes, even when its header is damaged.
const TEXT_START_BYTES: usize = 512;
/// Text may have a stray one: PyTorch 2.3 ends its OOM message so.
const MIN_BYTES_PER_NUL: usize = 50;
/// After any decompression.
const MAX_INPUT_BYTES: u64 = 16 << 30;
const BUFFER_BYTES: usize = 256 << 10;
const GZIP: &[u8] = b"\x1f\x8b";
const SQLITE: &[u8] = b"SQLite format 3\0";
const ARCHIVES: [(&[u8], &str); 4] = [
    (
        b"PK\x03\x04",
        "a zip archive, as torch.save() and spreadsheets write. Unpack it, save it as CSV, or take a snapshot with torch.cuda.memory._dump_snapshot()",
    ),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd. Pipe it in: zstdcat FILE | memprof analyze -"),
    (b"\xfd7zXZ\0", "compressed with xz. Pipe it in: xzcat FILE | memprof analyze -"),
    (b"BZh91AY&SY", "compressed with bzip2. Pipe it in: bzcat FILE | memprof analyze -"),
];
const UNKNOWN: &str = "it is not a memprof recording, nor a PyTorch snapshot or profiler trace, a \
    log with PyTorch's OOM message or memory_summary(), a log of nvidia-smi's queries, or a file \
    from gpumemprof or tfmemprof";

pub enum Content<'a> {
    Traces(Vec<ImportedTrace>),
    /// The bytes of a recording, which can be read only from a file.
    Recording(Box<dyn Read + 'a>),
}

/// Whether `path` starts as text does.
pub fn is_text(path: &Path) -> bool {
    starts_as_text(&start_of(path))
}

/// Anything else is left to the recording reader and its messages.
pub fn is_importable(path: &Path) -> bool {
    let start = start_of(path);
    starts_as_text(&start)
        || start.starts_with(GZIP)
        || snapshot::is_pickle(&start)
        || archive(&start).is_some()
}

/// Whether `path` is not one of the text files of PyTorch or nvidia-smi.
pub fn is_legacy(path: &Path) -> bool {
    let start = start_of(path);
    let text = UTF_8.decode(&start).0;
    !profiler::is_trace(&text) && !profiler::is_timeline(&text) && !logs::has_smi_header(&text)
}

fn start_of(path: &Path) -> Vec<u8> {
    let file = Some(path).filter(|it| it.is_file()).and_then(|it| File::open(it).ok());
    file.and_then(|mut it| read_start(&mut it).ok()).unwrap_or_default()
}

fn read_start(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    input.take(START_BYTES).read_to_end(&mut start).map(|_| start)
}

fn starts_as_text(start: &[u8]) -> bool {
    let text = UTF_8.decode(&start[..start.len().min(TEXT_START_BYTES)]).0;
    text.matches('\0').count() * MIN_BYTES_PER_NUL < text.len()
}

fn archive(start: &[u8]) -> Option<&'static str> {
    ARCHIVES.iter().find(|it| start.starts_with(it.0)).map(|it| it.1)
}

/// `path` is the input's name. It gives a snapshot's rank, and the place of a bundle's other files.
pub fn from_reader<'a>(path: &Path, mut input: impl Read + 'a) -> Result<Content<'a>> {
    let start = read_start(&mut input)?;
    let is_compressed = start.starts_with(GZIP);
    let input = Cursor::new(start).chain(input);
    let input: Box<dyn Read> =
        if is_compressed { Box::new(Gunzip(MultiGzDecoder::new(input))) } else { Box::new(input) };
    let mut input = input.take(MAX_INPUT_BYTES);
    let start = read_start(&mut input)?;
    if start.starts_with(SQLITE) {
        return Ok(Content::Recording(Box::new(Cursor::new(start).chain(input))));
    }
    let traces = import(path, &start, &mut input);
    ensure!(input.limit() > 0, "it has over 16 GiB, which is the limit. Split it, or record less");
    traces.map(Content::Traces)
}

fn import(path: &Path, start: &[u8], rest: impl Read) -> Result<Vec<ImportedTrace>> {
    ensure!(!start.is_empty(), "it is empty");
    let mut input = BufReader::with_capacity(BUFFER_BYTES, start.chain(rest));
    if snapshot::is_pickle(start) {
        let modified = path.metadata().and_then(|it| it.modified()).ok().filter(|_| path.is_file());
        return Ok(vec![ImportedTrace::Snapshot(Box::new(snapshot::read(
            input,
            modified,
            rank(path),
        )?))]);
    }
    archive(start).map_or(Ok(()), |what| Err(anyhow!("it is {what}")))?;
    ensure!(starts_as_text(start), UNKNOWN);
    let text = UTF_8.decode(start).0;
    let traces = if profiler::is_trace(&text) {
        vec![profiler::read_trace(decoded(input))?]
    } else if profiler::is_timeline(&text) {
        vec![profiler::read_timeline(decoded(input))?]
    } else if legacy::has_header(&text) && !text.contains("memory summary")
        || legacy::is_json(&text) && legacy::has_keys(&text)
    {
        let mut bytes = Vec::new();
        legacy::read_all(input, &mut bytes)?;
        legacy::from_bytes(path, &bytes)?
    } else if legacy::is_json(&text) {
        // A notebook, or a log in JSON Lines, can hold a job's messages.
        let mut bytes = Vec::new();
        let read = legacy::read_all(&mut input, &mut bytes)
            .and_then(|()| legacy::from_bytes(path, &bytes));
        read.or_else(|error| logs::read(decoded(bytes.chain(input)))?.ok_or(error))?
    } else if let Some(traces) = logs::read(decoded(input))? {
        traces
    } else if text.contains("GPU Memory Timeline HTML") {
        bail!("it is a picture of a memory timeline. Export that to a name that ends in .json")
    } else {
        bail!("{UNKNOWN}. A CSV file needs a header with its columns' original names")
    };
    Ok(traces.into_iter().map(ImportedTrace::Events).collect())
}

/// UTF-8, or UTF-16 with a byte order mark.
fn decoded(input: impl Read) -> impl BufRead {
    let mut builder = DecodeReaderBytesBuilder::new();
    BufReader::with_capacity(
        BUFFER_BYTES,
        builder.encoding(Some(UTF_8)).bom_override(true).build(input),
    )
}

/// As in `rank3_snapshot.pickle`.
fn rank(path: &Path) -> Option<u32> {
    static RANK: LazyLock<Regex> =
        LazyLock::new(|| logs::pattern(r"(?:^|[^a-z])rank[-_]?([0-9]+)"));
    RANK.captures(path.file_name()?.to_str()?)?[1].parse().ok()
}

/// Words the decoder's errors.
struct Gunzip<R>(MultiGzDecoder<R>);

impl<R: Read> Read for Gunzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidInput => {
                io::Error::other("its gzip data is cut off or damaged. Copy it again")
            }
            _ => error,
        })
    }
}
