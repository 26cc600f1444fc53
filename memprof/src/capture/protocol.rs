//! The messages between memprof and its collector, the process that runs as root.
//! A message is its length and then its postcard encoding. Both ends are the same binary.

use std::io::{self, Read};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::clock::Clock;
use super::heap::{WalkRequest, WalkScope};
use super::packed_events;
use super::target::Target;
use crate::model::{Event, Level, Nanos, ProcessId};

const MAX_MESSAGE_BYTES: u32 = 256 << 20;

/// What the collector is to trace.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub target: Target,
    pub level: Level,
    pub clock: Clock,
    /// The time between readings of the allocators.
    pub interval: Duration,
    pub ring_bytes: u32,
    pub features: Features,
}

/// The kernel features that the collector may use where they exist.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Features {
    pub multi_links: bool,
    pub return_probes: bool,
}

/// Asks the collector to serve the preloaded library.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PreloadRequest {
    /// See [`memprof_common::preload::Config`].
    pub socket: u64,
    pub token: u64,
    pub ebpf: UseEbpf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum UseEbpf {
    Never,
    IfAvailable,
    Required,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum CollectorCommand {
    /// New frames, stacks and ranges are numbered from after `last_id`.
    Start {
        request: Request,
        preload: Option<PreloadRequest>,
        last_id: u32,
    },
    /// Answers one [`CollectorMessage::SampleNow`].
    Sampled,
    /// Asks the collector to read the pools and send its events now.
    Flush,
    Stop,
    /// Turns on the heap walks at an OOM and at an exit.
    EnableWalks(WalkScope),
    WalkHeap(WalkRequest),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum CollectorMessage {
    /// Probes are attached to all that the target has loaded so far.
    Ready {
        has_ebpf: bool,
        /// Why there is none, if it was tried.
        ebpf_error: Option<String>,
    },
    Failed(String),
    /// Every event up to `complete_until` has now been sent.
    Events {
        #[serde(with = "packed_events")]
        events: Vec<Event>,
        complete_until: Nanos,
    },
    /// A process has hit an OOM or is exiting. If it is held, it resumes after the reply.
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

/// Whether `error` only says that the other end has gone.
pub fn is_closed(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Fact;

    #[test]
    fn messages_in_one_stream_are_received_one_at_a_time() {
        let sent = vec![Event::fact(3, ProcessId::new(7, 1), Fact::Note { text: "née".into() })];
        let first = CollectorMessage::Events { events: sent.clone(), complete_until: 9 };
        let bytes = [encode(&first).unwrap(), encode(&CollectorMessage::Stopped).unwrap()].concat();
        let stream = &mut &bytes[..];
        assert!(matches!(
            receive(stream),
            Ok(CollectorMessage::Events { events, complete_until: 9 }) if events == sent
        ));
        assert!(matches!(receive(stream), Ok(CollectorMessage::Stopped)));
        assert!(stream.is_empty());
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn any_events_arrive_as_they_were_sent(sent in crate::model::arbitrary::events(200)) {
            let message = CollectorMessage::Events { events: sent.clone(), complete_until: 9 };
            let received = receive(&mut &encode(&message).unwrap()[..]);
            assert!(matches!(received, Ok(CollectorMessage::Events { events, .. }) if events == sent));
        }
    }

    #[test]
    fn a_message_cut_short_anywhere_is_the_end_of_the_stream() {
        let bytes = encode(&CollectorMessage::Failed("no BTF".into())).unwrap();
        for length in 0..bytes.len() {
            let error = receive::<CollectorMessage>(&mut &bytes[..length]).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof, "{length} bytes");
        }
    }

    #[test]
    fn an_unknown_command_is_an_error() {
        let command = |variant: u8| receive::<CollectorCommand>(&mut &[1, 0, 0, 0, variant][..]);
        assert!(matches!(command(3), Ok(CollectorCommand::Stop)));
        assert!(command(99).is_err());
    }
}
