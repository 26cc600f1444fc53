//! Asks a job that has imported memprof's Python package to collect garbage and empty its cache.

use std::io::{Read as _, Write as _};
use std::os::linux::net::SocketAddrExt as _;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};
use serde::Deserialize;

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub struct Cleanup {
    pub cleanups: u64,
    pub freed_bytes: u64,
}

/// `None` if the job has no such package. It blocks, as a job can hold the GIL for long.
pub fn ask(pid: u32, own_pid: u32) -> Option<Cleanup> {
    let address = SocketAddr::from_abstract_name(format!("memprof-watchdog-{own_pid}")).ok()?;
    let mut socket = UnixStream::connect_addr(&address).ok()?;
    // Anyone can take a name.
    getsockopt(&socket, sockopt::PeerCredentials).ok().filter(|peer| peer.pid() as u32 == pid)?;
    socket.set_read_timeout(Some(PATIENCE)).and_then(|()| socket.write_all(b"clean\n")).ok()?;
    serde_json::from_reader(socket.take(1024)).ok()
}
