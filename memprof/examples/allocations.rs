//! Reads a recording through the library, and prints each allocation with its stack as a line of
//! JSON: `cargo run --example allocations FILE`.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use memprof::ledger::Ledger;
use memprof::model::{DriverChange, EventKind};

fn main() -> Result<()> {
    let path = PathBuf::from(std::env::args_os().nth(1).context("give the path of a recording")?);
    let mut ledger = Ledger::default();
    memprof::recording::read(&path, |event| {
        ledger.apply(event);
        let (layer, device, address, size) = match event.kind {
            EventKind::Alloc { device, address, size, .. } => ("framework", device, address, size),
            EventKind::Driver(DriverChange::Allocated { device, address, size, .. }) => {
                ("driver", device, address, size)
            }
            _ => return,
        };
        let stack: Vec<_> = ledger.stacks.frames(event.stack).collect();
        let pid = event.process.pid();
        println!(
            "{}",
            serde_json::json!({ "pid": pid, "layer": layer, "device": device, "address": address, "size": size, "stack": stack })
        );
    })
}
