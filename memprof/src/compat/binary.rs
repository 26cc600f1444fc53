//! Former names in [`crate::binary`].

#[deprecated = "renamed to `UnwindContext`"]
pub type Workbench = crate::binary::UnwindContext;
