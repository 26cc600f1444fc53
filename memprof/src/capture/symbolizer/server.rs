//! The symbolizer process: gives up its privileges, and then answers requests.

use std::io::Write as _;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{self, Gid, Uid, alarm};
use rustc_hash::FxHashMap;

use super::protocol::{REQUEST_TIMEOUT, SymbolReply, SymbolRequest};
use crate::binary::{Module, UnwindContext, UnwindRule};
use crate::capture::protocol;
use crate::host::descriptor::receive_file;
use crate::host::{FileVersion, JobIds, JobUser, drop_capabilities};

const NO_GROUP: Gid = Gid::from_raw(65534);
const MAX_HEAP_BYTES: u64 = 2 << 30;
const MAX_INLINED_FRAMES: usize = 64;

/// Serves the collector on `socket`, until the socket closes. It does so as the job that the
/// collector names, or else as the user `uid`.
pub fn serve_symbols(mut socket: UnixStream, uid: u32) -> Result<()> {
    let namespace = receive_file(&socket)?;
    let job: Option<JobIds> = protocol::receive(&mut socket)?;
    drop_privileges(Uid::from_raw(uid), job.map(|ids| JobUser::new(ids, namespace)))?;
    // The collector may have blocked every signal, and the timeout is one.
    SigSet::from(Signal::SIGALRM).thread_unblock()?;
    let (mut modules, mut context) = (FxHashMap::default(), UnwindContext::default());
    while let Some(file) = receive_file(&socket)? {
        alarm::set(REQUEST_TIMEOUT.as_secs() as u32);
        let SymbolRequest { offset, path } = protocol::receive(&mut socket)?;
        let module = modules.entry(FileVersion::of(&file)?).or_insert_with(|| {
            Module::read(file).inspect_err(|error| log::debug!("{path}: {error:#}")).ok()
        });
        let reply = module.as_ref().and_then(|module| {
            let address = module.address(offset)?;
            let mut frames = module.frames(&context, address, &path);
            frames.drain(..frames.len().saturating_sub(MAX_INLINED_FRAMES));
            Some(SymbolReply { frames, rule: UnwindRule::find(module, &mut context, address) })
        });
        socket.write_all(&protocol::encode(&reply)?)?;
        alarm::cancel();
    }
    Ok(())
}

fn drop_privileges(uid: Uid, job: Option<JobUser>) -> Result<()> {
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    // This fails only under a lower limit.
    let _ = setrlimit(Resource::RLIMIT_DATA, MAX_HEAP_BYTES, MAX_HEAP_BYTES);
    match job.map(|job| job.assume_for_good()) {
        Some(Ok(())) => return Ok(()),
        Some(Err(error)) => log::debug!("the symbolizer cannot become the job's user: {error}"),
        None => {}
    }
    // Without CAP_SETUID the user stays as it is, but still loses every capability.
    let changed = unistd::setgroups(&[])
        .and_then(|()| unistd::setresgid(NO_GROUP, NO_GROUP, NO_GROUP))
        .and_then(|()| unistd::setresuid(uid, uid, uid));
    if let Err(error) = changed {
        log::debug!("the symbolizer cannot become user {uid}: {error}");
    }
    Ok(drop_capabilities()?)
}
