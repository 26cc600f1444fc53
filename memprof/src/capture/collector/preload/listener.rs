//! The sockets through which the library hands over a ring, or wakes the collector.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd as _, BorrowedFd};
use std::os::linux::net::SocketAddrExt as _;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

use memprof_common::preload::SocketName;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg, sockopt};

/// A flood of messages must not keep the collector from the rings.
const MAX_MESSAGES_PER_ROUND: usize = 1024;

pub struct Listener {
    socket: UnixDatagram,
    identity: UnixListener,
    token: u64,
}

impl Listener {
    pub fn bind(socket: u64, token: u64) -> io::Result<Self> {
        let address = |name: SocketName| SocketAddr::from_abstract_name(name.as_bytes());
        let identity = UnixListener::bind_addr(&address(SocketName::for_identity(socket))?)?;
        identity.set_nonblocking(true)?;
        let socket = UnixDatagram::bind_addr(&address(SocketName::for_messages(socket))?)?;
        sockopt::set_socket_passcred(&socket, true)?;
        Ok(Self { socket, identity, token })
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.socket.as_fd(), self.identity.as_fd()]
    }

    /// The files that have come, each with its sender's PID in the collector's namespace. That is
    /// 0 if it has none there, which in gVisor is so once it has exited.
    pub fn receive(&self) -> Vec<(u32, File)> {
        self.identity.incoming().take(MAX_MESSAGES_PER_ROUND).map_while(Result::ok).for_each(drop);
        let messages = std::iter::from_fn(|| self.receive_one().ok());
        messages.take(MAX_MESSAGES_PER_ROUND).flatten().collect()
    }

    fn receive_one(&self) -> io::Result<Option<(u32, File)>> {
        let mut space =
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1), ScmCredentials(1))];
        let (mut token, mut control) = ([0; 8], RecvAncillaryBuffer::new(&mut space));
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        recvmsg(&self.socket, &mut [IoSliceMut::new(&mut token)], &mut control, flags)?;
        let (mut pid, mut file) = (None, None);
        for message in control.drain() {
            match message {
                RecvAncillaryMessage::ScmRights(mut files) => file = files.next().map(File::from),
                RecvAncillaryMessage::ScmCredentials(sender) => {
                    pid = Some(sender.pid.as_raw_pid() as u32)
                }
                _ => {}
            }
        }
        Ok(pid.zip(file).filter(|_| u64::from_ne_bytes(token) == self.token))
    }
}
