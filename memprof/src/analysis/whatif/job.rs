//! One process on one device, as the subject of a replay, and the card that it runs on.

use anyhow::{Result, bail};

use crate::analysis::device_name::DeviceName;
use crate::analysis::device_view::{DeviceView, device_views};
use crate::ledger::{Ledger, TimeSeries};
use crate::model::{Event, ImportedFile, Level, Library, total};

/// Plays a trace's events, with their requests, from its start. A replay may call it many times.
pub type Play<'a> = dyn Fn(&mut dyn FnMut(&Event)) -> Result<()> + 'a;

/// Plays events that are in memory.
pub(crate) fn play_events(events: &[Event]) -> impl Fn(&mut dyn FnMut(&Event)) -> Result<()> {
    |sink| {
        events.iter().for_each(sink);
        Ok(())
    }
}

/// More than any card has, and small enough that sums do not overflow.
pub(super) const UNLIMITED: u64 = 1 << 60;
/// Stands in for the size of a card that has no counters.
const UNKNOWN_CARD_BYTES: u64 = 1 << 40;

pub(super) struct Job<'a> {
    pub view: DeviceView<'a>,
    pub play: &'a Play<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Card {
    /// The device's total as CUDA reports it, of which a memory fraction is a share.
    pub device_bytes: u64,
    /// What the pool and the traced libraries can have together.
    pub room: u64,
}

impl Card {
    /// Nothing fails on this card, even under a memory fraction.
    pub const ROOMY: Self = Self { device_bytes: 1 << 56, room: UNLIMITED };
}

impl<'a> Job<'a> {
    /// Every process and device that can be replayed.
    pub fn all(ledger: &'a Ledger, play: &'a Play<'a>) -> impl Iterator<Item = Self> {
        Self::with_tensors(ledger, play).filter(|job| !job.view.has_slept())
    }

    fn with_tensors(ledger: &'a Ledger, play: &'a Play<'a>) -> impl Iterator<Item = Self> {
        let views = ledger.processes().iter().flat_map(|process| device_views(ledger, process));
        views
            .filter(|_| ledger.imported_file() != Some(ImportedFile::SnapshotWithoutHistory))
            .map(move |view| Self { view, play })
            .filter(|job| job.view.account.pool.allocated.is_used() || job.uses_driver_pool())
    }

    /// The jobs on GPUs, of which there is at least one. Those that ran out of memory come first,
    /// and then the highest peaks.
    pub fn on_gpus(ledger: &'a Ledger, play: &'a Play<'a>) -> Result<Vec<Self>> {
        let mut jobs: Vec<_> =
            Self::all(ledger, play).filter(|it| it.view.name != DeviceName::Cpu).collect();
        jobs.sort_by_key(|job| std::cmp::Reverse((job.has_oom(), job.peak())));
        // An answer for the other processes alone could say that the job fits when it does not.
        if let Some(job) = Self::with_tensors(ledger, play).find(|job| job.view.has_slept()) {
            bail!(
                "process {} puts its pools to sleep, which the replay does not model. `memprof \
                 analyze` gives its peak of used memory, and what stays during sleep",
                job.view.process.id.pid()
            );
        }
        if !jobs.is_empty() {
            return Ok(jobs);
        }
        let cause = match ledger.level() {
            _ if let Some(file) = ledger.imported_file()
                && file != ImportedFile::ProfilerTrace =>
            {
                format!("it is {}", file.name())
            }
            Level::Counters if ledger.is_imported() => "it was made by another tool".into(),
            Level::Tensor if ledger.lost_events() > 0 || ledger.gaps().next().is_some() => {
                "events are missing from it".into()
            }
            Level::Tensor if Self::all(ledger, play).next().is_some() => {
                bail!(
                    "it has no tensor events on a GPU, since the job kept its tensors on the host"
                )
            }
            Level::Tensor => "no traced process allocated a tensor".into(),
            level => format!("it was recorded at level {level}"),
        };
        bail!(
            "it has no tensor events, since {cause}. Record the job with `memprof run \
             --level tensor -- COMMAND`"
        )
    }

    pub fn trains(&self) -> bool {
        self.view.trains()
    }

    pub fn has_oom(&self) -> bool {
        self.view.account.pool.out_of_memory > 0
    }

    pub fn peak(&self) -> u64 {
        self.view.allocated_bytes().value(TimeSeries::peak).unwrap_or(0)
    }

    /// Whether the framework takes each tensor from the driver, as `backend:cudaMallocAsync` does.
    pub fn uses_driver_pool(&self) -> bool {
        let account = self.view.account;
        self.view.has(Library::is_framework)
            && !account.pool.allocated.is_used()
            && account.stream_ordered.is_used()
    }

    pub fn has_caching_allocator(&self) -> bool {
        self.view.account.pool.totals_source().is_reported()
    }

    /// What the GPU charges the process beyond its pool and its traced libraries.
    pub fn context(&self) -> Option<u64> {
        self.view.used().series().map(|_| self.view.account.unattributed)
    }

    pub fn is_context_in_doubt(&self) -> bool {
        let DeviceView { ledger, process, .. } = self.view;
        process.is_unattributed_in_doubt(self.view.device(), ledger.end_of(process))
    }

    /// What a card loses before the pool and the libraries get any.
    pub fn overhead(&self) -> u64 {
        total([self.context().unwrap_or(0), self.driver_reserved()]).min(UNLIMITED)
    }

    /// A card of this capacity that the job has to itself.
    pub fn card(&self, capacity: u64) -> Card {
        let capacity = capacity.min(UNLIMITED);
        Card {
            device_bytes: capacity.saturating_sub(self.driver_reserved()),
            room: capacity.saturating_sub(self.overhead()),
        }
    }

    /// The recorded card, as the job would have it to itself.
    pub fn own_card(&self) -> Card {
        self.card(self.view.capacity().unwrap_or(UNKNOWN_CARD_BYTES))
    }

    /// What other processes held on the GPU at the job's last OOM, or else at the end.
    pub fn used_by_others(&self) -> u64 {
        let DeviceView { ledger, process, .. } = self.view;
        let snapshot = self.view.gpu().and_then(|gpu| {
            let at_oom = process.incidents.kept.last().and_then(|oom| oom.cards.get(&gpu));
            at_oom.or_else(|| Some(ledger.cards.at_the_end(gpu)?.1))
        });
        let listed = snapshot.into_iter().flat_map(|it| &it.tenants);
        total(listed.filter(|it| it.pid != process.id.pid()).filter_map(|it| it.used))
    }

    /// The most that the pool could have had at its last OOM, where an imported file says so.
    pub fn stated_room(&self) -> Option<u64> {
        let mut ooms = self.view.process.incidents.kept.iter();
        let last = ooms.rfind(|it| it.request.device == self.view.device())?;
        last.stated_room().map(|it| it.min(UNLIMITED))
    }

    fn driver_reserved(&self) -> u64 {
        self.view.gpu().and_then(|gpu| self.view.ledger.cards.latest(gpu)?.reserved).unwrap_or(0)
    }
}
