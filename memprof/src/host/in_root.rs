//! Resolves a path as a process with another root directory would.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd as _, OwnedFd};
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Component, Path};

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// The kernel's `MAXSYMLINKS`.
const MAX_SYMLINKS: usize = 40;
/// Each directory on the way is kept open.
const MAX_DEPTH: usize = 128;
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// An `O_PATH` handle. Neither a symlink nor `..` can lead out of `root`.
pub(super) fn resolve(root: &File, path: &Path) -> io::Result<File> {
    let how = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let handle = match rustix::fs::openat2(root, path, HANDLE, Mode::empty(), how) {
        // gVisor and Linux before 5.6 lack the call, and an older seccomp profile denies it. It also
        // gives up on a `..` whenever anything on the node is renamed or mounted meanwhile.
        Err(Errno::NOSYS | Errno::PERM | Errno::AGAIN) => walk(root, path),
        opened => opened,
    };
    Ok(handle?.into())
}

/// Opens one name at a time, so that the kernel follows no link and no `..` by itself.
fn walk(root: &File, path: &Path) -> Result<OwnedFd, Errno> {
    let (mut rest, mut opened, mut links) = (path.to_owned(), Vec::<OwnedFd>::new(), 0);
    loop {
        let mut components = rest.components();
        let Some(component) = components.next() else { break };
        let mut next = components.as_path().to_owned();
        match component {
            Component::RootDir => opened.clear(),
            Component::ParentDir => drop(opened.pop()),
            Component::CurDir | Component::Prefix(_) => {}
            Component::Normal(_) if opened.len() == MAX_DEPTH => return Err(Errno::NAMETOOLONG),
            Component::Normal(name) => {
                let parent = opened.last().map_or(root.as_fd(), OwnedFd::as_fd);
                let entry =
                    rustix::fs::openat(parent, name, HANDLE | OFlags::NOFOLLOW, Mode::empty())?;
                if FileType::from_raw_mode(rustix::fs::fstat(&entry)?.st_mode).is_symlink() {
                    links += 1;
                    if links > MAX_SYMLINKS {
                        return Err(Errno::LOOP);
                    }
                    let target = rustix::fs::readlinkat(parent, name, Vec::new())?;
                    next = Path::new(OsStr::from_bytes(target.as_bytes())).join(next);
                } else {
                    opened.push(entry);
                }
            }
        }
        rest = next;
    }
    opened.pop().map_or_else(|| rustix::io::fcntl_dupfd_cloexec(root, 0), Ok)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{MetadataExt as _, symlink};

    use super::*;

    #[test]
    fn the_walk_finds_what_the_job_would_and_never_leaves_the_root() {
        let outside = tempfile::tempdir().unwrap();
        let (secret, top) = (outside.path().join("secret"), outside.path().join("root"));
        fs::create_dir_all(top.join("usr/lib")).unwrap();
        fs::write(&secret, "").and_then(|()| fs::write(top.join("usr/lib/a.so"), "")).unwrap();
        for (link, target) in [
            ("lib", "usr/lib"),
            ("usr/lib/absolute", "/lib/a.so"),
            ("usr/up", "../../.."),
            ("escape", secret.to_str().unwrap()),
            ("loop", "loop"),
        ] {
            symlink(target, top.join(link)).unwrap();
        }
        let root = File::open(&top).unwrap();
        let inode = |path: &str| {
            walk(&root, path.as_ref()).map(|it| File::from(it).metadata().unwrap().ino())
        };

        let library = Ok(fs::metadata(top.join("usr/lib/a.so")).unwrap().ino());
        for path in ["/lib/a.so", "lib/./absolute", "/lib/../lib/a.so", "/../usr/up/lib/a.so"] {
            assert_eq!(inode(path), library, "{path}");
        }
        for path in ["/../secret", "/usr/up/secret", "/escape"] {
            assert_eq!(inode(path), Err(Errno::NOENT), "{path}");
        }
        assert_eq!(inode("/usr/up"), Ok(root.metadata().unwrap().ino()));
        assert_eq!([inode("/loop"), inode("/lib/a.so/x")], [Err(Errno::LOOP), Err(Errno::NOTDIR)]);
    }
}
