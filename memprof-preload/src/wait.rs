//! Wakes the collector, and waits for it. Each wait has a deadline that the job itself keeps.

use core::ffi::c_int;
use core::mem::offset_of;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use memprof_common::preload::{Config, Control, Entry, HOLD_TIMEOUT_NANOS, SocketName};

use crate::sys::{self, Descriptor, NANOS_PER_SECOND};

/// How often a waiting thread checks that the collector still exists.
const CHECK_NANOS: u64 = NANOS_PER_SECOND / 10;
/// More than the collector takes to look at the rings unasked.
const POLL_NANOS: u64 = NANOS_PER_SECOND / 2;
const ROOM_CHECK_NANOS: u64 = NANOS_PER_SECOND / 100;
/// The limit on a hold that is extended. Without `uprobe_multi`, each probe waits for the links that
/// other programs are closing.
const MAX_HOLD_NANOS: u64 = 60 * NANOS_PER_SECOND;
/// A collector that shows no life for this long is stalled, and records are dropped.
const STALL_NANOS: u64 = NANOS_PER_SECOND;

/// The collector's socket. Each message has a socket of its own, so the job never sees a descriptor.
pub struct Collector<'a>(pub &'a Config);

pub struct Gone;

#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    file: i32,
}

impl Collector<'_> {
    /// A connection wakes it, and leaves the short queue of messages to the rings.
    pub fn wake(&self) {
        connect(libc::SOCK_STREAM, &SocketName::for_identity(self.0.socket));
    }

    /// Also true in another network namespace.
    fn is_unreachable(&self) -> bool {
        connect(libc::SOCK_DGRAM, &SocketName::for_messages(self.0.socket)).is_none()
    }

    /// Whether its sockets belong to this user or to root.
    fn is_genuine(&self) -> bool {
        let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
        let mut size = size_of_val(&peer) as libc::socklen_t;
        let socket = connect(libc::SOCK_STREAM, &SocketName::for_identity(self.0.socket));
        // SAFETY: every pointer outlives the call.
        socket.is_some_and(|socket| unsafe {
            libc::syscall(
                libc::SYS_getsockopt,
                socket.0,
                libc::SOL_SOCKET,
                libc::SO_PEERCRED,
                &raw mut peer,
                &raw mut size,
            ) == 0
                && [0, libc::syscall(libc::SYS_geteuid) as u32].contains(&peer.uid)
        })
    }

    fn send(&self, file: c_int) -> Result<(), i32> {
        let ((mut address, length), mut token) =
            (address(&SocketName::for_messages(self.0.socket)), self.0.token);
        let timeout =
            libc::timeval { tv_sec: (HOLD_TIMEOUT_NANOS / NANOS_PER_SECOND) as _, tv_usec: 0 };
        let socket = open_socket(libc::SOCK_DGRAM).ok_or_else(sys::errno)?;
        // SAFETY: zeros are valid for these structures, and every pointer outlives the calls.
        unsafe {
            let (mut rights, mut message): (Rights, libc::msghdr) = core::mem::zeroed();
            let mut body =
                libc::iovec { iov_base: (&raw mut token).cast(), iov_len: size_of_val(&token) };
            (message.msg_name, message.msg_namelen) = ((&raw mut address).cast(), length);
            (message.msg_iov, message.msg_iovlen) = (&raw mut body, 1);
            rights.header.cmsg_len = offset_of!(Rights, file) + size_of::<i32>();
            (rights.header.cmsg_level, rights.header.cmsg_type) =
                (libc::SOL_SOCKET, libc::SCM_RIGHTS);
            rights.file = file;
            (message.msg_control, message.msg_controllen) =
                ((&raw mut rights).cast(), size_of::<Rights>());
            let (option, size) = (&raw const timeout, size_of_val(&timeout));
            libc::syscall(
                libc::SYS_setsockopt,
                socket.0,
                libc::SOL_SOCKET,
                libc::SO_SNDTIMEO,
                option,
                size,
            );
            let sent =
                libc::syscall(libc::SYS_sendmsg, socket.0, &raw const message, libc::MSG_NOSIGNAL);
            if sent < 0 { Err(sys::errno()) } else { Ok(()) }
        }
    }
}

fn open_socket(kind: i32) -> Option<Descriptor> {
    // SAFETY: the call takes only numbers.
    Descriptor::from_result(unsafe {
        libc::syscall(libc::SYS_socket, libc::AF_UNIX, kind | libc::SOCK_CLOEXEC, 0)
    })
}

fn connect(kind: i32, name: &SocketName) -> Option<Descriptor> {
    let (socket, (address, length)) = (open_socket(kind | libc::SOCK_NONBLOCK)?, address(name));
    // SAFETY: the address outlives the call.
    (unsafe { libc::syscall(libc::SYS_connect, socket.0, &raw const address, length) } == 0)
        .then_some(socket)
}

/// An abstract name starts with a zero.
fn address(name: &SocketName) -> (libc::sockaddr_un, libc::socklen_t) {
    let mut address = libc::sockaddr_un { sun_family: libc::AF_UNIX as _, sun_path: [0; _] };
    address.sun_path[1..].iter_mut().zip(name.as_bytes()).for_each(|(to, &from)| *to = from as _);
    (address, (offset_of!(libc::sockaddr_un, sun_path) + 1 + name.as_bytes().len()) as _)
}

/// Hands the collector the ring's file. False if it cannot be reached.
pub fn register(collector: &Collector, file: c_int) -> bool {
    if !collector.is_genuine() {
        return false;
    }
    let deadline = sys::now() + HOLD_TIMEOUT_NANOS;
    loop {
        match collector.send(file) {
            Err(libc::EINTR) if sys::now() < deadline => {}
            outcome => return outcome.is_ok(),
        }
    }
}

/// False if the collector has gone. After a timeout, no hold is tried until it has caught up.
pub fn hold(collector: &Collector, control: &Control) -> bool {
    let is_released = |hold: u32, released: u32| released.wrapping_sub(hold) as i32 >= 0;
    let hold = control.holds_requested.fetch_add(1, AcqRel).wrapping_add(1);
    let (started, mut extensions) = (sys::now(), control.hold_extensions.load(Relaxed));
    let (mut deadline, beat) = (started + HOLD_TIMEOUT_NANOS, control.heartbeat.load(Relaxed));
    collector.wake();
    loop {
        let released = control.holds_released.load(Acquire);
        if is_released(hold, released) {
            return true;
        }
        // A collector that cannot be woken may still be polling.
        let is_silent =
            sys::now() - started > POLL_NANOS && control.heartbeat.load(Relaxed) == beat;
        if is_silent && collector.is_unreachable() || control.is_closed.load(Relaxed) != 0 {
            return false;
        }
        if !is_released(control.overdue_hold.load(Relaxed), released) {
            return true;
        }
        let (now, latest) = (sys::now(), control.hold_extensions.load(Relaxed));
        if core::mem::replace(&mut extensions, latest) != latest {
            deadline = (now + HOLD_TIMEOUT_NANOS).min(started + MAX_HOLD_NANOS);
        }
        if now >= deadline {
            control.overdue_hold.store(hold, Relaxed);
            return true;
        }
        sys::futex_wait(&control.holds_released, released, CHECK_NANOS);
    }
}

/// Retries `reserve` while the collector is at work. After a timeout, it does not wait again until
/// the collector has read some of this ring.
pub fn for_room(
    collector: &Collector,
    control: &Control,
    stalled_at: &AtomicU64,
    reserve: &dyn Fn() -> Option<Entry>,
) -> Result<Option<Entry>, Gone> {
    let chunks = control.chunks_read.load(Acquire);
    if stalled_at.load(Relaxed) == u64::from(chunks) + 1 {
        return Ok(None);
    }
    collector.wake();
    let (started, mut beat) = (sys::now(), control.heartbeat.load(Relaxed));
    let mut deadline = started + STALL_NANOS;
    loop {
        sys::futex_wait(&control.chunks_read, chunks, ROOM_CHECK_NANOS);
        let (now, latest) = (sys::now(), control.heartbeat.load(Relaxed));
        if let Some(entry) = reserve() {
            return Ok(Some(entry));
        }
        if core::mem::replace(&mut beat, latest) != latest {
            deadline = (now + STALL_NANOS).min(started + HOLD_TIMEOUT_NANOS);
        }
        if now >= deadline {
            stalled_at.store(u64::from(chunks) + 1, Relaxed);
            return if collector.is_unreachable() { Err(Gone) } else { Ok(None) };
        }
    }
}
