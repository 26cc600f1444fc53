//! The kernel's side of tracing: the eBPF programs, their ring buffer, and process events.

mod activity;
mod links;
mod multi;
mod program;
mod ring;
mod seccomp;
mod task_layout;
mod watcher;

use std::fs::File;
use std::num::NonZeroU32;
use std::os::fd::AsRawFd as _;
use std::os::unix::fs::MetadataExt as _;

use anyhow::{Context as _, Result, anyhow, ensure};
use aya::maps::{Array, HashMap, MapData};
use aya::programs::UProbe;
use aya::programs::uprobe::{UProbeAttachPoint, UProbeScope};
use aya::util::KernelVersion;
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use memprof_common::{Cookie, Interpreter, Settings, TracedInterpreter, python};

pub use self::activity::AttachActivity;
pub use self::links::{Link, LinkCloser};
pub use self::program::Program;
pub use self::ring::RingBuffer;
pub use self::seccomp::return_probes_are_safe;
pub use self::watcher::ProcessWatcher;
use crate::host::confinement;
use crate::model::HostInfo;

/// The object is committed, so a build needs no eBPF toolchain. `cargo xtask build-ebpf` rebuilds
/// it.
const OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../ebpf/memprof.bpf.o");
/// The inode number of the initial PID namespace.
const PROC_PID_INIT_INO: u64 = 0xefff_fffc;

pub struct Programs {
    pub activity: AttachActivity,
    ebpf: Ebpf,
    /// `None` where each probe needs a perf event of its own.
    multi: Option<multi::MultiPrograms>,
    /// Each process's interpreter by PID, or why this kernel cannot give Python stacks.
    interpreters: Result<HashMap<MapData, u32, [u64; 8]>, String>,
    last_seed: u64,
}

/// Checks that this process can load the probes. The error gives the cause and the fix.
pub fn check_probes() -> Result<()> {
    load(1 << 12, true).map(drop)
}

/// Loads the programs, without attaching them. The error gives the cause and the fix.
pub fn load(ring_bytes: u32, allow_multi: bool) -> Result<(Programs, RingBuffer, ProcessWatcher)> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "probes are off on {}, as the kernel's uprobes have corrupted GPU jobs on Arm. Only \
         `memprof run` traces allocations here, and only PyTorch's",
        std::env::consts::ARCH
    );
    ensure!(!confinement::is_in_gvisor(), confinement::NO_PROBES_IN_GVISOR);
    let attempt = || {
        // Enterprise kernels backport what we need, so only older ones are refused untried.
        ensure!(!is_older_than(4, 18), "it has no BPF ring buffer");
        let (programs, ring) = Programs::load(ring_bytes, allow_multi)?;
        Ok((programs, ring, ProcessWatcher::open()?))
    };
    attempt().map_err(|error| explain(&error))
}

fn is_older_than(major: u8, minor: u8) -> bool {
    KernelVersion::current().is_ok_and(|version| version < KernelVersion::new(major, minor, 0))
}

fn explain(error: &anyhow::Error) -> anyhow::Error {
    log::debug!("{error:?}");
    let cause = error.root_cause();
    let errno = cause.downcast_ref::<std::io::Error>().and_then(std::io::Error::raw_os_error);
    let is_root = nix::unistd::geteuid().is_root();
    if !is_root && matches!(errno, Some(libc::EPERM | libc::EACCES)) {
        anyhow!("probes need root. Add --sudo, which runs only memprof's collector as root")
    } else if is_older_than(5, 15) {
        let release = HostInfo::describe().kernel.unwrap_or_default();
        anyhow!("kernel {release} is too old for probes ({cause}). Use Linux 5.15 or later")
    } else if errno == Some(libc::EPERM) {
        anyhow!(
            "the kernel refuses eBPF even to root here ({cause}). In a container, run it with --privileged \
             and --pid=host; on a host, check that the kernel is not in lockdown"
        )
    } else {
        anyhow!(
            "the kernel rejected memprof's probes ({cause}). It needs CONFIG_BPF_EVENTS and CONFIG_UPROBE_EVENTS; -v shows more"
        )
    }
}

impl Programs {
    fn load(ring_bytes: u32, allow_multi: bool) -> Result<(Self, RingBuffer)> {
        // A verifier log of every instruction would take minutes.
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .verifier_log_level(VerifierLogLevel::STATS)
            .map_max_entries("RING", ring_bytes)
            .load(OBJECT)?;

        let thread_pointer = task_layout::thread_pointer_offset();
        let mut settings = Settings {
            thread_pointer_offset: *thread_pointer.as_ref().unwrap_or(&0),
            ..Settings::default()
        };
        let namespace = std::fs::metadata("/proc/self/ns/pid")?;
        if namespace.ino() != PROC_PID_INIT_INO {
            (settings.namespace_device, settings.namespace_inode) =
                (namespace.dev(), namespace.ino());
        }
        Array::<_, [u64; 3]>::try_from(ebpf.map_mut("SETTINGS").context("no map")?)?.set(
            0,
            bytemuck::cast::<_, [u64; 3]>(settings),
            0,
        )?;

        let multi = allow_multi.then(|| multi::MultiPrograms::load(OBJECT, &ebpf));
        let multi = multi.and_then(|loaded| {
            loaded.inspect_err(|error| log::debug!("no uprobe_multi: {error:#}")).ok()
        });
        let interpreters = match thread_pointer {
            Ok(_) => Ok(ebpf.take_map("INTERPRETERS").context("no map")?.try_into()?),
            Err(error) => Err(format!(
                "they need the kernel's type information, CONFIG_DEBUG_INFO_BTF ({error})"
            )),
        };
        let activity = AttachActivity::default();
        let mut programs = Self { activity, ebpf, multi, interpreters, last_seed: 0 };
        if programs.multi.is_none() {
            for program in Program::ALL {
                programs.uprobe(program)?.load()?;
            }
        }
        let ring = RingBuffer::take(&mut programs.ebpf)?;
        Ok((programs, ring))
    }

    fn uprobe(&mut self, program: Program) -> Result<&mut UProbe> {
        Ok(self.ebpf.program_mut(program.name()).context("no program")?.try_into()?)
    }

    /// Makes the kernel attach a Python stack to this process's hits. The error says why it cannot.
    pub fn register_interpreter(
        &mut self,
        pid: u32,
        layout: python::Layout,
        collecting_flag: [u64; 2],
    ) -> Result<(), String> {
        self.last_seed += 1;
        let interpreter = Interpreter {
            layout,
            seed: python::mix(0, self.last_seed),
            epoch: 0,
            collecting_flag,
            main: 0,
        };
        let interpreters = self.interpreters.as_mut().map_err(|reason| reason.clone())?;
        interpreters
            .insert(
                pid,
                bytemuck::cast::<_, [u64; 8]>(TracedInterpreter { interpreter, module_call: 0 }),
                0,
            )
            .map_err(|error| error.to_string())
    }

    pub fn unregister_interpreter(&mut self, pid: u32) {
        if let Ok(interpreters) = &mut self.interpreters {
            // Most processes have none.
            let _ = interpreters.remove(&pid);
        }
    }

    /// Attaches `program` at offsets of `file`, for one process or for all, and adds to `links`.
    pub fn attach(
        &mut self,
        program: Program,
        file: &File,
        points: &[(u64, Cookie)],
        pid: Option<NonZeroU32>,
        links: &mut Vec<Link>,
    ) -> Result<()> {
        // This names the open file, even in another mount namespace or deleted.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        if let Some(multi) = &self.multi {
            links.push(Link::Multi(multi.attach(program, &path, points, pid)?));
            return Ok(());
        }
        for &(offset, cookie) in points {
            self.activity.mark();
            let uprobe = self.uprobe(program)?;
            let point = UProbeAttachPoint { location: offset.into(), cookie: Some(cookie.0) };
            let id = uprobe.attach(
                point,
                &path,
                pid.map_or(UProbeScope::AllProcesses, UProbeScope::OneProcess),
            )?;
            links.push(Link::Perf(uprobe.take_link(id)?));
        }
        Ok(())
    }
}
