//! One device as a single series: the sum over its processes.

use std::ops::Range;

use super::device_name::DeviceName;
use super::device_view::{DeviceView, Reading, device_views};
use crate::ledger::{Ledger, Process, TimeSeries};
use crate::model::{Nanos, total};

/// The number of intervals in which [`DeviceTotals::peak`] sums the processes.
const PEAK_INTERVALS: usize = 200;

/// The totals of one device. Where a process's allocated or reserved bytes are unknown, its used
/// bytes stand in.
pub struct DeviceTotals<'a> {
    pub ledger: &'a Ledger,
    pub device: DeviceName,
    views: Vec<DeviceView<'a>>,
    has_targets: bool,
    /// The whole device's usage, which stands in if there are no processes to sum.
    whole: Option<&'a TimeSeries>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sums {
    pub allocated: u64,
    pub reserved: u64,
    pub used: u64,
}

impl<'a> DeviceTotals<'a> {
    /// `device` defaults to the GPU with the highest peak, or else the host. `has_targets` says that
    /// the user selected the processes. Without targets, the host's total is the whole node's.
    pub fn new(ledger: &'a Ledger, device: Option<DeviceName>, has_targets: bool) -> Self {
        let mut all: Vec<_> =
            ledger.processes().iter().flat_map(|process| device_views(ledger, process)).collect();
        let fullest = all
            .iter()
            .filter(|view| view.name != DeviceName::Cpu)
            .max_by_key(|view| series_of(view)[0].and_then(TimeSeries::peak));
        let first = (!ledger.gpus().is_empty() && !has_targets).then_some(DeviceName::Gpu(0));
        let device = device.or(fullest.map(|view| view.name)).or(first).unwrap_or(DeviceName::Cpu);
        all.retain(|view| view.name == device && (has_targets || device != DeviceName::Cpu));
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
            has_targets,
            whole: whole.filter(|_| !has_targets && all.is_empty()),
            views: all,
        }
    }

    pub fn capacity(&self) -> Option<u64> {
        match self.device {
            DeviceName::Gpu(gpu) => self.ledger.gpus().get(usize::from(gpu))?.total_bytes,
            DeviceName::Cpu => self.ledger.session.as_ref()?.host_total_bytes,
            DeviceName::UnknownGpu => None,
        }
    }

    /// The bytes in use on the device, by any process.
    pub fn device_used(&self) -> Option<u64> {
        match self.device {
            DeviceName::Gpu(gpu) => self.ledger.node.gpus.get(&gpu)?.current(),
            DeviceName::Cpu => self.ledger.node.resident.current(),
            DeviceName::UnknownGpu => None,
        }
    }

    /// The sums over the running processes. Once all targets have exited, their final values.
    pub fn current(&self) -> Sums {
        let have_exited =
            self.has_targets && self.views.iter().all(|view| view.process.exited.is_some());
        self.sum(|view| have_exited || view.process.exited.is_none(), TimeSeries::current)
    }

    /// The sums of each process's peak since `time`.
    pub fn highest_since(&self, time: Nanos) -> Sums {
        self.sum(
            |view| view.process.exited.is_none_or(|end| end >= time),
            |series| series.highest_since(time),
        )
    }

    pub fn peak(&self) -> u64 {
        let own_peaks = self.views.iter().filter_map(|view| series_of(view)[0]?.peak());
        own_peaks
            .chain(self.history(PEAK_INTERVALS).into_iter().map(|sums| sums.allocated))
            .max()
            .unwrap_or(0)
    }

    pub fn oom_count(&self) -> u64 {
        total(self.views.iter().map(|view| {
            let polled = view.account.pool.counts.and_then(|it| it.out_of_memory);
            view.process.oom_count().max(polled.unwrap_or(0))
        }))
    }

    /// The peaks in each of `count` equal intervals of the trace.
    pub fn history(&self, count: usize) -> Vec<Sums> {
        let end = self.ledger.duration;
        let history = |series: [Option<&TimeSeries>; 3]| {
            series.map(|it| it.map(|it| it.history(0, end, count)))
        };
        let part_of =
            |time: Nanos| (u128::from(time) * count as u128 / (u128::from(end) + 1)) as usize;
        let mut parts = vec![Vec::new(); count];
        for (lifetime, series) in self.holders(|_| true) {
            let (history, last) = (history(series), part_of(lifetime.end.min(end)));
            for (index, part) in parts.iter_mut().enumerate().take(last + 1) {
                let bytes =
                    history.each_ref().map(|it| it.as_ref().and_then(|it| it[index]).unwrap_or(0));
                part.extend((bytes != [0; 3]).then(|| (lifetime.clone(), bytes)));
            }
        }
        parts.iter().map(|part| self.add_up(part)).collect()
    }

    fn sum(
        &self,
        includes: impl Fn(&DeviceView) -> bool,
        read: impl Fn(&TimeSeries) -> Option<u64>,
    ) -> Sums {
        let bytes =
            |series: [Option<&TimeSeries>; 3]| series.map(|it| it.and_then(&read).unwrap_or(0));
        self.add_up(&Vec::from_iter(
            self.holders(includes).map(|(lifetime, it)| (lifetime, bytes(it))),
        ))
    }

    /// The lifetime and the series of each process, or else those of the whole device.
    fn holders(
        &self,
        includes: impl Fn(&DeviceView) -> bool,
    ) -> impl Iterator<Item = (Range<Nanos>, [Option<&'a TimeSeries>; 3])> {
        let lifetime = |process: &Process| {
            process.first_seen..process.exited.unwrap_or(Nanos::MAX).max(process.first_seen)
        };
        let views = self.views.iter().filter(move |view| includes(view));
        views
            .map(move |view| (lifetime(view.process), series_of(view)))
            .chain([(0..Nanos::MAX, [self.whole; 3])])
    }

    /// The highest sum over processes that were alive together. Even they may have taken turns, so
    /// it counts only as far as the device's total. Managed memory lets one process exceed that.
    fn add_up(&self, holders: &[(Range<Nanos>, [u64; 3])]) -> Sums {
        let [allocated, reserved, used] = [0, 1, 2].map(|index| {
            let changes = holders.iter().flat_map(|(lifetime, bytes)| {
                let bytes = i128::from(bytes[index]);
                [(lifetime.start, false, bytes), (lifetime.end, true, -bytes)]
            });
            let mut changes: Vec<_> = changes.collect();
            changes.sort_unstable();
            let sums = changes.iter().scan(0, |sum, &(.., change)| {
                *sum += change;
                Some(u64::try_from(*sum).unwrap_or(u64::MAX))
            });
            let largest = holders.iter().map(|(_, bytes)| bytes[index]).max().unwrap_or(0);
            sums.max().unwrap_or(0).min(self.capacity().unwrap_or(u64::MAX)).max(largest)
        });
        Sums { allocated, reserved, used }
    }
}

/// The series of allocated, reserved and used. `None` counts as zero.
fn series_of<'a>(view: &DeviceView<'a>) -> [Option<&'a TimeSeries>; 3] {
    let (allocated, used) = (view.allocated_bytes(), view.used().series());
    let reserved = view.reserved(&allocated);
    let or_used = |it: &Reading<'a, TimeSeries>| {
        if it.value(TimeSeries::current).is_some() { it.series() } else { used }
    };
    [
        or_used(&allocated),
        or_used(&reserved).or(allocated.series()),
        used.or(reserved.series()).or(allocated.series()),
    ]
}
