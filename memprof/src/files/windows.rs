//! Files on Windows, where a new file is as private as the directory whose access list it inherits.

use std::io::IsTerminal;
use std::path::{self, Component, Path, PathBuf, Prefix};
use std::{fs, io};

/// An output replaces only the name that it is given, so other hard links need no protection.
pub type FileId = PathBuf;

pub fn file_id(path: &Path) -> Option<FileId> {
    fs::canonicalize(path).or_else(|_| path::absolute(path)).ok()
}

/// `NUL`, `CON` and named pipes are all under `\\.\` once they are absolute.
pub fn names_device(path: &Path) -> bool {
    path::absolute(path).is_ok_and(|path| {
        matches!(path.components().next(), Some(Component::Prefix(it)) if matches!(it.kind(), Prefix::DeviceNS(_)))
    })
}

/// A device can be neither created nor truncated.
pub fn open_device(path: &Path) -> io::Result<fs::File> {
    fs::File::options().write(true).open(path)
}

pub fn create_private_directory(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path)
}

pub fn create_private(path: &Path) -> io::Result<fs::File> {
    fs::File::create_new(path)
}

pub fn give_to_sudo_user(_: &fs::File) {}

pub fn is_pipe(_: &Path) -> bool {
    false
}

pub fn has_piped_input() -> bool {
    !io::stdin().is_terminal()
}
