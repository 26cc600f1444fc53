//! Polls the counters that need no eBPF, on a thread of its own: NVML's calls share a lock, and can hang.

mod member;
mod roster;

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::mpsc::UnboundedSender;

use self::member::Occasion;
use self::roster::Roster;
use super::{Clock, Target};
use crate::host::{Gpus, HostMemory};
use crate::model::{Event, Fact, GpuIndex, ProcessId, Sample};

/// Polling NVML much faster holds the driver's lock against the job.
const SHORTEST_HURRIED_INTERVAL: Duration = Duration::from_millis(50);
/// How long a held process may wait for its last sample.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

enum Wish {
    Adopt(ProcessId, Vec<String>),
    Hurry,
    Now(ProcessId, Occasion, Sender<()>),
    Stop,
}

#[derive(Clone)]
pub struct Sampler(Sender<Wish>);

impl Sampler {
    pub fn start(
        target: Target,
        gpus: Gpus,
        interval: Duration,
        clock: Clock,
        output: UnboundedSender<Vec<Event>>,
    ) -> Result<Self> {
        let (sender, wishes) = mpsc::channel();
        let mut poller = Poller {
            roster: Roster::new(target),
            gpus,
            clock,
            output,
            node: BTreeMap::new(),
            noted: Vec::new(),
        };
        thread::Builder::new()
            .name("sampler".into())
            .spawn(move || poller.run(interval, &wishes))?;
        Ok(Self(sender))
    }

    /// Samples a process that the probes found.
    pub fn adopt(&self, process: ProcessId, command: Vec<String>) {
        self.wish(Wish::Adopt(process, command));
    }

    /// A driver call has changed what is used.
    pub fn hurry(&self) {
        self.wish(Wish::Hurry);
    }

    /// Returns once the sample is taken.
    pub fn sample_now(&self, process: ProcessId, is_exiting: bool) {
        let (done, wait) = mpsc::channel();
        self.wish(Wish::Now(
            process,
            if is_exiting { Occasion::Exit } else { Occasion::End },
            done,
        ));
        let _ = wait.recv_timeout(LONGEST_WAIT);
    }

    /// Takes a last sample, and closes the output.
    pub fn stop(&self) {
        self.wish(Wish::Stop);
    }

    fn wish(&self, wish: Wish) {
        // Once it has stopped, there is nothing left to wish for.
        let _ = self.0.send(wish);
    }
}

struct Poller {
    roster: Roster,
    gpus: Gpus,
    clock: Clock,
    output: UnboundedSender<Vec<Event>>,
    /// The last sample of each GPU and, as `None`, of the host.
    node: BTreeMap<Option<GpuIndex>, Sample>,
    noted: Vec<String>,
}

impl Poller {
    fn run(&mut self, interval: Duration, wishes: &Receiver<Wish>) {
        loop {
            self.poll(None);
            let last = Instant::now();
            let mut due = last + interval;
            while let Some(wait) = due.checked_duration_since(Instant::now()) {
                match wishes.recv_timeout(wait) {
                    Ok(Wish::Adopt(process, command)) => self.roster.adopt(process, command),
                    Ok(Wish::Hurry) => due = due.min(last + SHORTEST_HURRIED_INTERVAL),
                    Ok(Wish::Now(process, occasion, _done)) => self.poll(Some((process, occasion))),
                    Ok(Wish::Stop) | Err(RecvTimeoutError::Disconnected) => return self.poll(None),
                    Err(RecvTimeoutError::Timeout) => {}
                }
            }
        }
    }

    /// Sends what has changed, for one process or for all.
    fn poll(&mut self, only: Option<(ProcessId, Occasion)>) {
        let mut events = Vec::new();
        let mut charges = BTreeMap::new();
        for gpu in self.gpus.indices() {
            match self.gpus.charges(gpu) {
                Ok(list) => drop(charges.insert(gpu, list)),
                Err(reason) => self.note(format!("gpu:{gpu}: {reason}."), &mut events),
            }
        }
        if only.is_none() {
            self.poll_node(&mut events);
            self.roster.update(&charges, &mut events);
        }
        for member in self.roster.members() {
            match only {
                None => member.sample(&charges, Occasion::Routine, &mut events),
                Some((process, occasion)) if process == member.id => {
                    member.sample(&charges, occasion, &mut events)
                }
                Some(_) => {}
            }
        }
        // Stamped after the readings, so that nothing they include comes later.
        let time = self.clock.now();
        events.iter_mut().for_each(|event| event.time = time);
        let _ = self.output.send(events);
    }

    fn poll_node(&mut self, events: &mut Vec<Event>) {
        let gpus = self
            .gpus
            .indices()
            .map(|gpu| (Some(gpu), Sample::Gpu { gpu, used: self.gpus.memory(gpu).used }));
        let host = HostMemory::read().map(|memory| {
            (None, Sample::Host { resident: memory.used, private: None, peak: None })
        });
        for (device, sample) in gpus.chain(host) {
            if self.node.insert(device, sample) != Some(sample) {
                events.push(Event::sample(0, ProcessId::NODE, sample));
            }
        }
    }

    fn note(&mut self, text: String, events: &mut Vec<Event>) {
        if !self.noted.contains(&text) {
            self.noted.push(text.clone());
            events.push(Event::fact(0, ProcessId::NODE, Fact::Note { text }));
        }
    }
}
