//! Polls one process's allocators from outside, and decides what of that to record.
//!
//! Below level `tensor` these totals are all that is known of a pool. At that level the probes say
//! more, and a reading only supplies what they missed: the blocks from before the trace, or from
//! while events were lost. At any level, a block table now and then shows the holes.

mod finder;
mod series;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use self::finder::Finder;
pub use self::series::Past;
use self::series::Series;
use crate::allocator::Totals;
use crate::cpython::Runtime;
use crate::host::{ProcessMemory, process};
use crate::model::{
    BlockTable, Device, EventKind, Fact, Level, Library, PeakStat, PoolReadError, ProcessId,
    TableReason,
};

/// How long one poll may try for a block table, or search a heap.
const ROUTINE_PATIENCE: Duration = Duration::from_millis(20);
const URGENT_PATIENCE: Duration = Duration::from_millis(120);
const FIRST_SEARCH: Duration = Duration::from_millis(700);
/// Tables come a quarter of the trace's age apart, but at least this often.
const LONGEST_BETWEEN_TABLES: Duration = Duration::from_secs(600);
/// A driver call this soon after a table may be in it already, and would count twice.
const RACE_WINDOW: Duration = Duration::from_millis(100);

pub struct PoolWatch {
    id: ProcessId,
    level: Level,
    finder: Result<Finder, PoolReadError>,
    /// Of what is found from now on.
    past: Past,
    may_be_copy: bool,
    status: Option<Fact>,
    knows_visibility: bool,
    series: BTreeMap<Device, Series>,
    /// The probes' events alone do not give BFC's totals.
    has_missed_events: bool,
    wanted: Option<TableReason>,
    is_urgent: bool,
    began: Instant,
    /// The last round of tables: when it ended, why, and the totals of each.
    tables: Option<(Instant, TableReason)>,
    tabled: BTreeMap<Device, Totals>,
}

impl PoolWatch {
    pub fn new(id: ProcessId, level: Level, past: Past) -> Self {
        let is_fork = process::identify(id.pid()).is_some_and(|identity| identity.is_fork);
        let is_late = past != Past::Traced;
        Self {
            id,
            level,
            finder: Finder::new(id).map_err(|error| match error.kind() {
                ErrorKind::PermissionDenied => PoolReadError::NoPermission,
                _ => PoolReadError::NotFound,
            }),
            past: if is_fork && !is_late { Past::Untraced } else { past },
            may_be_copy: is_fork,
            status: None,
            knows_visibility: false,
            series: BTreeMap::new(),
            has_missed_events: is_late,
            wanted: is_late.then_some(TableReason::Attach),
            is_urgent: is_late,
            began: Instant::now(),
            tables: None,
            tabled: BTreeMap::new(),
        }
    }

    /// It should be polled before its time.
    pub fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    /// Its program has gone.
    pub fn is_outdated(&self) -> bool {
        self.finder.as_ref().is_ok_and(|finder| !finder.memory.is_current())
    }

    pub fn has_pools(&self) -> bool {
        !self.series.is_empty()
    }

    pub fn interpreter(&self) -> Option<(Runtime, &ProcessMemory)> {
        self.finder.as_ref().ok().and_then(|finder| Some((finder.python?, &finder.memory)))
    }

    /// Something has happened that its table should be seen for.
    pub fn look_now(&mut self) {
        self.wanted.get_or_insert(TableReason::Look);
        self.is_urgent = true;
    }

    pub fn note_loss(&mut self) {
        self.has_missed_events = true;
        self.wanted =
            self.wanted.filter(|&it| it == TableReason::Attach).or(Some(TableReason::Loss));
    }

    /// The driver took some of its memory back, `age` ago.
    pub fn note_release(&mut self, age: Duration) {
        if let Some((read, purpose @ (TableReason::Attach | TableReason::Loss))) = self.tables
            && read.elapsed() < age + RACE_WINDOW
        {
            self.wanted = Some(purpose);
        }
    }

    /// What is news. It all belongs to a time just before the call.
    pub fn poll(&mut self) -> Vec<EventKind> {
        let mut events = Vec::new();
        let is_urgent = std::mem::take(&mut self.is_urgent);
        let patience = if is_urgent { URGENT_PATIENCE } else { ROUTINE_PATIENCE };
        let search = if is_urgent && self.status.is_none() { FIRST_SEARCH } else { patience };
        match &mut self.finder {
            Ok(finder) => finder.update(Instant::now() + search),
            Err(PoolReadError::NoPermission) => {
                self.report_status(None, Some(PoolReadError::NoPermission), &mut events);
            }
            Err(_) => {}
        }
        let Ok(finder) = &self.finder else { return events };
        let (status, is_searching) = (finder.status(), finder.is_searching());
        let purpose = self.wanted.or_else(|| self.is_table_due().then_some(TableReason::Look));
        let readings = self.read(finder, purpose, Instant::now() + patience);

        if finder.has_ended() {
            for Reading { totals, .. } in readings.into_iter().flatten() {
                let is_polled = self.level < Level::Tensor && finder.memory.is_current();
                if let Some(series) = self.series.get_mut(&totals.device).filter(|_| is_polled) {
                    series.advance_peaks(totals);
                    series.send_bytes(false, &mut events);
                }
            }
            return events;
        }
        let is_on_gpu = readings.iter().flatten().any(|it| it.totals.device != Device::Cpu);
        if is_on_gpu && !std::mem::replace(&mut self.knows_visibility, true) {
            events.extend(finder.visibility().map(|it| Fact::Visibility(it).into()));
        }
        if let Some((framework, obstacle)) = status {
            self.may_be_copy &= obstacle.is_none() || is_searching;
            let is_torn = readings.is_none() && self.series.is_empty();
            let obstacle = obstacle.or(is_torn.then_some(PoolReadError::Inconsistent));
            self.report_status(Some(framework), obstacle, &mut events);
        } else {
            self.may_be_copy = false;
        }
        if let Some(readings) = readings {
            self.record(readings, purpose, &mut events);
            if !is_searching {
                self.past = Past::Traced;
            }
        }
        events
    }

    fn is_table_due(&self) -> bool {
        self.tables.is_none_or(|(read, _)| {
            read.elapsed() >= (self.began.elapsed() / 4).min(LONGEST_BETWEEN_TABLES)
        })
    }

    /// One for each device that has been used; `None` if the totals would not hold still.
    fn read(
        &self,
        finder: &Finder,
        purpose: Option<TableReason>,
        deadline: Instant,
    ) -> Option<Vec<Reading>> {
        let mut readings: Vec<Reading> = Vec::new();
        if let Some(Ok(torch)) = &finder.torch {
            for totals in torch.totals(&finder.memory).ok()? {
                let is_used = totals.reserved.is_some_and(|reserved| reserved.peak > 0)
                    || totals.counts.out_of_memory > Some(0)
                    || self.series.contains_key(&totals.device);
                let is_known = self.tabled.get(&totals.device) == Some(&totals);
                let wants_table =
                    is_used && purpose.is_some_and(|it| it != TableReason::Look || !is_known);
                let read = || torch.table(&finder.memory, totals.device, deadline);
                let (totals, table) = match wants_table.then(read).flatten() {
                    Some((totals, table)) => (totals, Some(table)),
                    None => (totals, None),
                };
                let lacks_table = wants_table && table.is_none();
                readings.extend(is_used.then_some(Reading {
                    totals,
                    table,
                    lacks_table,
                    is_bfc: false,
                }));
            }
        }
        for totals in finder.bfc_totals()? {
            match readings.iter_mut().find(|other| other.totals.device == totals.device) {
                Some(other) => other.add(totals),
                None => {
                    readings.push(Reading { totals, table: None, lacks_table: false, is_bfc: true })
                }
            }
        }
        Some(readings)
    }

    fn record(
        &mut self,
        readings: Vec<Reading>,
        purpose: Option<TableReason>,
        events: &mut Vec<EventKind>,
    ) {
        let repairs = purpose.is_some_and(|purpose| purpose != TableReason::Look);
        if !readings.iter().any(|reading| reading.lacks_table) || !repairs {
            self.wanted = None;
        }
        if let Some(purpose) = purpose.filter(|_| !readings.is_empty()) {
            self.tables = Some((Instant::now(), purpose));
        }
        for Reading { totals, table, is_bfc, .. } in readings {
            let device = totals.device;
            let series =
                self.series.entry(device).or_insert_with(|| Series::new(totals, self.past, events));
            series.advance(totals);
            let is_polled = self.level < Level::Tensor || (is_bfc && self.has_missed_events);
            if is_polled || (repairs && !is_bfc) {
                series.send_bytes(!is_polled, events);
            }
            if is_polled || table.is_some() {
                series.send_counts(events);
            }
            if let Some((table, purpose)) = table.zip(purpose) {
                self.tabled.insert(device, series.last());
                let purpose = if self.level == Level::Tensor { purpose } else { TableReason::Look };
                events.push(Fact::Blocks { device, purpose, table }.into());
            }
        }
    }

    fn report_status(
        &mut self,
        framework: Option<Library>,
        obstacle: Option<PoolReadError>,
        events: &mut Vec<EventKind>,
    ) {
        let status = Fact::Allocator { framework, obstacle, may_be_copy: self.may_be_copy };
        if self.status.as_ref() != Some(&status) {
            log::debug!("process {}: {status:?}", self.id.pid());
            events.push(self.status.insert(status).clone().into());
        }
    }
}

struct Reading {
    totals: Totals,
    table: Option<BlockTable>,
    lacks_table: bool,
    is_bfc: bool,
}

impl Reading {
    /// Another pool on the same device. Their peaks need not have come together.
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
