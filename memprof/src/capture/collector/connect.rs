//! The collector's end of the socket to memprof.

use std::io;
use std::os::fd::AsFd as _;
use std::os::linux::net::SocketAddrExt as _;
use std::os::unix::net::{SocketAddr, UnixStream};

use anyhow::{Result, anyhow};
use nix::unistd::{self, ForkResult};

/// Returns the socket on standard input. Given a `name`, it connects to that abstract socket
/// instead and forks into the background, so that sudo exits.
pub fn connect_to_memprof(name: Option<&str>) -> Result<UnixStream> {
    let Some(name) = name else {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket
            .local_addr()
            .map_err(|_| anyhow!("this command is for memprof's own use; try `memprof track`"))?;
        return Ok(socket);
    };
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    // The collector must survive the hangup of sudo's terminal.
    // SAFETY: ignoring a signal installs no handler.
    unsafe {
        nix::sys::signal::signal(nix::sys::signal::SIGHUP, nix::sys::signal::SigHandler::SigIgn)
    }?;
    // SAFETY: there is one thread so far.
    if let ForkResult::Parent { .. } = unsafe { unistd::fork() }? {
        std::process::exit(0);
    }
    Ok(socket)
}
