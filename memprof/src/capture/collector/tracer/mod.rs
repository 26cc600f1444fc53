//! Follows the target's processes as they start and exit, and routes each record to its process.

mod processes;
mod records;
mod rounds;
mod state;

pub use self::state::Tracer;
