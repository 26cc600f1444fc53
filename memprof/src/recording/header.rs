//! Tells a recording from any other file, by SQLite's database header.

use std::fs::File;
use std::io::{self, ErrorKind, Read as _};
use std::path::Path;

use anyhow::{Context as _, Result, anyhow, ensure};

use super::damage::FIX;
use super::format::{APPLICATION_ID, EXTENSION};

const HEADER_BYTES: usize = 100;
const MAGIC: &[u8] = b"SQLite format 3\0";
// The offsets of big-endian numbers.
const PAGE_SIZE_OFFSET: usize = 16;
const PAGE_COUNT_OFFSET: usize = 28;
const USER_VERSION_OFFSET: usize = 60;
const APPLICATION_ID_OFFSET: usize = 68;

pub struct Header(Vec<u8>);

impl Header {
    fn read(path: &Path) -> io::Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)?.take(HEADER_BYTES as u64).read_to_end(&mut bytes)?;
        Ok(Self(bytes))
    }

    /// Gives each kind of wrong file its own message.
    pub fn of_recording(path: &Path) -> Result<Self> {
        let name = path.display();
        const EXPECTED_INPUT: &str =
            "Give a .memprof file made by `memprof run` or `memprof track`";
        let header = Self::read(path).map_err(|error| {
            let fix = match error.kind() {
                ErrorKind::PermissionDenied => {
                    "A recording is private to whoever made it: ask them for a copy, or use sudo"
                }
                _ => EXPECTED_INPUT,
            };
            anyhow!("cannot read {name}: {error}. {fix}")
        })?;
        ensure!(!header.0.is_empty(), "{name} is empty. {FIX}");
        header.is_near_recording().then_some(()).with_context(|| {
            if has_extension(path) {
                format!("{name} is not a memprof recording, or its header is damaged. {FIX}")
            } else {
                format!("{name} is not a memprof recording. {EXPECTED_INPUT}")
            }
        })?;
        ensure!(path.is_file(), "{name} is not a regular file. Save the recording to one first");
        Ok(header)
    }

    pub fn format_version(&self) -> i32 {
        self.word(USER_VERSION_OFFSET).unwrap_or(0) as i32
    }

    /// The size that the file had at the last commit.
    pub fn file_bytes(&self) -> u64 {
        let word = |offset| u64::from(self.word(offset).unwrap_or(0));
        (word(PAGE_SIZE_OFFSET) >> 16) * word(PAGE_COUNT_OFFSET)
    }

    pub fn is_recording(&self) -> bool {
        self.0.starts_with(MAGIC) && self.word(APPLICATION_ID_OFFSET) == Some(APPLICATION_ID as u32)
    }

    /// Whether the header is a recording's, but for a damaged magic string or one bit of its ID.
    fn is_near_recording(&self) -> bool {
        let max_wrong_bits = u32::from(self.0.starts_with(MAGIC));
        self.word(APPLICATION_ID_OFFSET)
            .is_some_and(|id| (id ^ APPLICATION_ID as u32).count_ones() <= max_wrong_bits)
    }

    fn word(&self, offset: usize) -> Option<u32> {
        Some(u32::from_be_bytes(*self.0.get(offset..)?.first_chunk()?))
    }
}

/// Whether `path` is a recording of any format version, complete or not.
pub fn is_recording(path: &Path) -> bool {
    path.is_file() && Header::read(path).is_ok_and(|header| header.is_recording())
}

/// Whether `path` is a recording, or by its name or its header was one before it was damaged.
pub fn may_be_recording(path: &Path) -> bool {
    path.is_file()
        && Header::read(path).is_ok_and(|header| header.is_near_recording() || has_extension(path))
}

fn has_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == EXTENSION)
}
