//! What the preloaded library and the collector agree on: the library's settings, its hooks, and
//! the memory that they share.

mod config;
mod control;
mod hooks;
mod ring;

pub use self::config::{CONFIG_VARIABLE, Config, Ebpf, FILE_STEM, SocketName};
pub use self::control::{Control, HOLD_TIMEOUT_NANOS};
pub use self::hooks::{Action, Group, HOOKS, Hook, PROBED_LIBRARIES, Place, hook_index, matches};
pub use self::ring::{Entry, Peek, Reader, Ring};
