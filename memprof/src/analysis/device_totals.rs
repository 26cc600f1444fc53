//! One device as a single series: the sum over its processes.

use super::DeviceName;
use super::rows::{DeviceView, rows};
use crate::ledger::{Ledger, TimeSeries};
use crate::model::{Nanos, total};

/// Where a process's allocated or reserved bytes are unknown, its used bytes stand in.
pub struct DeviceTotals<'a> {
    pub ledger: &'a Ledger,
    pub device: DeviceName,
    rows: Vec<DeviceView<'a>>,
    were_named: bool,
    /// With no process to go by, the whole device's figure.
    whole: Option<&'a TimeSeries>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sums {
    pub allocated: u64,
    pub reserved: u64,
    pub used: u64,
}

impl<'a> DeviceTotals<'a> {
    /// With no `device`, the GPU on which the processes hold the most, or else the host. Unless
    /// the processes `were_named`, the host is that of the whole node.
    pub fn new(ledger: &'a Ledger, device: Option<DeviceName>, were_named: bool) -> Self {
        let mut all: Vec<_> =
            ledger.processes().iter().flat_map(|process| rows(ledger, process)).collect();
        let fullest = all
            .iter()
            .filter(|row| row.name != DeviceName::Cpu)
            .max_by_key(|row| gauges(row)[0].and_then(TimeSeries::peak));
        let first = (!ledger.gpus().is_empty() && !were_named).then_some(DeviceName::Gpu(0));
        let device = device.or(fullest.map(|row| row.name)).or(first).unwrap_or(DeviceName::Cpu);
        all.retain(|row| row.name == device && (were_named || device != DeviceName::Cpu));
        let whole = match device {
            DeviceName::Cpu => Some(&ledger.node.resident),
            // The driver lists no processes here.
            DeviceName::Gpu(gpu) => {
                ledger.node.gpus.get(&gpu).filter(|_| ledger.cards.latest(gpu).is_none())
            }
            DeviceName::UnknownGpu => None,
        };
        Self {
            ledger,
            device,
            were_named,
            whole: whole.filter(|_| !were_named && all.is_empty()),
            rows: all,
        }
    }

    pub fn capacity(&self) -> Option<u64> {
        match self.device {
            DeviceName::Gpu(gpu) => self.ledger.gpus().get(usize::from(gpu))?.total_bytes,
            DeviceName::Cpu => self.ledger.session.as_ref()?.host_total_bytes,
            DeviceName::UnknownGpu => None,
        }
    }

    /// By anyone.
    pub fn device_used(&self) -> Option<u64> {
        match self.device {
            DeviceName::Gpu(gpu) => self.ledger.node.gpus.get(&gpu)?.current(),
            DeviceName::Cpu => self.ledger.node.resident.current(),
            DeviceName::UnknownGpu => None,
        }
    }

    /// Of the processes that are still there or, once all that were named have gone, of those as they ended.
    pub fn current(&self) -> Sums {
        let is_over = self.were_named && self.rows.iter().all(|row| row.process.exited.is_some());
        self.sum(|row| is_over || row.process.exited.is_none(), TimeSeries::current)
    }

    /// Of those that are still there: the highest that each has been since `time`.
    pub fn highest_since(&self, time: Nanos) -> Sums {
        self.sum(
            |row| row.process.exited.is_none_or(|end| end >= time),
            |gauge| gauge.highest_since(time),
        )
    }

    pub fn peak(&self) -> u64 {
        let alone = self.rows.iter().filter_map(|row| gauges(row)[0]?.peak());
        alone.chain(self.history(200).into_iter().map(|sums| sums.allocated)).max().unwrap_or(0)
    }

    pub fn failures(&self) -> u64 {
        total(self.rows.iter().map(|row| {
            row.process
                .failures()
                .max(row.account.pool.counts.and_then(|it| it.out_of_memory).unwrap_or(0))
        }))
    }

    /// The highest in each of `count` equal parts of the trace.
    pub fn history(&self, count: usize) -> Vec<Sums> {
        let end = self.ledger.duration;
        let mut parts = vec![[0_u64; 3]; count];
        let rows = self.rows.iter().map(|row| (gauges(row), row.process.exited.unwrap_or(end)));
        for (gauges, until) in rows.chain([([self.whole; 3], end)]) {
            let alive = (u128::from(until) * count as u128 / (u128::from(end) + 1)) as usize + 1;
            for (figure, gauge) in
                gauges.into_iter().enumerate().filter_map(|(i, it)| Some((i, it?)))
            {
                for (part, value) in parts.iter_mut().zip(gauge.history(0, end, count)).take(alive)
                {
                    part[figure] = part[figure].saturating_add(value.unwrap_or(0));
                }
            }
        }
        parts
            .into_iter()
            .map(|[allocated, reserved, used]| Sums { allocated, reserved, used })
            .collect()
    }

    fn sum(
        &self,
        counts: impl Fn(&DeviceView) -> bool,
        read: impl Fn(&TimeSeries) -> Option<u64>,
    ) -> Sums {
        let all =
            || self.rows.iter().filter(|row| counts(row)).map(gauges).chain([[self.whole; 3]]);
        let [allocated, reserved, used] =
            [0, 1, 2].map(|figure| total(all().filter_map(|it| read(it[figure]?))));
        Sums { allocated, reserved, used }
    }
}

/// Allocated, reserved and used. `None` is nothing.
fn gauges<'a>(row: &DeviceView<'a>) -> [Option<&'a TimeSeries>; 3] {
    let (allocated, used) = (row.allocated_bytes(), row.used().gauge());
    let reserved = row.reserved(&allocated);
    let or_used = |it: &super::rows::Reading<'a, TimeSeries>| {
        if it.value(TimeSeries::current).is_some() { it.gauge() } else { used }
    };
    [
        or_used(&allocated),
        or_used(&reserved).or(allocated.gauge()),
        used.or(reserved.gauge()).or(allocated.gauge()),
    ]
}
