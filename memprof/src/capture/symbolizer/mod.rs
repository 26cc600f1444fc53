//! The symbolizer: a process without privileges that parses jobs' symbols and DWARF for the
//! collector.
//!
//! Those parsers map the file, which its owner can truncate, and a crafted file can make them loop
//! or fill the memory. Any of that ends only this process.

mod client;
mod protocol;
mod server;

pub use self::client::Symbolizer;
pub use self::server::serve_symbols;
