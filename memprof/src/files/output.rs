//! Writes results and recordings: private, whole or not at all, and never over an input.

use std::fmt::Display;
use std::fs;
use std::io::{self, ErrorKind, Write as _};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use anyhow::{Context as _, Result, anyhow, bail, ensure};

use super::os::{self, FileId, file_id};
pub use super::os::{create_private, give_to_sudo_user};
use crate::model::{Event, Fact, ProcessId};
use crate::recording::{self, Writer};

const COPY_BATCH_EVENTS: usize = 1 << 16;

/// Where a new recording goes.
pub struct RecordingDestination<'a> {
    /// `None` is a new file in the working directory.
    pub path: Option<&'a Path>,
    pub overwrite: bool,
}

/// No later output may replace this file.
pub fn protect_input(input: &Path) {
    inputs().extend(file_id(input));
}

fn inputs() -> MutexGuard<'static, Vec<FileId>> {
    static INPUTS: Mutex<Vec<FileId>> = Mutex::new(Vec::new());
    INPUTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A reader that closes the pipe early, such as `head`, is not an error.
pub fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            bail!("cannot write to standard output: {error}")
        }
        _ => Ok(()),
    }
}

pub fn json(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

/// Replaces `path` in one step, so a failure leaves the old file and a planted link is not followed.
pub fn write_file(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    write_with(path, |file| Ok(file.write_all(contents.as_ref())?))
}

/// [`write_file`] for contents that are streamed.
pub fn write_with(path: &Path, fill: impl FnOnce(&mut fs::File) -> Result<()>) -> Result<()> {
    if recording::is_recording(path) || file_id(path).is_some_and(|id| inputs().contains(&id)) {
        bail!("{} is a recording, and this would replace it. Give another name", path.display());
    }
    let failed = |error: io::Error| cannot_write(path, &error);
    let fill = |file: &mut fs::File| {
        fill(file).map_err(|error| error.downcast().map_or_else(|other| other, failed))
    };
    // /dev/stdout and the like are written to, not replaced.
    if os::names_device(path) || fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
        return fill(&mut os::open_device(path).map_err(failed)?);
    }
    let mut file = tempfile::NamedTempFile::new_in(parent_directory(path)).map_err(failed)?;
    fill(file.as_file_mut())?;
    give_to_sudo_user(file.as_file());
    file.persist(path).map(drop).map_err(|error| failed(error.error))
}

pub fn parent_directory(path: &Path) -> &Path {
    path.parent().filter(|directory| !directory.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Creates a private directory and its parents, unless it exists.
pub fn create_directory(path: &Path) -> io::Result<()> {
    if !path.is_dir() {
        os::create_private_directory(path)?;
    }
    Ok(())
}

/// Whether `path` is a directory, or is written as one.
pub fn names_directory(path: &Path) -> bool {
    path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator)
}

/// Finds out before a long trace that its result can be written.
pub fn check_writable(path: &Path) -> Result<()> {
    let directory = parent_directory(path);
    create_directory(directory).and_then(|()| tempfile::tempfile_in(directory)).with_context(
        || format!("cannot write {}; give --output a writable path", path.display()),
    )?;
    ensure!(!path.is_dir(), "{} is a directory. Give --output the name of a file", path.display());
    Ok(())
}

impl RecordingDestination<'_> {
    /// Fails early, before a password is asked for or a probe attached.
    pub fn check(&self) -> Result<()> {
        let Some((path, existing)) =
            self.path.and_then(|path| Some((path, fs::symlink_metadata(path).ok()?)))
        else {
            return Ok(());
        };
        if !existing.is_file() && !existing.is_symlink() {
            bail!("{} is not a file. Give --output the name of a new file", path.display());
        }
        if self.overwrite {
            Ok(())
        } else {
            Err(cannot_write(path, &ErrorKind::AlreadyExists.into()))
        }
    }

    /// `label` goes into the default name.
    pub fn create(&self, label: &str) -> Result<Writer> {
        if let Some(path) = self.path {
            if self.overwrite {
                let _ = fs::remove_file(path);
            }
            return create_recording(path).map_err(|error| cannot_write(path, &error));
        }
        let stem = default_stem(label, SystemTime::now());
        for number in 1.. {
            let suffix = if number == 1 { String::new() } else { format!("-{number}") };
            let path = PathBuf::from(format!("{stem}{suffix}.{}", recording::EXTENSION));
            match create_recording(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                created => return created.map_err(|error| cannot_write(&path, &error)),
            }
        }
        unreachable!("a directory cannot hold every name")
    }
}

pub fn create_recording(path: &Path) -> io::Result<Writer> {
    Writer::create(path).inspect(|writer| give_to_sudo_user(writer.file()))
}

pub fn write_recording(path: &Path, events: &[Event]) -> Result<()> {
    let mut writer = create_recording(path)?;
    writer.append(events)?;
    writer.close()
}

/// Makes a closed copy of a recording that may still be growing.
pub fn copy_recording(from: &Path, to: &Path) -> Result<()> {
    let mut writer = create_recording(to)?;
    let (mut batch, mut outcome, mut last) = (Vec::new(), Ok(()), 0);
    recording::recover_with_requests(from, |event| {
        last = event.time.max(last);
        batch.extend((event.as_fact() != Some(&Fact::Closed)).then(|| event.clone()));
        if batch.len() == COPY_BATCH_EVENTS && outcome.is_ok() {
            outcome = writer.append(&std::mem::take(&mut batch));
        }
    })?;
    batch.push(Event::fact(last, ProcessId::NODE, Fact::Closed));
    outcome.and_then(|()| writer.append(&batch))?;
    writer.close()
}

/// A time for a file's name, such as `20261225T101500Z`.
pub fn compact_time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string().replace(['-', ':'], "")
}

/// The characters of `text` that are safe in a file's name.
pub fn file_name_chars(text: &str) -> impl Iterator<Item = char> {
    text.chars().filter(|&c| c.is_alphanumeric() || "-_.".contains(c))
}

fn default_stem(label: &str, time: SystemTime) -> String {
    let label: String = file_name_chars(label).take(40).collect();
    format!("memprof-{label}-{}", compact_time(time))
}

fn cannot_write(path: &Path, error: &io::Error) -> anyhow::Error {
    let path = path.display();
    match error.kind() {
        ErrorKind::AlreadyExists => anyhow!(
            "{path} already exists. Give --output another name, or add --force to replace it"
        ),
        ErrorKind::NotFound => anyhow!(
            "cannot write {path}: its directory does not exist. Create it, or give --output another path"
        ),
        _ => anyhow!(
            "cannot write {path}: {error}. Give --output a writable path on a disk with free space"
        ),
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn a_default_name_has_no_unsafe_characters() {
        let time = UNIX_EPOCH + Duration::from_secs(1_700_000_000);
        assert_eq!(default_stem("my run/v1.2; rm", time), "memprof-myrunv1.2rm-20231114T221320Z");
    }

    #[test]
    fn a_failed_write_leaves_the_old_file_and_no_other() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("report.txt");
        write_file(&path, "old").unwrap();
        let outcome = write_with(&path, |file| {
            file.write_all(b"half")?;
            bail!("the source is damaged")
        });

        assert_eq!(outcome.unwrap_err().to_string(), "the source is damaged");
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }
}
