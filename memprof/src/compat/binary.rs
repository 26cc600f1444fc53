//! Former names in [`crate::binary`].

#[deprecated = "renamed to `UnwindContext`"]
pub type Workbench = crate::binary::UnwindContext;

/// Former names in [`crate::binary::x86_64`].
pub mod x86_64 {
    #[deprecated = "renamed to `entry_probe_offset`"]
    pub fn cheap_site(code: &[u8]) -> u64 {
        crate::binary::x86_64::entry_probe_offset(code)
    }
}
