//! Polls one process's allocators from outside, and decides which readings to record.
//!
//! Below level `tensor` these totals are all that is known of a pool. At that level the probes
//! report more, and a reading only supplies what they missed: the blocks from before the trace, or
//! from while events were lost. At any level, an occasional block table shows fragmentation.

mod finder;
mod series;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub use self::finder::AllocatorFinder;
use self::finder::Obstacle;
use self::series::PoolSeries;
pub use self::series::PriorActivity;
use crate::allocator::Totals;
use crate::cpython::Runtime;
use crate::host::job_timeout::{self, JobResource, TimedOut};
use crate::host::{ProcessMemory, process};
use crate::model::{
    BlockTable, Device, EventKind, Extension, Fact, Level, Library, PeakStat, PoolReadError,
    ProcessId, ReadFailure, TableReason,
};

/// How long one poll may try for a block table, or search a heap.
const POLL_TIMEOUT: Duration = Duration::from_millis(20);
const URGENT_POLL_TIMEOUT: Duration = Duration::from_millis(120);
const FIRST_SEARCH_TIMEOUT: Duration = Duration::from_millis(700);
/// Tables come a quarter of the trace's age apart, but at least this often.
const MAX_TABLE_INTERVAL: Duration = Duration::from_secs(600);
/// A driver call this soon after a table may be in it already, and would count twice.
const RACE_WINDOW: Duration = Duration::from_millis(100);

pub struct PoolMonitor {
    id: ProcessId,
    level: Level,
    finder: Result<AllocatorFinder, Obstacle>,
    /// The process had exited or exec'd at the last poll.
    is_outdated: bool,
    /// Whether the pools that are found from now on have a history from before the trace.
    prior: PriorActivity,
    may_be_copy: bool,
    /// The framework, the obstacle and `may_be_copy`, as last reported.
    status: Option<(Option<Library>, Option<Obstacle>, bool)>,
    has_read_visibility: bool,
    series: BTreeMap<Device, PoolSeries>,
    /// The probes have missed blocks, so a pool with no block table must be polled for its totals.
    has_missed_events: bool,
    requested_table: Option<TableReason>,
    is_urgent: bool,
    started: Instant,
    /// The last round of tables: when it ended, why, and the totals of each.
    last_tables: Option<(Instant, TableReason)>,
    totals_at_last_table: BTreeMap<Device, Totals>,
    /// The pools' memory limits, as last reported.
    limits: BTreeMap<Device, u64>,
}

impl PoolMonitor {
    pub fn new(id: ProcessId, level: Level, prior: PriorActivity) -> Self {
        let finder =
            job_timeout::call(id.pid(), JobResource::Process, move || AllocatorFinder::new(id));
        Self::with_finder(id, level, prior, finder.unwrap_or(Err(ReadFailure::TimedOut.into())))
    }

    fn with_finder(
        id: ProcessId,
        level: Level,
        prior: PriorActivity,
        finder: Result<AllocatorFinder, Obstacle>,
    ) -> Self {
        let is_fork = finder.is_ok() && process::stat(id.pid()).is_some_and(|stat| stat.is_fork);
        let is_late = prior != PriorActivity::Traced;
        Self {
            id,
            level,
            finder,
            is_outdated: false,
            prior: if is_fork && !is_late { PriorActivity::Untraced } else { prior },
            may_be_copy: is_fork,
            status: None,
            has_read_visibility: false,
            series: BTreeMap::new(),
            has_missed_events: is_late,
            requested_table: is_late.then_some(TableReason::Attach),
            is_urgent: is_late,
            started: Instant::now(),
            last_tables: None,
            totals_at_last_table: BTreeMap::new(),
            limits: BTreeMap::new(),
        }
    }

    /// Whether to poll now, before the interval has passed.
    pub fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    /// Whether the last poll found that the process has exited or exec'd.
    pub fn is_outdated(&self) -> bool {
        self.is_outdated
    }

    pub fn has_pools(&self) -> bool {
        !self.series.is_empty()
    }

    pub fn has_gpu_pool(&self) -> bool {
        !self.may_be_copy && self.series.keys().any(|&device| device != Device::Cpu)
    }

    pub fn interpreter(&self) -> Option<(Runtime, &ProcessMemory)> {
        self.finder.as_ref().ok().and_then(|finder| Some((finder.python?, &finder.memory)))
    }

    /// Asks for a prompt poll with block tables, as at an OOM or an exit.
    pub fn request_table(&mut self) {
        self.requested_table.get_or_insert(TableReason::Look);
        self.is_urgent = true;
    }

    pub fn on_events_lost(&mut self) {
        self.has_missed_events = true;
        self.requested_table = self
            .requested_table
            .filter(|&it| it == TableReason::Attach)
            .or(Some(TableReason::Loss));
    }

    /// The process returned memory to the driver, `age` ago.
    pub fn on_driver_release(&mut self, age: Duration) {
        if let Some((read, purpose @ (TableReason::Attach | TableReason::Loss))) = self.last_tables
            && read.elapsed() < age + RACE_WINDOW
        {
            self.requested_table = Some(purpose);
        }
    }

    /// Returns what has changed. The caller timestamps it all just before the call.
    pub fn poll(&mut self) -> Vec<EventKind> {
        self.with_timeout(Self::poll_here)
    }

    /// Returns the changes to the pools' memory limits, and reads nothing else.
    pub fn poll_limits(&mut self) -> Vec<EventKind> {
        self.with_timeout(|monitor| {
            let mut events = Vec::new();
            monitor.finder.iter_mut().for_each(|finder| finder.update(Instant::now()));
            monitor.report_limits(&mut events);
            events
        })
    }

    fn with_timeout(&mut self, read: fn(&mut Self) -> Vec<EventKind>) -> Vec<EventKind> {
        let Self { id, level, status, .. } = *self;
        let timed_out = Obstacle::from(ReadFailure::TimedOut);
        if self.finder.as_ref().is_err_and(|&it| it == timed_out)
            && !job_timeout::is_hung(id.pid(), JobResource::Process)
        {
            *self = Self::new(id, level, PriorActivity::Untraced);
        }
        // A read that hangs keeps the monitor, and this one takes its place.
        let stand_in =
            Self { status, ..Self::with_finder(id, level, PriorActivity::Traced, Err(timed_out)) };
        let mut monitor = std::mem::replace(self, stand_in);
        let poll = move || (read(&mut monitor), monitor);
        match job_timeout::call(id.pid(), JobResource::Process, poll) {
            Ok((events, monitor)) => {
                *self = monitor;
                events
            }
            Err(TimedOut) => read(self),
        }
    }

    fn poll_here(&mut self) -> Vec<EventKind> {
        let mut events = Vec::new();
        let is_urgent = std::mem::take(&mut self.is_urgent);
        let timeout = if is_urgent { URGENT_POLL_TIMEOUT } else { POLL_TIMEOUT };
        let search =
            if is_urgent && self.status.is_none() { FIRST_SEARCH_TIMEOUT } else { timeout };
        match &mut self.finder {
            Ok(finder) => finder.update(Instant::now() + search),
            &mut Err(obstacle) => {
                self.report_status(self.status.and_then(|it| it.0), Some(obstacle), &mut events);
            }
        }
        let Ok(finder) = &self.finder else { return events };
        let (status, is_searching) = (finder.status(), finder.is_searching());
        let purpose =
            self.requested_table.or_else(|| self.is_table_due().then_some(TableReason::Look));
        let readings = self.read(finder, purpose, Instant::now() + timeout);

        self.is_outdated = !finder.memory.is_current();
        if self.is_outdated {
            return events;
        }
        if finder.is_finalizing() {
            self.record_last(readings.unwrap_or_default(), &mut events);
            return events;
        }
        let is_on_gpu = readings.iter().flatten().any(|it| it.totals.device != Device::Cpu);
        if is_on_gpu && !std::mem::replace(&mut self.has_read_visibility, true) {
            events.extend(finder.visibility().map(|it| Fact::Visibility(it).into()));
        }
        if let Some((framework, error)) = status {
            self.may_be_copy &= error.is_none() || is_searching;
            let is_torn = readings.is_none() && self.series.is_empty();
            let error = error.or(is_torn.then_some(PoolReadError::Inconsistent.into()));
            self.report_status(Some(framework), error, &mut events);
        } else {
            self.may_be_copy = false;
        }
        if !self.may_be_copy {
            self.report_limits(&mut events);
        }
        if let Some(readings) = readings {
            self.record(readings, purpose, &mut events);
            if !is_searching {
                self.prior = PriorActivity::Traced;
            }
        }
        events
    }

    /// Teardown frees the job's tensors, so only the peaks and the OOMs are taken from these.
    fn record_last(&mut self, readings: Vec<PoolReading>, events: &mut Vec<EventKind>) {
        for PoolReading { totals, .. } in readings {
            if let Some(series) =
                self.series.get_mut(&totals.device).filter(|_| self.level < Level::Tensor)
            {
                series.advance_in_teardown(totals);
                series.emit_bytes(false, events);
                series.emit_counts(events);
            }
        }
    }

    fn is_table_due(&self) -> bool {
        self.last_tables.is_none_or(|(read, _)| {
            read.elapsed() >= (self.started.elapsed() / 4).min(MAX_TABLE_INTERVAL)
        })
    }

    /// A reading for each device that has been used. `None` if the totals kept changing.
    fn read(
        &self,
        finder: &AllocatorFinder,
        purpose: Option<TableReason>,
        deadline: Instant,
    ) -> Option<Vec<PoolReading>> {
        let mut readings: Vec<PoolReading> = Vec::new();
        for reader in finder.readers() {
            let supports_table = reader.has_block_tables();
            for totals in reader.totals(&finder.memory)? {
                let device = totals.device;
                if !reader.is_used(&totals) && !self.series.contains_key(&device) {
                    continue;
                }
                if let Some(other) = readings.iter_mut().find(|it| it.totals.device == device) {
                    other.add(totals);
                    continue;
                }
                let is_unchanged = self.totals_at_last_table.get(&device) == Some(&totals);
                let wants_table = supports_table
                    && purpose.is_some_and(|it| it != TableReason::Look || !is_unchanged);
                let read = || reader.block_table(&finder.memory, device, deadline);
                let (totals, table) = match wants_table.then(read).flatten() {
                    Some((totals, table)) => (totals, Some(table)),
                    None => (totals, None),
                };
                let lacks_table = wants_table && table.is_none();
                readings.push(PoolReading { totals, table, lacks_table, supports_table });
            }
        }
        Some(readings)
    }

    fn record(
        &mut self,
        readings: Vec<PoolReading>,
        purpose: Option<TableReason>,
        events: &mut Vec<EventKind>,
    ) {
        let is_repair = purpose.is_some_and(|purpose| purpose != TableReason::Look);
        if !readings.iter().any(|reading| reading.lacks_table) || !is_repair {
            self.requested_table = None;
        }
        if let Some(purpose) = purpose.filter(|_| !readings.is_empty()) {
            self.last_tables = Some((Instant::now(), purpose));
        }
        for PoolReading { totals, table, supports_table, .. } in readings {
            let device = totals.device;
            let series = self
                .series
                .entry(device)
                .or_insert_with(|| PoolSeries::new(totals, self.prior, events));
            series.advance(totals);
            let is_polled =
                self.level < Level::Tensor || (!supports_table && self.has_missed_events);
            if is_polled || (is_repair && supports_table) {
                series.emit_bytes(!is_polled, events);
            }
            if is_polled || table.is_some() {
                series.emit_counts(events);
            }
            if let Some((table, purpose)) = table.zip(purpose) {
                self.totals_at_last_table.insert(device, series.last());
                let purpose = if self.level == Level::Tensor { purpose } else { TableReason::Look };
                events.push(Fact::Blocks { device, purpose, table }.into());
            }
        }
    }

    fn report_limits(&mut self, events: &mut Vec<EventKind>) {
        let Ok(finder) = &self.finder else { return };
        let limits: BTreeMap<_, _> =
            finder.readers().flat_map(|reader| reader.limits(&finder.memory)).collect();
        // The memory of a process that has gone reads as zeros, which would lift every limit.
        if limits != self.limits && finder.memory.is_current() {
            events.extend(limit_changes(&self.limits, &limits).map(|it| Fact::from(it).into()));
            self.limits = limits;
        }
    }

    fn report_status(
        &mut self,
        framework: Option<Library>,
        obstacle: Option<Obstacle>,
        events: &mut Vec<EventKind>,
    ) {
        let status @ (.., may_be_copy) = (framework, obstacle, self.may_be_copy);
        if self.status.replace(status) != Some(status) {
            log::debug!("process {}: allocator of {framework:?}: {obstacle:?}", self.id.pid());
            let (obstacle, cause) = (obstacle.map(|it| it.error), obstacle.and_then(|it| it.cause));
            events.push(Fact::Allocator { framework, obstacle, may_be_copy }.into());
            events.extend(cause.map(|it| Fact::from(Extension::AllocatorUnreadable(it)).into()));
        }
    }
}

fn limit_changes<'a>(
    old: &'a BTreeMap<Device, u64>,
    new: &'a BTreeMap<Device, u64>,
) -> impl Iterator<Item = Extension> {
    let lifted = old.keys().filter(|it| !new.contains_key(it)).map(|it| (it, &Extension::NO_LIMIT));
    let changed = new.iter().filter(|&(device, bytes)| old.get(device) != Some(bytes));
    lifted.chain(changed).map(|(&device, &bytes)| Extension::MemoryLimit { device, bytes })
}

struct PoolReading {
    totals: Totals,
    table: Option<BlockTable>,
    /// A table was wanted, and could not be read in time.
    lacks_table: bool,
    supports_table: bool,
}

impl PoolReading {
    /// Adds another pool on the same device. The peaks are not summed: they need not have
    /// coincided.
    fn add(&mut self, other: Totals) {
        let join = |a: PeakStat, b: PeakStat| {
            let current = a.current.saturating_add(b.current);
            PeakStat { current, peak: current.max(a.peak).max(b.peak) }
        };
        let totals = &mut self.totals;
        totals.allocated = join(totals.allocated, other.allocated);
        totals.reserved = totals.reserved.zip(other.reserved).map(|(a, b)| join(a, b));
        totals.counts.allocations =
            totals.counts.allocations.saturating_add(other.counts.allocations);
    }
}

#[cfg(test)]
mod tests;
