//! Where results and recordings go.

use std::fmt::Display;
use std::fs;
use std::io::{self, ErrorKind, Write as _};
use std::os::unix::fs::{DirBuilderExt as _, MetadataExt as _};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use anyhow::{Result, anyhow, bail};

use super::options::RecordingOptions;
use crate::host::SudoUser;
use crate::recording::{self, Writer};

/// No later output may replace this file.
pub fn protect(input: &Path) {
    inputs().extend(file_id(input));
}

fn inputs() -> MutexGuard<'static, Vec<(u64, u64)>> {
    static INPUTS: Mutex<Vec<(u64, u64)>> = Mutex::new(Vec::new());
    INPUTS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn file_id(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino()))
}

/// A reader that has seen enough, such as `head`, is no error.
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
pub fn write_report(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    write_with(path, |file| Ok(file.write_all(contents.as_ref())?))
}

/// The same, for what is made as it is written.
pub fn write_with(path: &Path, fill: impl FnOnce(&mut fs::File) -> Result<()>) -> Result<()> {
    if recording::is_recording(path) || file_id(path).is_some_and(|id| inputs().contains(&id)) {
        bail!("{} is a recording, and this would replace it. Give another name", path.display());
    }
    let failed = |error: io::Error| cannot_write(path, &error);
    let fill = |file: &mut fs::File| {
        fill(file).map_err(|error| error.downcast().map_or_else(|other| other, failed))
    };
    // /dev/stdout and the like are written to, not replaced.
    if fs::metadata(path).is_ok_and(|existing| !existing.is_file())
        || path.starts_with("/dev") && path.is_symlink()
    {
        return fill(&mut fs::File::create(path).map_err(failed)?);
    }
    let mut file = tempfile::NamedTempFile::new_in(folder_of(path)).map_err(failed)?;
    fill(file.as_file_mut())?;
    give_to_sudo_user(file.as_file());
    file.persist(path).map(drop).map_err(|error| failed(error.error))
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// With its parents, unless it is there.
pub fn create_folder(path: &Path) -> io::Result<()> {
    if !path.is_dir() {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        give_to_sudo_user(&fs::File::open(path)?);
    }
    Ok(())
}

/// Fails early, before a password is asked for or a probe attached.
pub fn check_recording(options: &RecordingOptions) -> Result<()> {
    let Some((path, existing)) =
        options.output.as_ref().and_then(|path| Some((path, fs::symlink_metadata(path).ok()?)))
    else {
        return Ok(());
    };
    if !existing.is_file() && !existing.is_symlink() {
        bail!("{} is not a file. Give --output the name of a new file", path.display());
    }
    if options.force { Ok(()) } else { Err(cannot_write(path, &ErrorKind::AlreadyExists.into())) }
}

/// `subject` goes into the default name.
pub fn create_recording(options: &RecordingOptions, subject: &str) -> Result<Writer> {
    let create =
        |path: &Path| Writer::create(path).inspect(|writer| give_to_sudo_user(writer.file()));
    if let Some(path) = &options.output {
        if options.force {
            let _ = fs::remove_file(path);
        }
        return create(path).map_err(|error| cannot_write(path, &error));
    }
    let stem = default_stem(subject, SystemTime::now());
    for number in 1.. {
        let suffix = if number == 1 { String::new() } else { format!("-{number}") };
        let path = PathBuf::from(format!("{stem}{suffix}.{}", recording::EXTENSION));
        match create(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            created => return created.map_err(|error| cannot_write(&path, &error)),
        }
    }
    unreachable!("a folder cannot hold every name")
}

fn default_stem(subject: &str, time: SystemTime) -> String {
    let subject: String =
        subject.chars().filter(|&c| c.is_alphanumeric() || "-_.".contains(c)).take(40).collect();
    format!("memprof-{subject}-{}", super::bundle::compact_time(time))
}

/// Files are private, so one that stayed root's would need sudo to read.
pub fn give_to_sudo_user(file: &fs::File) {
    if let Some(user) = SudoUser::current()
        && let Err(error) = nix::unistd::fchown(file, Some(user.uid), Some(user.gid))
    {
        log::warn!("the output stays root's, as it cannot be given to {}: {error}", user.name);
    }
}

fn cannot_write(path: &Path, error: &io::Error) -> anyhow::Error {
    let path = path.display();
    match error.kind() {
        ErrorKind::AlreadyExists => anyhow!(
            "{path} already exists. Give --output another name, or add --force to replace it"
        ),
        ErrorKind::NotFound => anyhow!(
            "cannot write {path}: its folder does not exist. Create it, or give --output another path"
        ),
        _ => anyhow!(
            "cannot write {path}: {error}. Give --output a path where you can write, on a disk with room"
        ),
    }
}
