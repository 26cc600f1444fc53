//! Asks a job that has imported memprof's Python package to collect garbage and empty its cache.

use std::io::{Read as _, Write as _};
use std::os::linux::net::SocketAddrExt as _;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};
use serde::Deserialize;

const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub struct CleanupReply {
    pub cleanups: u64,
    pub freed_bytes: u64,
}

/// `None` if the job has no such package. This blocks, as a job can hold the GIL for long.
pub fn request(pid: u32, container_pid: u32) -> Option<CleanupReply> {
    let address =
        SocketAddr::from_abstract_name(format!("memprof-watchdog-{container_pid}")).ok()?;
    let mut socket = UnixStream::connect_addr(&address).ok()?;
    // Any process can bind an abstract name, so check who did.
    getsockopt(&socket, sockopt::PeerCredentials).ok().filter(|peer| peer.pid() as u32 == pid)?;
    socket
        .set_read_timeout(Some(REPLY_TIMEOUT))
        .and_then(|()| socket.write_all(b"clean\n"))
        .ok()?;
    serde_json::from_reader(socket.take(1024)).ok()
}
