//! Finds `task_struct::thread.fsbase` in the kernel's BTF. That is the thread pointer, which leads
//! to a thread's Python state.

use anyhow::{Context as _, Result};
use btf_rs::{Backend, Btf, Type};

const KERNEL_BTF_PATH: &str = "/sys/kernel/btf/vmlinux";

pub fn thread_pointer_offset() -> Result<u64> {
    // Only newer kernels let the file be mapped, which is several times faster.
    let types = Btf::from_file_with_backend(KERNEL_BTF_PATH, Backend::Mmap)
        .or_else(|_| Btf::from_file_with_backend(KERNEL_BTF_PATH, Backend::Cache))?;
    let offset = |structure, field| {
        let mut members = types.resolve_types_by_name(structure).ok()?.into_iter().flat_map(
            |found| match found {
                Type::Struct(found) => found.members,
                _ => Vec::new(),
            },
        );
        members
            .find(|member| types.resolve_name(member).is_ok_and(|name| name == field))
            .map(|member| u64::from(member.bit_offset() / 8))
    };
    let offsets = offset("task_struct", "thread").zip(offset("thread_struct", "fsbase"));
    offsets.map(|(thread, base)| thread + base).context("task_struct has no thread.fsbase")
}
