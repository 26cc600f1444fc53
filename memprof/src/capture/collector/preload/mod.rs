//! The collector's side of the preloaded library: each process hands it a ring, through a socket.

mod listener;
mod memory;
mod ring;
mod rings;

pub use self::ring::{HookedImage, SharedRing};
pub use self::rings::SharedRings;
