//! `memprof info`.

use anyhow::Result;
use clap::Args;

use super::options::Format;
use crate::files::output;
use crate::session::node;
use crate::view;

#[derive(Args)]
pub struct Arguments {
    /// Show only this device: 0, gpu:0, a UUID or cpu
    #[arg(long, value_name = "DEVICE")]
    device: Option<String>,
    /// Also show UUIDs, PCI addresses and full command lines
    #[arg(long)]
    detailed: bool,
    /// Output format
    #[arg(long, default_value = "txt")]
    format: Format,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut node = node::describe(false);
    if let Some(wanted) = &arguments.device {
        node::select_device(&mut node, wanted)?;
    }
    output::print(arguments.format.render(&node, view::info(&node, arguments.detailed))?)
}
