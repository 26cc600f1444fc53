//! Imports the pickle of `torch.cuda.memory._dump_snapshot()`.
//!
//! The `unpickler` and the `folder` read the file's `contents`. `rewind` and `phases` work out what
//! it leaves out, once, and the `player` then turns its entries into events any number of times.

mod contents;
mod entry;
mod folder;
mod frames;
mod objects;
mod phases;
mod player;
mod pool;
mod prepare;
mod rewind;
mod source_lines;
mod unpickler;

pub use self::player::Snapshot;
pub use self::prepare::read;
pub use self::unpickler::is_pickle;

#[cfg(test)]
mod tests;
