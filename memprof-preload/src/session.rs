//! One process's connection to the collector: its ring, and what it has sent so far.
//!
//! A session is opened at the first need. A forked child starts without one, so a fork costs nothing.

use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};

use memprof_common::offsets::PTHREAD_TID;
use memprof_common::preload::{Config, Control, Entry, Group, HOOKS, Ring};
use memprof_common::{Cookie, Header};

use crate::shared_file::SharedFile;
use crate::sys::{self, Descriptor};
use crate::wait::{self, Collector};
use crate::{arch, slots};

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
/// The collector polls slowly, and is woken once this many chunks are unread.
const WAKE_CHUNKS: usize = 6;
const PREFETCH_BYTES: usize = 256;
const RECENT_STACKS: usize = 1 << 9;
const SENT_STACKS: usize = 1 << 15;
const SENT_CODE: usize = 1 << 13;
/// From `linux/prctl.h`.
const PR_SET_PTRACER: i32 = 0x5961_6d61;

static SETTINGS: AtomicPtr<Settings> = AtomicPtr::new(ptr::null_mut());
/// The session whose ring the collector has been sent.
static SESSION: AtomicPtr<Session> = AtomicPtr::new(ptr::null_mut());
/// The same, from before it is sent.
static CHOSEN: AtomicPtr<Session> = AtomicPtr::new(ptr::null_mut());
/// In a forked child, the session that was current.
static PARENT: AtomicPtr<Session> = AtomicPtr::new(ptr::null_mut());
/// The process that has named its reader.
static READABLE: AtomicU32 = AtomicU32::new(0);

/// They outlast a fork.
pub struct Settings {
    pub config: Config,
    /// The collector cannot be reached, so no session is tried again.
    is_unreachable: AtomicBool,
    /// See [`Control::python`] and the two addresses beside it.
    pub interpreter: [AtomicU64; 3],
}

/// It lies in zeroed pages of its own, which are never unmapped.
#[repr(C)]
pub struct Session {
    pub settings: &'static Settings,
    pub ring: Ring,
    pub pid: u32,
    pub opened: u64,
    pub is_fork: bool,
    pub reports_tensors: bool,
    /// The C library keeps each thread's id where glibc does, so it takes no system call.
    has_thread_ids: bool,
    /// The collector has been asked to look at the libraries.
    pub has_announced: AtomicBool,
    pub has_used_gpu: AtomicBool,
    pub has_finalized: AtomicBool,
    /// [`Control::chunks_read`] plus one, when a wait for room last timed out.
    pub stalled_at: AtomicU64,
    /// How many of the code objects that were sent have been freed.
    pub epoch: AtomicU64,
    /// The code object that calls a `torch.nn.Module`, once it has been on a stack.
    pub module_call: AtomicU64,
    /// The last stacks that were seen, which a step finds in the cache.
    pub recent_stacks: [AtomicU64; RECENT_STACKS],
    pub sent_stacks: [AtomicU64; SENT_STACKS],
    pub sent_code: [AtomicU64; SENT_CODE],
    /// A bit for the hash of each code object that was ever sent, since `sent_code` forgets.
    pub ever_sent_code: [AtomicU64; SENT_CODE / 8],
    /// The ring's, which is open until it has been sent.
    file: SharedFile,
}

pub fn settings() -> Option<&'static Settings> {
    // SAFETY: it is null, or in pages that are never unmapped.
    unsafe { SETTINGS.load(Acquire).as_ref() }
}

/// Starts to serve a collector, in place of any other.
pub fn configure(config: Config) -> Option<&'static Settings> {
    CHOSEN.store(ptr::null_mut(), Release);
    if let Some(old) = stored() {
        let (start, length) = old.ring.mapping();
        SESSION.store(ptr::null_mut(), Release);
        // SAFETY: a thread that is still writing there finds an empty ring.
        unsafe { sys::map(Some(start), length, READ_WRITE, None) };
    }
    // SAFETY: the pages are new, and large enough.
    let settings = unsafe {
        let settings = sys::map(None, size_of::<Settings>(), READ_WRITE, None)?.cast::<Settings>();
        settings.write(Settings {
            config,
            is_unreachable: false.into(),
            interpreter: <_>::default(),
        });
        settings
    };
    allow_reader(&config);
    PARENT.store(ptr::null_mut(), Relaxed);
    SETTINGS.store(settings.as_ptr(), Release);
    self::settings()
}

#[inline(always)]
fn stored() -> Option<&'static Session> {
    // SAFETY: it is null, or in pages that are never unmapped.
    unsafe { SESSION.load(Acquire).as_ref() }
}

/// The session, if it has been opened and is still read.
#[inline(always)]
pub fn existing() -> Option<&'static Session> {
    stored().filter(|session| session.is_open())
}

/// The session, which is opened if need be.
#[inline(always)]
pub fn current() -> Option<&'static Session> {
    stored().or_else(|| sys::keeping_errno(open)).filter(|session| session.is_open())
}

/// Runs in a forked child. The parent's ring stays mapped, in case the fork interrupted a hook.
pub fn on_fork() {
    CHOSEN.store(ptr::null_mut(), Relaxed);
    // SAFETY: it is null, or in pages that are never unmapped.
    let Some(parent) = (unsafe { SESSION.swap(ptr::null_mut(), AcqRel).as_ref() }) else { return };
    PARENT.store(ptr::from_ref(parent).cast_mut(), Relaxed);
    parent.settings.is_unreachable.fetch_or(!parent.is_open(), Relaxed);
}

fn parent() -> Option<&'static Session> {
    // SAFETY: it is null, or in pages that are never unmapped.
    unsafe { PARENT.load(Relaxed).as_ref() }
}

/// Yama lets only ancestors read a process, and the collector is a sibling. A process has one such
/// setting, so it is made once and early, and the job's own wins: MPI needs its peers to read it.
fn allow_reader(config: &Config) {
    if config.reader != 0 && READABLE.swap(sys::pid(), Relaxed) != sys::pid() {
        // SAFETY: the call takes only numbers.
        unsafe {
            libc::syscall(
                libc::SYS_prctl,
                PR_SET_PTRACER,
                u64::from(config.reader),
                0_u64,
                0_u64,
                0_u64,
            )
        };
    }
}

/// The collector awaits a fork's hooks, and learns through its parent that they will never report.
fn give_up(settings: &Settings) {
    settings.is_unreachable.store(true, Relaxed);
    parent().inspect(|parent| _ = parent.control().lost.fetch_add(1, Relaxed));
}

/// Each thread that gets here sends the ring itself. If it left that to another, which may not run
/// again before the process ends, all that it writes could be lost unnoticed.
#[cold]
fn open() -> Option<&'static Session> {
    let settings = settings().filter(|it| !it.is_unreachable.load(Relaxed))?;
    let Some(own) = create(settings) else {
        give_up(settings);
        return None;
    };
    let Some(session) = choose(own) else { return stored() };
    allow_reader(&settings.config);
    if !wait::register(&Collector(&settings.config), session.file.descriptor()) {
        give_up(settings);
        session.close();
    }
    SESSION.store(ptr::from_ref(session).cast_mut(), Release);
    session.file.release();
    Some(session)
}

/// The first thread's session, with its file acquired. `None` if that has been sent already.
fn choose(own: NonNull<Session>) -> Option<&'static Session> {
    let outcome = CHOSEN.compare_exchange(ptr::null_mut(), own.as_ptr(), AcqRel, Acquire);
    // SAFETY: the chosen one is never unmapped, and no other thread has seen one that is not.
    unsafe {
        let Err(other) = outcome else { return Some(own.as_ref()) };
        let (start, length) = own.as_ref().ring.mapping();
        own.as_ref().file.release();
        sys::unmap(start, length);
        sys::unmap(own.cast(), size_of::<Session>());
        other.as_ref().filter(|other| other.file.acquire())
    }
}

fn create(settings: &'static Settings) -> Option<NonNull<Session>> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointers outlive the calls, and both mappings are new and large enough.
    unsafe {
        // Growing a file past this limit would kill the job.
        libc::getrlimit(libc::RLIMIT_FSIZE, &raw mut limit);
        let wanted = u64::from(settings.config.ring_bytes).min(limit.rlim_cur / 2);
        let length =
            Some(Ring::mapping_bytes(wanted as usize)).filter(|&it| it as u64 <= limit.rlim_cur)?;

        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        let file = Descriptor::from_result(libc::syscall(
            libc::SYS_memfd_create,
            c"memprof".as_ptr(),
            flags,
        ))?;
        // A file that could shrink could crash its reader.
        let is_sized = libc::syscall(libc::SYS_ftruncate, file.0, length) == 0
            && libc::syscall(libc::SYS_fcntl, file.0, libc::F_ADD_SEALS, libc::F_SEAL_SHRINK) == 0;
        let start = is_sized.then(|| sys::map(None, length, READ_WRITE, Some(&file)))??;
        // A core dump would fill the whole ring with zeros first.
        libc::syscall(libc::SYS_madvise, start.as_ptr(), length, libc::MADV_DONTDUMP);

        let session = sys::map(None, size_of::<Session>(), READ_WRITE, None)?.cast::<Session>();
        let (fields, forked_from) = (session.as_ptr(), parent().map_or(0, |it| it.pid));
        (&raw mut (*fields).settings).write(settings);
        (&raw mut (*fields).ring).write(Ring::new(start, length)?);
        (&raw mut (*fields).file).write(SharedFile::new(file));
        ((*fields).pid, (*fields).opened, (*fields).is_fork) =
            (sys::pid(), sys::now(), forked_from != 0);

        (*fields).has_thread_ids = sys::is_readable(libc::pthread_self() + PTHREAD_TID)
            && arch::stored_thread_id() == sys::thread_id();
        (*fields).reports_tensors = settings.config.reports(Group::Tensor);

        let control = session.as_ref().control();
        control.pid.store((*fields).pid, Relaxed);
        control.opened.store((*fields).opened, Relaxed);
        control.forked_from.store(forked_from, Relaxed);
        session.as_ref().describe();
        Some(session)
    }
}

impl Session {
    #[inline(always)]
    pub fn config(&self) -> &Config {
        &self.settings.config
    }

    #[inline(always)]
    pub fn control(&self) -> &Control {
        self.ring.control()
    }

    #[inline(always)]
    fn is_open(&self) -> bool {
        self.control().is_closed.load(Relaxed) == 0
    }

    /// If the collector is still there after all, it learns that events are missing.
    fn close(&self) {
        self.control().lost.fetch_add(1, Relaxed);
        self.control().is_closed.store(1, Relaxed);
    }

    fn wake(&self) {
        Collector(self.config()).wake()
    }

    fn describe(&self) {
        let control = self.control();
        let reported =
            HOOKS.iter().enumerate().filter(|(_, hook)| self.config().reports(hook.group));
        let reported = reported.fold(0, |bits, (index, _)| bits | 1 << index);
        control.reporting.store(reported & slots::INSTALLED.load(Relaxed), Relaxed);
        let [python, code_type, runtime] =
            self.settings.interpreter.each_ref().map(|it| it.load(Relaxed));
        control.code_type.store(code_type, Relaxed);
        control.runtime.store(runtime, Relaxed);
        control.python.store(python as u32, Release);
    }

    /// Has the collector look at the libraries, and attach its probes, before any of them runs.
    #[cold]
    pub fn announce(&self) {
        self.describe();
        self.control().loaded.store(sys::now(), Release);
        self.hold();
        self.has_announced.store(true, Relaxed);
    }

    /// Waits until the collector has handled all that has happened. Without holds it only wakes it.
    #[cold]
    pub fn hold(&self) {
        if !self.config().holds {
            sys::keeping_errno(|| self.wake());
        } else if !sys::keeping_errno(|| wait::hold(&Collector(self.config()), self.control())) {
            self.close();
        }
    }

    #[inline(always)]
    pub fn thread_id(&self) -> u32 {
        // SAFETY: another thread of this process has been seen to have it there.
        if self.has_thread_ids { unsafe { arch::stored_thread_id() } } else { sys::thread_id() }
    }

    /// `address` is the hooked function's.
    #[inline(always)]
    pub fn header(&self, hook: usize, address: usize) -> Header {
        let cookie = Cookie::new(0, hook as u8, HOOKS[hook].flags, HOOKS[hook].parameter);
        Header {
            time: sys::now(),
            cookie,
            pid: self.pid,
            thread: self.thread_id(),
            address: address as u64,
        }
    }

    /// Reserves the first `length` bytes of a `T`. A full ring is waited for while it is being read.
    #[inline(always)]
    pub fn reserve<T>(&self, length: usize) -> Option<Entry> {
        self.ring
            .reserve::<T>(length)
            .or_else(|| self.wait_for_room(&|| self.ring.reserve::<T>(length)))
    }

    #[cold]
    fn wait_for_room(&self, reserve: &dyn Fn() -> Option<Entry>) -> Option<Entry> {
        let collector = Collector(self.config());
        sys::keeping_errno(|| wait::for_room(&collector, self.control(), &self.stalled_at, reserve))
            .inspect_err(|wait::Gone| self.close())
            .ok()?
    }

    /// Sends an event's record, or counts its loss.
    #[inline(always)]
    pub fn send<T: Copy>(&self, record: &T) {
        let Some(entry) = self.reserve::<T>(size_of::<T>()) else {
            self.control().lost.fetch_add(1, Relaxed);
            return;
        };
        // SAFETY: the entry has room for it, and records need no more than a word's alignment.
        unsafe { entry.start().cast::<T>().write(*record) };
        // The collector has zeroed these lines, and the job's next lock would wait for them to come over.
        arch::prefetch_for_write(entry.start().wrapping_add(PREFETCH_BYTES));
        let is_behind =
            self.ring.chunk_started_by(&entry).is_some_and(|chunk| chunk >= WAKE_CHUNKS);
        entry.submit();
        if is_behind {
            sys::keeping_errno(|| self.wake());
        }
    }

    /// Sends a record that `fill` writes in place, over zeros. False if there was no room.
    pub fn send_with<T: bytemuck::Pod>(&self, fill: impl FnOnce(&mut T)) -> bool {
        let Some(entry) = self.reserve::<T>(size_of::<T>()) else { return false };
        // SAFETY: the entry is a whole `T` of zeros, and ours until it is submitted.
        fill(unsafe { &mut *entry.start().cast() });
        entry.submit();
        true
    }
}
