//! Perfetto and pprof, decoded from the wire format by their schemas' field numbers.

use std::collections::BTreeMap;
use std::io::Read as _;

use prost::encoding::{WireType, decode_key, decode_varint};

use super::*;

/// A message whose fields are all varints or length-delimited.
#[derive(Default)]
struct Message {
    varints: BTreeMap<u32, u64>,
    bytes: Vec<(u32, Vec<u8>)>,
}

impl Message {
    fn decode(mut input: &[u8]) -> Self {
        let mut message = Self::default();
        while !input.is_empty() {
            let (field, wire_type) = decode_key(&mut input).unwrap();
            let value = decode_varint(&mut input).unwrap();
            if wire_type == WireType::Varint {
                message.varints.insert(field, value);
            } else {
                message.bytes.push((field, input.split_off(..value as usize).unwrap().to_vec()));
            }
        }
        message
    }

    fn number(&self, field: u32) -> u64 {
        self.varints.get(&field).copied().unwrap_or(0)
    }

    fn raw(&self, field: u32) -> impl Iterator<Item = &[u8]> {
        self.bytes.iter().filter(move |it| it.0 == field).map(|it| &it.1[..])
    }

    fn messages(&self, field: u32) -> Vec<Self> {
        self.raw(field).map(Self::decode).collect()
    }

    fn strings(&self, field: u32) -> Vec<String> {
        self.raw(field).map(|bytes| String::from_utf8(bytes.into()).unwrap()).collect()
    }

    fn packed(&self, field: u32) -> Vec<u64> {
        let mut input = self.raw(field).next().unwrap();
        std::iter::from_fn(|| decode_varint(&mut input).ok()).collect()
    }
}

/// The time, type, name and counter value of each event on the Perfetto track called `name`.
fn track_events(trace: &Message, name: &str) -> Vec<(u64, u64, String, u64)> {
    let packets = trace.messages(1);
    let mut descriptors = packets.iter().flat_map(|packet| packet.messages(60));
    let uuid = descriptors.find(|track| track.strings(2) == [name]).unwrap().number(1);
    let event = |packet: &Message| {
        let event = packet.messages(11).pop().filter(|event| event.number(11) == uuid)?;
        Some((packet.number(8), event.number(9), event.strings(23).concat(), event.number(30)))
    };
    packets.iter().filter_map(event).collect()
}

fn perfetto(options: &Options) -> Message {
    Message::decode(&export(&two_processes(), Format::Perfetto, options).unwrap())
}

#[test]
fn perfetto_counters_have_a_point_only_where_the_value_changes() {
    let trace = perfetto(&only(100));
    let points = |name| -> Vec<_> {
        track_events(&trace, name).into_iter().map(|(time, _, _, value)| (time, value)).collect()
    };
    assert_eq!(
        points("gpu:0 allocated"),
        [(SECOND, 4 * MIB), (2 * SECOND, 12 * MIB), (2050 * MILLISECOND, 4 * MIB)]
    );
    assert_eq!(points("gpu:0 reserved"), [(SECOND, 4 * MIB), (2 * SECOND, 12 * MIB)]);
    assert_eq!(points("gpu:0 used"), [(3 * SECOND, 312 * MIB)]);
}

#[test]
fn perfetto_has_a_slice_for_a_range_and_an_instant_for_an_oom() {
    let (trace, (begin, end, instant)) = (perfetto(&only(100)), (1, 2, 3));
    assert_eq!(
        track_events(&trace, "ranges of thread 100"),
        [(2 * SECOND, begin, "step".into(), 0), (2050 * MILLISECOND, end, String::new(), 0)]
    );
    assert_eq!(
        track_events(&trace, "failures")[0],
        (4 * SECOND, instant, "out of memory".into(), 0)
    );
}

#[test]
fn perfetto_nests_tracks_under_their_process() {
    let packets = perfetto(&only(200)).messages(1);
    let tracks: Vec<_> = packets.iter().flat_map(|packet| packet.messages(60)).collect();
    let process = tracks[0].messages(3).remove(0);

    assert_eq!((process.number(1), process.strings(6)), (200, vec!["python eval.py".into()]));
    assert!(tracks.len() > 1 && tracks[1..].iter().all(|it| it.number(5) == tracks[0].number(1)));
}

#[test]
fn pprof_gives_each_stack_its_four_values() {
    let compressed = export(&two_processes(), Format::Pprof, &ALL).unwrap();
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(&compressed[..]).read_to_end(&mut bytes).unwrap();
    let profile = Message::decode(&bytes);
    let strings = profile.strings(6);
    let string = |message: &Message, field| &*strings[message.number(field) as usize];
    let pairs = |messages: Vec<Message>| -> Vec<_> {
        messages.iter().map(|pair| format!("{}={}", string(pair, 1), string(pair, 2))).collect()
    };
    let by_id =
        |field, id| profile.messages(field).into_iter().find(|it| it.number(1) == id).unwrap();
    let frame = |location| {
        let line = by_id(4, location).messages(4).remove(0);
        let function = by_id(5, line.number(1));
        format!("{}:{}:{}", string(&function, 4), line.number(2), string(&function, 2))
    };
    let sample = |sample: &Message| {
        let frames = sample.packed(1).into_iter().map(frame);
        let key: Vec<_> = pairs(sample.messages(3)).into_iter().chain(frames).collect();
        (key.join(" "), sample.packed(2))
    };
    let mut samples: Vec<_> = profile.messages(2).iter().map(sample).collect();
    samples.sort();

    assert_eq!(strings[0], "");
    assert_eq!((profile.number(9), profile.number(10)), (STARTED * SECOND, 4 * SECOND));
    assert_eq!(
        pairs(profile.messages(1)),
        ["alloc_objects=count", "alloc_space=bytes", "inuse_space=bytes", "peak_space=bytes"]
    );
    assert_eq!(
        samples,
        [
            (
                "pid=100 device=gpu:0 model.py:5:forward train.py:20:main".into(),
                vec![1, 8 * MIB, 0, 8 * MIB]
            ),
            ("pid=100 device=gpu:0 train.py:10:main".into(), vec![1, 4 * MIB, 4 * MIB, 4 * MIB]),
            ("pid=200 device=gpu:0 eval.py:3:main".into(), vec![1, 2 * MIB, 2 * MIB, 2 * MIB]),
        ]
    );
}

#[test]
fn pprof_of_a_recording_without_stacks_names_the_level_to_use() {
    let mut trace = Trace::new(Level::Counters, 1, GIB);
    trace.spawn(1, "python").load_torch().alloc(MIB);
    let error = export(trace.sample(), Format::Pprof, &ALL).unwrap_err();
    assert!(error.to_string().contains("level tensor"), "{error}");
}
