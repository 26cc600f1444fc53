//! Parsers for the values of a live trace's flags.

use std::net::{SocketAddr, ToSocketAddrs as _};
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use nix::sys::signal::Signal;

pub use crate::cli::options::parse::{duration, mebibytes, size};
use crate::model::Level;

const MIN_INTERVAL: Duration = Duration::from_millis(10);

pub fn level() -> impl TypedValueParser<Value = Level> {
    let values = Level::ALL.map(|level| {
        PossibleValue::new(level.name()).help(match level {
            Level::Counters => {
                "Memory counters of the GPU, the host and the framework. Needs no eBPF"
            }
            Level::Driver => "Counters, CUDA and HIP calls, and OOM errors",
            Level::Tensor => {
                "Counters, driver calls, and every allocation of PyTorch, TensorFlow and JAX"
            }
        })
    });
    PossibleValuesParser::new(values).try_map(|name| {
        Level::ALL.into_iter().find(|level| level.name() == name).ok_or("no such level")
    })
}

pub fn duration_or_zero(text: &str) -> Result<Duration, &'static str> {
    if text.parse() == Ok(0.0) { Ok(Duration::ZERO) } else { duration(text) }
}

pub fn interval(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?)
        .filter(|&time| time >= MIN_INTERVAL)
        .ok_or("polling faster than every 10ms would stall the job")
}

pub fn ring_size(text: &str) -> Result<u32, &'static str> {
    let size = text
        .parse::<ByteSize>()
        .ok()
        .filter(|size| (ByteSize::kib(4)..=ByteSize::gib(1)).contains(size));
    size.map(|size| (size.as_u64() as u32).next_power_of_two())
        .ok_or("give a size from 4KiB to 1GiB")
}

pub fn signal(text: &str) -> Result<Signal, &'static str> {
    let by_name = || format!("SIG{}", text.to_uppercase().trim_start_matches("SIG")).parse().ok();
    let by_number = text.parse::<i32>().ok().and_then(|number| Signal::try_from(number).ok());
    by_number.or_else(by_name).ok_or("give a signal's name or number, such as USR1, SIGTERM or 10")
}

/// A port alone means that port on loopback.
pub fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let on_loopback =
        text.trim_start_matches(':').parse::<u16>().ok().map(|port| ([127, 0, 0, 1], port).into());
    on_loopback
        .or_else(|| text.to_socket_addrs().ok()?.next())
        .ok_or("give an address and a port, such as 127.0.0.1:9477")
}
