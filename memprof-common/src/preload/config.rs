//! The library's settings, which reach it as the text of one environment variable.

use core::fmt::{self, Write as _};
use core::str::FromStr;

use super::hooks::Group;

pub const CONFIG_VARIABLE: &str = "MEMPROF_PRELOAD";
/// What the name of the library's file starts with.
pub const FILE_STEM: &str = "libmemprof";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// Names the collector's socket.
    pub socket: u64,
    /// Shows the collector that a sender belongs to the job, since any user can reach its socket.
    pub token: u64,
    /// The process whose descendants may read the job under Yama, or 0.
    pub reader: u32,
    /// The command's own process, which is held at its exit even without PyTorch, or 0.
    pub root: u32,
    pub ring_bytes: u32,
    pub ebpf: Ebpf,
    /// Whether the level is `tensor`.
    pub traces_tensors: bool,
    pub holds: bool,
}

/// What the collector's eBPF probes report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ebpf {
    Nothing,
    /// All but PyTorch's tensors, OOMs, ranges and backward passes.
    TheRest,
    /// The library then only holds the job.
    Everything,
}

impl Config {
    /// Whether the library, and not a probe, reports the hooks of `group`.
    pub fn reports(&self, group: Group) -> bool {
        match group {
            Group::Tensor | Group::Oom => self.ebpf != Ebpf::Everything,
            Group::Pool | Group::Driver => self.ebpf == Ebpf::Nothing,
            Group::Process => true,
        }
    }
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { socket, token, reader, root, ring_bytes, ebpf, traces_tensors, holds } = *self;
        let (ebpf, tensors, holds) = (ebpf as u8, u8::from(traces_tensors), u8::from(holds));
        write!(formatter, "{socket},{token},{reader},{root},{ring_bytes},{ebpf},{tensors},{holds}")
    }
}

impl FromStr for Config {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let mut fields = text.split(',').map(|field| field.parse::<u64>().map_err(drop));
        let mut next = || fields.next().ok_or(()).flatten();
        let narrow = |number: u64| u32::try_from(number).map_err(drop);
        Ok(Self {
            socket: next()?,
            token: next()?,
            reader: narrow(next()?)?,
            root: narrow(next()?)?,
            ring_bytes: narrow(next()?)?,
            ebpf: *[Ebpf::Nothing, Ebpf::TheRest, Ebpf::Everything]
                .get(next()? as usize)
                .ok_or(())?,
            traces_tensors: next()? != 0,
            holds: next()? != 0,
        })
    }
}

/// The name of an abstract Unix socket of the collector.
#[derive(Default)]
pub struct SocketName {
    bytes: [u8; 24],
    length: usize,
}

impl SocketName {
    /// Takes datagrams, each with a ring's file.
    pub fn for_messages(socket: u64) -> Self {
        Self::new(socket)
    }

    /// Takes connections, which wake it and show who listens. Once the collector has gone, any user can bind
    /// its names.
    pub fn for_identity(socket: u64) -> Self {
        Self::new(!socket)
    }

    fn new(socket: u64) -> Self {
        let mut name = Self::default();
        let _ = write!(name, "memprof-{socket:016x}");
        name
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl fmt::Write for SocketName {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let end = self.length + text.len();
        self.bytes.get_mut(self.length..end).ok_or(fmt::Error)?.copy_from_slice(text.as_bytes());
        self.length = end;
        Ok(())
    }
}
