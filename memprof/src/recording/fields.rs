//! Each frequent event as a tag and a few integers. The numbers here are the file format.

use crate::model::DriverChange::{self, *};
use crate::model::{
    Counts, Device, EventKind, Mark, MemoryKind, PeakStat, Polled, PoolTotals, Sample,
};

pub const MAX_FIELDS: usize = 5;
pub const TAGS: usize = 27;

pub type Fields = [u64; MAX_FIELDS];

/// How many fields each tag has.
pub const FIELD_COUNTS: [usize; TAGS] =
    [3, 5, 3, 5, 2, 4, 5, 2, 3, 5, 2, 3, 2, 1, 3, 2, 2, 1, 1, 2, 1, 0, 0, 0, 3, 5, 5];

const KINDS: [MemoryKind; 4] =
    [MemoryKind::Plain, MemoryKind::Managed, MemoryKind::StreamOrdered, MemoryKind::Pinned];

/// Returns `None` for a fact.
pub fn flatten(kind: &EventKind) -> Option<(u8, Fields)> {
    let with_totals = |tag: u8, totals: Option<PoolTotals>, mut fields: Fields| {
        let Some(totals) = totals else { return (tag, fields) };
        let count = FIELD_COUNTS[usize::from(tag)];
        (fields[count], fields[count + 1]) = (totals.allocated, totals.reserved);
        (tag + 1, fields)
    };
    Some(match *kind {
        EventKind::Alloc { device, address, size, totals } => {
            with_totals(0, totals, pad([encode_device(device), address, size]))
        }
        EventKind::Free { device, address, size, totals } => {
            with_totals(2, totals, pad([encode_device(device), address, size]))
        }
        EventKind::OutOfMemory { device, size, totals } => {
            with_totals(4, totals, pad([encode_device(device), size]))
        }
        EventKind::Call { function, device, size, status, latency } => {
            (6, [function.into(), encode_device(device), size, status.into(), latency])
        }
        EventKind::Sample(Sample::Gpu { gpu, used }) => (7, pad([gpu.into(), nullable(used)])),
        EventKind::Sample(Sample::Host { resident, private, peak }) => {
            (8, pad([resident, nullable(private), nullable(peak)]))
        }
        EventKind::Driver(change) => flatten_change(change),
        EventKind::Mark(Mark::RangeEntered(name)) => (20, pad([name.into()])),
        EventKind::Mark(Mark::RangeLeft) => (21, pad([])),
        EventKind::Mark(Mark::BackwardBegan) => (22, pad([])),
        EventKind::Mark(Mark::BackwardEnded) => (23, pad([])),
        EventKind::Polled(Polled::Bytes {
            device,
            allocated: PeakStat { current, peak },
            reserved,
        }) => match reserved {
            None => (24, pad([encode_device(device), current, peak])),
            Some(reserved) => {
                (25, [encode_device(device), current, peak, reserved.current, reserved.peak])
            }
        },
        EventKind::Polled(Polled::Counts { device, counts }) => {
            let [frees, ooms, retries] =
                [counts.frees, counts.out_of_memory, counts.retries].map(nullable);
            (26, [encode_device(device), counts.allocations, frees, ooms, retries])
        }
        EventKind::Fact(_) => return None,
    })
}

fn flatten_change(change: DriverChange) -> (u8, Fields) {
    let kind_number = |kind| KINDS.iter().take_while(|&&known| known != kind).count() as u64;
    match change {
        Allocated { device, context, kind, address, size } => {
            (9, [encode_device(device), context, kind_number(kind), address, size])
        }
        Freed { kind, address } => (10, pad([kind_number(kind), address])),
        Created { device, handle, size } => (11, pad([encode_device(device), handle, size])),
        Retained { handle, address } => (12, pad([handle, address])),
        Released { handle } => (13, pad([handle])),
        Mapped { handle, address, size } => (14, pad([handle, address, size])),
        Unmapped { address, size } => (15, pad([address, size])),
        RangeReserved { address, size } => (16, pad([address, size])),
        RangeFreed { address } => (17, pad([address])),
        ContextOpened { device } => (18, pad([encode_device(device)])),
        ContextClosed { device, context } => (19, pad([encode_device(device), context])),
    }
}

/// Returns `None` if no event flattens to these values.
#[inline]
pub fn rebuild(tag: u8, [a, b, c, d, e]: Fields) -> Option<EventKind> {
    let totals = |allocated, reserved| (tag % 2 == 1).then_some(PoolTotals { allocated, reserved });
    let kind = |number| KINDS.get(usize::try_from(number).ok()?).copied();
    let optional = |number: u64| number.checked_sub(1);
    Some(match tag {
        0 | 1 => EventKind::Alloc {
            device: decode_device(a)?,
            address: b,
            size: c,
            totals: totals(d, e),
        },
        2 | 3 => {
            EventKind::Free { device: decode_device(a)?, address: b, size: c, totals: totals(d, e) }
        }
        4 | 5 => {
            EventKind::OutOfMemory { device: decode_device(a)?, size: b, totals: totals(c, d) }
        }
        6 => EventKind::Call {
            function: a.try_into().ok()?,
            device: decode_device(b)?,
            size: c,
            status: d.try_into().ok()?,
            latency: e,
        },
        7 => EventKind::Sample(Sample::Gpu { gpu: a.try_into().ok()?, used: optional(b) }),
        8 => {
            EventKind::Sample(Sample::Host { resident: a, private: optional(b), peak: optional(c) })
        }
        20 => EventKind::Mark(Mark::RangeEntered(a.try_into().ok()?)),
        21 => EventKind::Mark(Mark::RangeLeft),
        22 => EventKind::Mark(Mark::BackwardBegan),
        23 => EventKind::Mark(Mark::BackwardEnded),
        24 | 25 => EventKind::Polled(Polled::Bytes {
            device: decode_device(a)?,
            allocated: PeakStat { current: b, peak: c },
            reserved: (tag == 25).then_some(PeakStat { current: d, peak: e }),
        }),
        26 => {
            let [frees, out_of_memory, retries] = [c, d, e].map(optional);
            let counts = Counts { allocations: b, frees, out_of_memory, retries };
            EventKind::Polled(Polled::Counts { device: decode_device(a)?, counts })
        }
        _ => EventKind::Driver(match tag {
            9 => Allocated {
                device: decode_device(a)?,
                context: b,
                kind: kind(c)?,
                address: d,
                size: e,
            },
            10 => Freed { kind: kind(a)?, address: b },
            11 => Created { device: decode_device(a)?, handle: b, size: c },
            12 => Retained { handle: a, address: b },
            13 => Released { handle: a },
            14 => Mapped { handle: a, address: b, size: c },
            15 => Unmapped { address: a, size: b },
            16 => RangeReserved { address: a, size: b },
            17 => RangeFreed { address: a },
            18 => ContextOpened { device: decode_device(a)? },
            19 => ContextClosed { device: decode_device(a)?, context: b },
            _ => return None,
        }),
    })
}

fn pad<const N: usize>(values: [u64; N]) -> Fields {
    std::array::from_fn(|index| values.get(index).copied().unwrap_or(0))
}

/// `u64::MAX`, which is NVML's own value for unknown, becomes unknown too.
fn nullable(value: Option<u64>) -> u64 {
    value.map_or(0, |value| value.wrapping_add(1))
}

fn encode_device(device: Device) -> u64 {
    match device {
        Device::Cpu => 0,
        Device::UnknownGpu => 1,
        Device::Gpu(ordinal) => u64::from(ordinal) + 2,
    }
}

fn decode_device(number: u64) -> Option<Device> {
    match number {
        0 => Some(Device::Cpu),
        1 => Some(Device::UnknownGpu),
        _ => (number - 2).try_into().ok().map(Device::Gpu),
    }
}
