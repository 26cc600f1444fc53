//! Records everyone on each GPU, so that its memory can be seen to add up.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::member::AllCharges;
use crate::host::{Gpus, process};
use crate::model::{self, Event, Fact, GpuIndex, GpuProcess, GpuSnapshot, ProcessId};

const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Cards {
    latest: BTreeMap<GpuIndex, Latest>,
}

struct Latest {
    card: GpuSnapshot,
    is_sent: bool,
    last_sent: Instant,
}

impl Cards {
    pub fn read(&self, gpus: &mut Gpus, charges: &AllCharges) -> Vec<GpuSnapshot> {
        let read = |(&gpu, charges): (_, &crate::host::UsageByPid)| {
            let known = self.latest.get(&gpu).map_or(&[][..], |latest| &latest.card.tenants);
            let tenant = |(&pid, &used)| {
                let known = known.iter().find(|tenant| tenant.pid == pid && tenant.used == used);
                let title = known.map(|tenant| tenant.title.clone());
                let title = title.unwrap_or_else(|| model::title(&process::command(pid)));
                GpuProcess { pid, title, used }
            };
            let (memory, tenants) = (gpus.memory(gpu), charges.iter().map(tenant).collect());
            // A process has freed memory, gone, or taken a lot between the two readings.
            let listed = model::total(charges.values().flatten().copied());
            let is_torn = memory
                .used
                .is_some_and(|used| used.checked_sub(listed).is_none_or(|rest| rest > listed / 4))
                && gpus.charges(gpu).as_ref() != Ok(charges);
            (!is_torn).then_some(GpuSnapshot {
                gpu,
                used: memory.used,
                reserved: memory.reserved,
                tenants,
            })
        };
        charges.iter().filter_map(read).collect()
    }

    /// Adds `card` after the samples in `events`, unless it is no news or too soon.
    pub fn record(&mut self, card: GpuSnapshot, is_urgent: bool, events: &mut Vec<Event>) {
        let event = |card: &GpuSnapshot| Event::fact(0, ProcessId::NODE, Fact::Card(card.clone()));
        let pids =
            |card: &GpuSnapshot| card.tenants.iter().map(|tenant| tenant.pid).collect::<Vec<_>>();
        let mut latest = Latest { card, is_sent: false, last_sent: Instant::now() };
        let mut is_due = true;
        if let Some(old) = self.latest.remove(&latest.card.gpu) {
            if pids(&old.card) == pids(&latest.card) {
                is_due = is_urgent || old.last_sent.elapsed() >= SHORTEST_INTERVAL;
                latest.is_sent = old.is_sent && old.card == latest.card && !is_urgent;
                latest.last_sent = old.last_sent;
            } else if !old.is_sent {
                // The last sight of whoever has left.
                events.insert(0, event(&old.card));
            }
        }
        if is_due && !latest.is_sent {
            events.push(event(&latest.card));
            (latest.is_sent, latest.last_sent) = (true, Instant::now());
        }
        self.latest.insert(latest.card.gpu, latest);
    }
}
