//! `uprobe_multi` links, which aya lacks: all of a file's probes behind one descriptor.
//!
//! Closing a probe's link waits tens of milliseconds for the kernel, and blocks attaching
//! meanwhile. With a link for each probe, that is seconds for each process.

use std::ffi::{CStr, CString};
use std::io;
use std::num::NonZeroU32;
use std::os::fd::{AsFd as _, AsRawFd as _, FromRawFd as _, OwnedFd};

use anyhow::{Context as _, Result, ensure};
use aya::Ebpf;
use aya::maps::Map;
use aya_obj::Object;
use aya_obj::generated::bpf_attach_type::BPF_TRACE_UPROBE_MULTI;
use aya_obj::generated::bpf_prog_type::BPF_PROG_TYPE_KPROBE;
use aya_obj::generated::{bpf_attr, bpf_cmd};
use memprof_common::Cookie;

use super::program::Program;

/// Makes a link's probes return probes (linux/bpf.h).
const BPF_F_UPROBE_MULTI_RETURN: u32 = 1;

/// The loaded programs, in the order of [`Program::ALL`].
pub(super) struct MultiPrograms(Vec<OwnedFd>);

impl MultiPrograms {
    /// Loads the programs of `object` for this kind of link, over the maps that aya made from it.
    pub fn load(object: &[u8], ebpf: &Ebpf) -> Result<Self> {
        let mut object = Object::parse(object)?;
        let definitions = std::mem::take(&mut object.maps);
        let mut maps = Vec::new();
        for (name, definition) in &definitions {
            let Some(
                Map::Array(map)
                | Map::HashMap(map)
                | Map::LruHashMap(map)
                | Map::PerCpuArray(map)
                | Map::RingBuf(map),
            ) = ebpf.map(name)
            else {
                anyhow::bail!("map {name} is of an unexpected kind");
            };
            maps.push((name.as_str(), map.fd().as_fd().as_raw_fd(), definition));
        }
        let text_sections = object.functions.keys().map(|&(section, _)| section).collect();
        object.relocate_maps(maps.into_iter(), &text_sections)?;
        object.relocate_calls(&text_sections)?;

        // Verifying the others takes long, so the smallest checks for kernel support first.
        let mut programs = Self(vec![load_program(&object, Program::Return.name())?]);

        // A kernel with such links rejects a directory. One whose PID filter covers whole
        // processes, and not a single thread, rejects the negative PID first.
        let errno = |pid| {
            programs
                .link(Program::Return, c"/", &[0], &[0], pid)
                .err()
                .and_then(|error| error.raw_os_error())
        };
        ensure!(errno(0) == Some(libc::EBADF), "the kernel lacks it");
        ensure!(errno(u32::MAX) == Some(libc::EINVAL), "its PID filter would miss threads");
        for program in &Program::ALL[1..] {
            programs.0.push(load_program(&object, program.name())?);
        }
        Ok(programs)
    }

    pub fn attach(
        &self,
        program: Program,
        path: &str,
        points: &[(u64, Cookie)],
        pid: Option<NonZeroU32>,
    ) -> io::Result<OwnedFd> {
        let (offsets, cookies): (Vec<u64>, Vec<u64>) =
            points.iter().map(|&(offset, cookie)| (offset, cookie.0)).unzip();
        self.link(program, &CString::new(path)?, &offsets, &cookies, pid.map_or(0, NonZeroU32::get))
    }

    fn link(
        &self,
        program: Program,
        path: &CStr,
        offsets: &[u64],
        cookies: &[u64],
        pid: u32,
    ) -> io::Result<OwnedFd> {
        bpf(bpf_cmd::BPF_LINK_CREATE, |attributes| {
            // SAFETY: the unions are zeroed, and all their fields are integers.
            let link = unsafe { &mut attributes.link_create };
            link.__bindgen_anon_1.prog_fd = self.0[program as usize].as_raw_fd() as u32;
            link.attach_type = BPF_TRACE_UPROBE_MULTI as u32;
            // SAFETY: as above.
            let probes = unsafe { &mut link.__bindgen_anon_3.uprobe_multi };
            probes.path = path.as_ptr() as u64;
            probes.offsets = offsets.as_ptr() as u64;
            probes.cookies = cookies.as_ptr() as u64;
            probes.cnt = offsets.len().min(cookies.len()) as u32;
            probes.flags = if program == Program::Return { BPF_F_UPROBE_MULTI_RETURN } else { 0 };
            probes.pid = pid;
        })
    }
}

fn load_program(object: &Object, name: &str) -> Result<OwnedFd> {
    let program = object.programs.get(name).context("no program")?;
    let instructions =
        &object.functions.get(&program.function_key()).context("no function")?.instructions;
    let loaded = bpf(bpf_cmd::BPF_PROG_LOAD, |attributes| {
        // SAFETY: the union is zeroed, and all its fields are integers.
        let load = unsafe { &mut attributes.__bindgen_anon_3 };
        load.prog_type = BPF_PROG_TYPE_KPROBE as u32;
        load.expected_attach_type = BPF_TRACE_UPROBE_MULTI as u32;
        load.insns = instructions.as_ptr() as u64;
        load.insn_cnt = instructions.len() as u32;
        load.license = program.license.as_ptr() as u64;
        // The last byte stays the terminator.
        load.prog_name[..15].iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    });
    loaded.with_context(|| format!("cannot load {name}"))
}

/// A `bpf` command that returns a descriptor.
fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: all zeros is a valid `bpf_attr`, and what the kernel wants in unused fields.
    let mut attributes: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attributes);
    // SAFETY: the kernel checks the pointers in `attributes`, and only reads through them.
    let descriptor = unsafe {
        libc::syscall(libc::SYS_bpf, command as u32, &raw mut attributes, size_of::<bpf_attr>())
    };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
}
