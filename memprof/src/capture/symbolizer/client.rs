//! The collector's end: starts a symbolizer, and asks it about one instruction at a time.

use std::fs::File;
use std::io::{Read as _, Write as _};
use std::os::fd::{AsFd as _, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt as _, ExitStatusExt as _};
use std::process::{Child, Command, Stdio};
use std::thread;

use anyhow::{Result, anyhow};

use super::protocol::{REQUEST_TIMEOUT, SymbolReply, SymbolRequest};
use crate::capture::protocol;
use crate::host::descriptor::send_file;
use crate::host::{JobUser, exit_status};

const MAX_REPLY_BYTES: u64 = 1 << 20;

pub struct Symbolizer {
    socket: UnixStream,
    child: Option<Child>,
}

impl Symbolizer {
    /// It runs as `job` if there is one and it can, and otherwise as `uid`.
    pub fn start(uid: u32, job: Option<&JobUser>) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let is_verbose = log::log_enabled!(log::Level::Debug);
        // This path still works after an upgrade has replaced the file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("memprof").args(["symbolize", &uid.to_string()]).env_clear();
        command.args(is_verbose.then_some("--verbose")).stdin(OwnedFd::from(theirs));
        command.stdout(Stdio::null()).stderr(if is_verbose {
            Stdio::inherit()
        } else {
            Stdio::null()
        });
        let mut symbolizer = Self { socket, child: Some(command.spawn()?) };
        drop(command);
        send_file(&symbolizer.socket, job.and_then(JobUser::namespace))?;
        symbolizer.socket.write_all(&protocol::encode(&job.map(|job| &job.ids))?)?;
        Ok(symbolizer)
    }

    /// Blocks, and gives `None` if the offset is not in the file's code. After an error, this
    /// symbolizer has exited.
    pub fn look_up(
        &mut self,
        file: &File,
        offset: u64,
        path: String,
    ) -> Result<Option<SymbolReply>> {
        self.exchange(file, &SymbolRequest { offset, path }).map_err(|error| {
            let _ = self.socket.shutdown(std::net::Shutdown::Both);
            match self.child.take().and_then(|mut child| child.wait().ok()) {
                Some(status) if status.signal() == Some(libc::SIGALRM) => {
                    anyhow!("parsing it took more than {} s", REQUEST_TIMEOUT.as_secs())
                }
                Some(status) if status.signal() == Some(libc::SIGBUS) => {
                    anyhow!("it was truncated while it was being read")
                }
                Some(status) => anyhow!("its parser {}", exit_status(status.into_raw())),
                None => error,
            }
        })
    }

    fn exchange(&mut self, file: &File, request: &SymbolRequest) -> Result<Option<SymbolReply>> {
        send_file(&self.socket, Some(file.as_fd()))?;
        self.socket.write_all(&protocol::encode(request)?)?;
        Ok(protocol::receive(&mut (&self.socket).take(MAX_REPLY_BYTES))?)
    }
}

impl Drop for Symbolizer {
    /// The process exits when its socket closes, which can wait for the files that it has open.
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = thread::Builder::new().name("reaper".into()).spawn(move || child.wait());
        }
    }
}
