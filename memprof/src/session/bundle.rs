//! A bundle: a directory of files with a manifest, which appears whole or not at all.

use std::fs;
use std::io::{self, ErrorKind, Write as _};
use std::os::unix::fs::PermissionsExt as _;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context as _, Result};
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::files::output;
use crate::model::Event;

const DRAFT_PREFIX: &str = ".memprof-draft-";
const MANIFEST: &str = "manifest.json";
pub const RECORDING: &str = "recording.memprof";
const MAX_MANIFEST_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BundleKind {
    Oom,
    Diagnose,
}

pub struct Bundle {
    draft: TempDir,
}

impl Bundle {
    /// Starts a hidden draft in `parent`, which is created if needed.
    pub fn begin(parent: &Path) -> Result<Self> {
        let begin = || {
            output::create_directory(parent)?;
            let private = fs::Permissions::from_mode(0o700);
            tempfile::Builder::new().prefix(DRAFT_PREFIX).permissions(private).tempdir_in(parent)
        };
        let draft = begin().with_context(|| {
            format!("cannot write in {}; give a writable directory", parent.display())
        })?;
        Ok(Self { draft })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.draft.path().join(name)
    }

    pub fn add(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let mut file = output::create_private(&self.path(name))?;
        file.write_all(contents.as_ref()).with_context(|| format!("cannot write {name}"))
    }

    pub fn add_json(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.add(name, output::json(value)?)
    }

    pub fn add_recording(&self, events: &[Event]) -> Result<()> {
        output::write_recording(&self.path(RECORDING), events)
    }

    /// Adds the manifest, with `fields`, and gives the bundle the first free name like `target`.
    pub fn finish(self, target: &Path, kind: BundleKind, mut fields: Value) -> Result<PathBuf> {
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
        // NFS lacks the flag. A plain rename can replace only an empty directory.
        Err(nix::Error::EINVAL) if to.symlink_metadata().is_ok() => {
            Err(ErrorKind::AlreadyExists.into())
        }
        Err(nix::Error::EINVAL) => fs::rename(from, to),
        renamed => Ok(renamed?),
    }
}

/// Removes the drafts that a killed memprof left. No other memprof may be writing in `parent`.
pub fn remove_drafts(parent: &Path) {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    entries
        .filter(|it| it.file_name().to_string_lossy().starts_with(DRAFT_PREFIX))
        .for_each(|it| drop(fs::remove_dir_all(it.path())));
}

/// When memprof finished the bundle at `directory`. `None` if it is anything but such a bundle.
pub fn created_at(directory: &Path, kind: BundleKind) -> Option<SystemTime> {
    #[derive(Deserialize)]
    struct Manifest {
        tool: String,
        kind: BundleKind,
    }
    let path = directory.join(MANIFEST);
    let file = path.symlink_metadata().ok()?;
    if directory.is_symlink() || !file.is_file() || file.len() >= MAX_MANIFEST_BYTES {
        return None;
    }
    let manifest: Manifest = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    file.modified().ok().filter(|_| manifest.tool == "memprof" && manifest.kind == kind)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(directory: &Path) -> Vec<String> {
        let entries = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name());
        let mut names: Vec<_> = entries.map(|name| name.into_string().unwrap()).collect();
        names.sort();
        names
    }

    #[test]
    fn a_bundle_never_replaces_another_and_lists_its_files() {
        let parent = tempfile::tempdir().unwrap();
        for text in ["first", "second"] {
            let bundle = Bundle::begin(parent.path()).unwrap();
            bundle.add("report.txt", text).unwrap();
            bundle.finish(&parent.path().join("b"), BundleKind::Diagnose, json!({})).unwrap();
        }
        let read = |name| fs::read_to_string(parent.path().join(name)).unwrap();

        assert_eq!(names(parent.path()), ["b", "b-2"]);
        assert_eq!([read("b/report.txt"), read("b-2/report.txt")], ["first", "second"]);
        let manifest: Value = serde_json::from_str(&read("b/manifest.json")).unwrap();
        assert_eq!(manifest["files"], json!(["manifest.json", "report.txt"]));
        assert_eq!(manifest["kind"], "diagnose");
    }

    #[test]
    fn an_unfinished_bundle_leaves_nothing() {
        let parent = tempfile::tempdir().unwrap();
        fs::create_dir(parent.path().join("other")).unwrap();
        drop(Bundle::begin(parent.path()).unwrap());
        assert_eq!(names(parent.path()), ["other"]);

        std::mem::forget(Bundle::begin(parent.path()).unwrap());
        remove_drafts(parent.path());
        assert_eq!(names(parent.path()), ["other"]);
    }
}
