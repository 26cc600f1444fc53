//! What memprof and its collector, the process that holds the privilege, say to each other.
//! A message is its length and then its postcard encoding. Both ends are the same binary.

use std::io::{self, Read};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::clock::Clock;
use super::target::Target;
use crate::model::{Event, Level, Nanos, ProcessId};

const MAX_MESSAGE_BYTES: u32 = 256 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub target: Target,
    pub level: Level,
    pub clock: Clock,
    /// Between readings of the allocators.
    pub interval: Duration,
    pub ring_bytes: u32,
    pub features: Features,
}

/// What the collector may use if the kernel has it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Features {
    pub multi_links: bool,
    pub return_probes: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum CollectorCommand {
    Start(Request),
    /// Answers one [`CollectorMessage::SampleNow`].
    Sampled,
    /// Asks for a reading of the pools and a report, at once.
    Flush,
    Stop,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum CollectorMessage {
    /// Probes are on all that the target has loaded so far.
    Ready,
    Failed(String),
    /// Every event up to `complete_until` has now been sent.
    Events {
        events: Vec<Event>,
        complete_until: Nanos,
    },
    /// A process is at its end. If it is held, it stays so until the answer.
    SampleNow {
        process: ProcessId,
        is_exiting: bool,
    },
    Stopped,
}

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = (frame.len() - 4) as u32;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    Ok(frame)
}

pub fn receive<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut body = vec![0; u32::from_le_bytes(length).min(MAX_MESSAGE_BYTES) as usize];
    stream.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}
