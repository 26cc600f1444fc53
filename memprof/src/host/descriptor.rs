//! Passes an open file to another process, over a Unix socket.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd as _, BorrowedFd, FromRawFd as _, RawFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// Sends one byte, which carries `file` if there is one.
pub fn send_file(socket: &UnixStream, file: Option<BorrowedFd>) -> io::Result<()> {
    let descriptor = file.map(|file| [file.as_raw_fd()]);
    let control = descriptor.as_ref().map(|it| ControlMessage::ScmRights(it));
    let (socket, flags) = (socket.as_raw_fd(), MsgFlags::MSG_NOSIGNAL);
    sendmsg::<()>(socket, &[IoSlice::new(&[0])], control.as_slice(), flags, None)?;
    Ok(())
}

/// `None` if the byte carries no file, or the socket has closed.
pub fn receive_file(socket: &UnixStream) -> io::Result<Option<File>> {
    let (mut byte, mut control) = ([0], nix::cmsg_space!(RawFd));
    let (mut data, flags) = ([IoSliceMut::new(&mut byte)], MsgFlags::MSG_CMSG_CLOEXEC);
    let take = |control| match control {
        // SAFETY: the kernel has just installed this descriptor, and nothing else owns it.
        ControlMessageOwned::ScmRights(all) => Some(unsafe { File::from_raw_fd(*all.first()?) }),
        _ => None,
    };
    loop {
        match recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut control), flags) {
            Err(Errno::EINTR) => {}
            message => return Ok(message?.cmsgs()?.find_map(take)),
        }
    }
}
