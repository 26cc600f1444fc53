//! Opens a file from a child process that has become the job's user.
//!
//! FUSE admits only the user who mounted it or, with `allow_other`, only the processes in the
//! mount's user namespace (`fuse_allow_current_process` in `fs/fuse/dir.c`). That shuts out root.
//! A thread cannot enter a user namespace, so it takes a process. The check is made by `open` and
//! `stat`, and not by `read`, so memprof can read the file that the child hands back.

use std::fs::{self, File};
use std::io::{self, Read as _, Write as _};
use std::os::fd::{AsFd as _, AsRawFd as _, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork};

use super::descriptor::{receive_file, send_file};
use super::file_version::FileStatus;
use super::job_user::JobUser;

const MAX_REPLY_BYTES: u64 = 1024;

/// An error is its number, if it has one, and its text.
type Reply = Result<FileStatus, (Option<i32>, String)>;

/// Runs `open` in the child, where `start` is the only one of memprof's files that is still open.
/// Another thread may have held any lock but `malloc`'s at the fork, so `open` must not log.
pub(super) fn open_as(
    user: &JobUser,
    start: BorrowedFd,
    open: impl FnOnce() -> io::Result<(File, FileStatus)>,
) -> io::Result<(File, FileStatus)> {
    let (socket, theirs) = UnixStream::pair()?;
    // The user can signal the child, in which memprof's handlers must not run.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: the child only allocates and makes system calls, and never returns.
    let forked = unsafe { fork() };
    let child = match forked {
        Ok(ForkResult::Child) => {
            let _ = catch_unwind(AssertUnwindSafe(|| serve(&theirs, user, start, open)));
            // SAFETY: the call has no preconditions.
            unsafe { libc::_exit(0) }
        }
        Ok(ForkResult::Parent { child }) => Ok(child),
        Err(error) => Err(error),
    };
    drop(theirs);
    mask.thread_set_mask()?;
    let (child, opened) = (child?, receive(&socket));
    while waitpid(child, None) == Err(Errno::EINTR) {}
    opened
}

fn receive(socket: &UnixStream) -> io::Result<(File, FileStatus)> {
    let (file, mut bytes) = (receive_file(socket)?, Vec::new());
    socket.take(MAX_REPLY_BYTES).read_to_end(&mut bytes)?;
    match (postcard::from_bytes::<Reply>(&bytes), file) {
        (Ok(Ok(status)), Some(file)) => Ok((file, status)),
        (Ok(Err((Some(number), _))), _) => Err(io::Error::from_raw_os_error(number)),
        (Ok(Err((None, text))), _) => Err(io::Error::other(text)),
        _ => Err(io::Error::other("the process that was to open it was killed")),
    }
}

fn serve(
    mut socket: &UnixStream,
    user: &JobUser,
    start: BorrowedFd,
    open: impl FnOnce() -> io::Result<(File, FileStatus)>,
) -> io::Result<()> {
    // The child must not outlive memprof, even if a close hangs or the user stops it.
    let die_with_parent = || nix::sys::prctl::set_pdeathsig(Signal::SIGKILL);
    die_with_parent()?;
    let kept = [socket.as_fd(), start].into_iter().chain(user.namespace());
    let opened = close_all_but(&Vec::from_iter(kept.map(|it| it.as_raw_fd()))).and_then(|()| {
        user.assume_for_good().map_err(|_| Errno::EACCES)?;
        // A change of user clears the signal.
        die_with_parent()?;
        open()
    });
    send_file(socket, opened.as_ref().ok().map(|(file, _)| file.as_fd()))?;
    let reply: Reply =
        opened.map(|(_, status)| status).map_err(|it| (it.raw_os_error(), it.to_string()));
    socket.write_all(&postcard::to_stdvec(&reply).map_err(io::Error::other)?)?;
    // Another thread's child may hold a copy of this end.
    socket.shutdown(std::net::Shutdown::Write)
}

/// `close_range` needs Linux 5.9.
fn close_all_but(kept: &[RawFd]) -> io::Result<()> {
    let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let mut open: Vec<RawFd> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    // Closing a file can wait for another job's FUSE server, so probes and sockets go first.
    open.sort_by_cached_key(|it| {
        fs::read_link(format!("/proc/self/fd/{it}")).is_ok_and(|target| target.is_absolute())
    });
    for descriptor in open.into_iter().filter(|it| !kept.contains(it)) {
        // SAFETY: the child exits without using or dropping the owners of these.
        unsafe { libc::close(descriptor) };
    }
    Ok(())
}
