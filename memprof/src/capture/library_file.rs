//! Writes the preloaded library, which the program carries, to a file that a job can load.
//!
//! The file is named by its contents and is never removed: a job may outlive memprof, and the dynamic
//! linker complains of each file in `LD_PRELOAD` that is missing.

use std::fs::{self, DirBuilder, File, Permissions};
use std::hash::{DefaultHasher, Hasher as _};
use std::io::Write as _;
use std::os::unix::fs::{DirBuilderExt as _, MetadataExt as _, PermissionsExt as _};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context as _, Result, bail, ensure};
use memprof_common::preload::FILE_STEM;
use nix::unistd::geteuid;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libmemprof.so"));

/// Whether there is a library for this platform.
pub const HAS_LIBRARY: bool = !LIBRARY.is_empty();

/// A job that is run by memprof and also uses its Python package needs two copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LibraryUse {
    Preload,
    PythonPackage,
}

/// Returns the file's path. The error gives the cause and the fix.
pub fn install_library(purpose: LibraryUse) -> Result<PathBuf> {
    ensure!(HAS_LIBRARY, "the preloaded library is built only for x86-64 and aarch64, with glibc");
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    // `/tmp` comes first, as the one that a child of another user or in a container most often has.
    let parents = [
        Some("/tmp".into()),
        variable("TMPDIR"),
        variable("XDG_RUNTIME_DIR"),
        Some("/dev/shm".into()),
    ];
    let home = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let mut failures = Vec::new();
    for parent in parents.into_iter().chain([Some("/var/tmp".into()), home()]).flatten() {
        match install_in(&parent, purpose) {
            Ok(path) => return Ok(path),
            Err(error) => failures.push(format!("{} ({})", parent.display(), error.root_cause())),
        }
    }
    bail!(
        "the preloaded library cannot be put in {}. Set TMPDIR to a directory that you can write and that is not mounted noexec",
        failures.join(", ")
    )
}

fn install_in(parent: &Path, purpose: LibraryUse) -> Result<PathBuf> {
    let is_usable = parent.is_absolute() && !parent.to_string_lossy().contains([':', ' ', '$']);
    ensure!(is_usable, "LD_PRELOAD cannot name it");
    let directory = parent.join(format!("memprof-{}", geteuid()));
    // Whoever can replace the file can run code in the job.
    let shared = fs::metadata(parent).map_or(0, |it| it.mode());
    ensure!(
        shared & libc::S_IWOTH == 0 || shared & libc::S_ISVTX != 0,
        "any user can rename its entries"
    );
    DirBuilder::new().recursive(true).mode(0o755).create(&directory)?;
    let status = fs::symlink_metadata(&directory)?;
    let is_ours =
        status.is_dir() && status.uid() == geteuid().as_raw() && status.mode() & 0o022 == 0;
    ensure!(is_ours, "{} is not yours alone", directory.display());
    // A child that becomes another user loads it too.
    fs::set_permissions(&directory, Permissions::from_mode(0o755))?;

    let mut hasher = DefaultHasher::new();
    hasher.write(LIBRARY);
    let suffix = if purpose == LibraryUse::Preload { "" } else { "-python" };
    let path = directory.join(format!("{FILE_STEM}-{:016x}{suffix}.so", hasher.finish()));
    if fs::read(&path).ok().as_deref() != Some(LIBRARY) {
        let mut file = tempfile::NamedTempFile::new_in(&directory)?;
        file.write_all(LIBRARY)?;
        file.as_file().set_permissions(Permissions::from_mode(0o444))?;
        file.persist(&path)?;
    }
    let file = File::open(&path)?;
    // Cleaners of `/tmp` go by age. The modification time must stay, as it tells that a file was rewritten.
    let _ = file.set_times(fs::FileTimes::new().set_accessed(SystemTime::now()));
    // SAFETY: the mapping is never read.
    unsafe { memmap2::MmapOptions::new().map_exec(&file) }.ok().context("it is mounted noexec")?;
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_copy_is_replaced_and_each_use_has_its_own() {
        let parent = tempfile::tempdir().unwrap();
        let path = install_in(parent.path(), LibraryUse::Preload).unwrap();
        fs::remove_file(&path).and_then(|()| fs::write(&path, "cut")).unwrap();

        assert_eq!(install_in(parent.path(), LibraryUse::Preload).unwrap(), path);
        assert!(fs::read(&path).unwrap() == LIBRARY);
        assert_ne!(install_in(parent.path(), LibraryUse::PythonPackage).unwrap(), path);
    }

    #[test]
    fn a_directory_that_another_user_could_change_is_refused() {
        let (parent, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let directory = parent.path().join(format!("memprof-{}", geteuid()));
        let refusal = || install_in(parent.path(), LibraryUse::Preload).unwrap_err().to_string();

        std::os::unix::fs::symlink(elsewhere.path(), &directory).unwrap();
        assert!(refusal().contains("not yours alone"));
        fs::remove_file(&directory).and_then(|()| fs::create_dir(&directory)).unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o777)).unwrap();
        assert!(refusal().contains("not yours alone"));
        fs::set_permissions(parent.path(), Permissions::from_mode(0o777)).unwrap();
        assert!(refusal().contains("any user can rename"));
    }
}
