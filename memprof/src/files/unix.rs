//! Files on Linux and macOS: identified by inode, and private by mode.

use std::os::unix::fs::{
    DirBuilderExt as _, FileTypeExt as _, MetadataExt as _, OpenOptionsExt as _,
};
use std::path::Path;
use std::{fs, io};

pub type FileId = (u64, u64);

pub fn file_id(path: &Path) -> Option<FileId> {
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino()))
}

/// `/dev/stdout` is a link, and its target may be a regular file.
pub fn names_device(path: &Path) -> bool {
    path.starts_with("/dev") && path.is_symlink()
}

pub fn open_device(path: &Path) -> io::Result<fs::File> {
    fs::File::create(path)
}

pub fn create_private_directory(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    give_to_sudo_user(&fs::File::open(path)?);
    Ok(())
}

/// Creates a private file, which must not exist.
pub fn create_private(path: &Path) -> io::Result<fs::File> {
    fs::File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
        .inspect(give_to_sudo_user)
}

/// Files are private, so one that stayed root's would need sudo to read.
#[cfg(target_os = "linux")]
pub fn give_to_sudo_user(file: &fs::File) {
    if let Some(user) = crate::host::SudoUser::current()
        && let Err(error) = nix::unistd::fchown(file, Some(user.uid), Some(user.gid))
    {
        log::warn!("the output is owned by root, as it cannot be given to {}: {error}", user.name);
    }
}

/// Only tracing needs sudo.
#[cfg(not(target_os = "linux"))]
pub fn give_to_sudo_user(_: &fs::File) {}

pub fn is_pipe(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| it.file_type().is_fifo())
}

pub fn has_piped_input() -> bool {
    let input = Path::new("/dev/stdin");
    is_pipe(input) || input.is_file()
}
