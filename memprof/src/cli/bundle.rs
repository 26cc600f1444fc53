//! A folder of files that appears whole or not at all.

use std::fs;
use std::io::{self, ErrorKind, Write as _};
use std::os::unix::fs::{OpenOptionsExt as _, PermissionsExt as _};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context as _, Result};
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use serde::Serialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::output;
use crate::model::Event;
use crate::recording::Writer;

const DRAFT: &str = ".memprof-draft-";
pub const MANIFEST: &str = "manifest.json";
pub const RECORDING: &str = "recording.memprof";

pub struct Bundle {
    draft: TempDir,
}

impl Bundle {
    /// It is drafted in `parent`, which is made if need be.
    pub fn begin(parent: &Path) -> Result<Self> {
        let begin = || {
            output::create_folder(parent)?;
            let private = fs::Permissions::from_mode(0o700);
            tempfile::Builder::new().prefix(DRAFT).permissions(private).tempdir_in(parent)
        };
        let draft = begin().with_context(|| {
            format!("cannot write in {}; give a folder where you can", parent.display())
        })?;
        Ok(Self { draft })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.draft.path().join(name)
    }

    pub fn add(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let mut file =
            fs::File::options().write(true).create_new(true).mode(0o600).open(self.path(name))?;
        output::give_to_sudo_user(&file);
        file.write_all(contents.as_ref()).with_context(|| format!("cannot write {name}"))
    }

    pub fn add_json(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.add(name, output::json(value)?)
    }

    pub fn add_recording(&self, events: &[Event]) -> Result<()> {
        let mut writer = Writer::create(&self.path(RECORDING))?;
        output::give_to_sudo_user(writer.file());
        writer.append(events)?;
        writer.close()
    }

    /// Adds the manifest, with `fields`, and gives the bundle the first free name like `target`.
    pub fn finish(self, target: &Path, kind: &str, mut fields: Value) -> Result<PathBuf> {
        let entries = fs::read_dir(self.draft.path())?.flatten();
        let mut files: Vec<_> = entries
            .map(|it| it.file_name().to_string_lossy().into_owned())
            .chain([MANIFEST.into()])
            .collect();
        files.sort();
        fields["tool"] = json!("memprof");
        fields["kind"] = json!(kind);
        fields["memprof_version"] = json!(env!("CARGO_PKG_VERSION"));
        fields["files"] = json!(files);
        self.add_json(MANIFEST, &fields)?;
        output::give_to_sudo_user(&fs::File::open(self.draft.path())?);

        let mut path = target.to_owned();
        for number in 2.. {
            match rename_to_new(self.draft.path(), &path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    path = format!("{}-{number}", target.display()).into()
                }
                renamed => {
                    renamed.with_context(|| format!("cannot create {}", path.display()))?;
                    break;
                }
            }
        }
        let _ = self.draft.keep();
        Ok(path)
    }
}

fn rename_to_new(from: &Path, to: &Path) -> io::Result<()> {
    match renameat2(AT_FDCWD, from, AT_FDCWD, to, RenameFlags::RENAME_NOREPLACE) {
        // NFS lacks the flag. Of a plain rename, only an empty folder can be the victim.
        Err(nix::Error::EINVAL) if to.symlink_metadata().is_ok() => {
            Err(ErrorKind::AlreadyExists.into())
        }
        Err(nix::Error::EINVAL) => fs::rename(from, to),
        renamed => Ok(renamed?),
    }
}

/// Those that a memprof left when it was killed. No other may be writing there.
pub fn remove_drafts(parent: &Path) {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    entries
        .filter(|it| it.file_name().to_string_lossy().starts_with(DRAFT))
        .for_each(|it| drop(fs::remove_dir_all(it.path())));
}

/// Whether `folder` is itself a bundle of this kind that memprof made.
pub fn is_ours(folder: &Path, kind: &str) -> bool {
    let is_small_file =
        folder.join(MANIFEST).symlink_metadata().is_ok_and(|it| it.is_file() && it.len() < 1 << 20);
    let manifest = || serde_json::from_slice::<Value>(&fs::read(folder.join(MANIFEST)).ok()?).ok();
    !folder.is_symlink()
        && is_small_file
        && manifest().is_some_and(|it| it["tool"] == "memprof" && it["kind"] == kind)
}

/// Such as `20261225T101500Z`.
pub fn compact_time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string().replace(['-', ':'], "")
}
