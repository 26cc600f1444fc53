//! Polls the counters that need no eBPF, on a thread of its own: NVML's calls share a lock, and can hang.

mod cards;
mod life;
mod member;
mod roster;

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::mpsc::UnboundedSender;

use self::cards::Cards;
pub use self::life::Life;
use self::member::{AllCharges, Occasion, PRIVATE_BYTES_REST};
use self::roster::Roster;
use super::{Clock, Target};
use crate::host::{Gpus, HostMemory};
use crate::model::{Event, Fact, GpuIndex, GpuSnapshot, ProcessId, Sample};

/// Polling NVML much faster holds the driver's lock against the job.
const SHORTEST_HURRIED_INTERVAL: Duration = Duration::from_millis(50);
/// How long a held process may wait for its last sample.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

const PARTIAL_VIEW: &str = "memprof has a PID namespace of its own, so it sees only the processes in that, and a driver \
     before 565 may give their memory under other PIDs. For the whole node, run it in the host's (--pid=host, hostPID).";

enum Wish {
    Adopt(ProcessId, Vec<String>),
    Hurry,
    Now(ProcessId, Occasion, Sender<()>),
    Stop,
}

#[derive(Clone)]
pub struct Sampler(Sender<Wish>);

impl Sampler {
    /// It `reads_pools` if no collector does.
    pub fn start(
        target: Target,
        gpus: Gpus,
        interval: Duration,
        clock: Clock,
        reads_pools: bool,
        output: UnboundedSender<Vec<Event>>,
    ) -> Result<Self> {
        let (sender, wishes) = mpsc::channel();
        // On a whole node all processes share that part, which shrinks as the samples get slower.
        let node_rest = (interval.as_millis().min(10_000) as u32).max(PRIVATE_BYTES_REST);
        let mut poller = Poller {
            node_rest: matches!(target, Target::Node).then_some(node_rest),
            roster: Roster::new(target),
            gpus,
            clock,
            output,
            reads_pools,
            cards: Cards::default(),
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
        self.wait_for(process, if is_exiting { Occasion::Exit } else { Occasion::End });
    }

    /// The same for a routine sample.
    pub fn refresh(&self, process: ProcessId) {
        self.wait_for(process, Occasion::Routine);
    }

    fn wait_for(&self, process: ProcessId, occasion: Occasion) {
        let (done, wait) = mpsc::channel();
        self.wish(Wish::Now(process, occasion, done));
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
    reads_pools: bool,
    node_rest: Option<u32>,
    cards: Cards,
    /// The last sample of each GPU and, as `None`, of the host.
    node: BTreeMap<Option<GpuIndex>, Sample>,
    noted: Vec<Event>,
}

impl Poller {
    fn run(&mut self, interval: Duration, wishes: &Receiver<Wish>) {
        loop {
            self.poll(None, false);
            let last = Instant::now();
            let mut due = last + interval;
            while let Some(wait) = due.checked_duration_since(Instant::now()) {
                match wishes.recv_timeout(wait) {
                    Ok(Wish::Adopt(process, command)) => {
                        self.roster.adopt(process, command);
                        due = due.min(last + SHORTEST_HURRIED_INTERVAL);
                    }
                    Ok(Wish::Hurry) => due = due.min(last + SHORTEST_HURRIED_INTERVAL),
                    Ok(Wish::Now(process, occasion, _done)) => {
                        self.poll(Some((process, occasion)), occasion != Occasion::Routine)
                    }
                    Ok(Wish::Stop) | Err(RecvTimeoutError::Disconnected) => {
                        return self.poll(None, true);
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                }
            }
        }
    }

    /// Sends what has changed, for one process or for all.
    fn poll(&mut self, only: Option<(ProcessId, Occasion)>, is_urgent: bool) {
        let mut events = Vec::new();
        let charges = read_charges(&mut self.gpus, &mut events);
        events.retain(|note| !self.noted.contains(note));
        self.noted.extend(events.iter().cloned());
        if only.is_none() {
            self.poll_node(&mut events);
            self.roster.update(&charges, &mut events);
        }
        let count = self.roster.members().count() as u32;
        let rest = self.node_rest.map_or(PRIVATE_BYTES_REST, |rest| rest.saturating_mul(count));
        for member in self.roster.members() {
            match only {
                None => member.sample(&charges, Occasion::Routine, rest, &mut events),
                Some((process, occasion)) if process == member.id => {
                    member.sample(&charges, occasion, rest, &mut events)
                }
                Some(_) => {}
            }
            if self.reads_pools {
                member.poll_pools(self.clock, is_urgent, &mut events);
            }
        }
        for card in self.cards.read(&mut self.gpus, &charges) {
            self.cards.record(card, is_urgent, &mut events);
        }
        // Stamped after the readings, so that nothing they include comes later.
        let time = self.clock.now();
        events.iter_mut().for_each(|event| event.time = time);
        let _ = self.output.send(events);
    }

    fn poll_node(&mut self, events: &mut Vec<Event>) {
        for sample in read_node(&self.gpus) {
            let device = if let Sample::Gpu { gpu, .. } = sample { Some(gpu) } else { None };
            // The host's is always sent, which is how time passes in a trace where nothing changes.
            if self.node.insert(device, sample) != Some(sample) || device.is_none() {
                events.push(Event::sample(0, ProcessId::NODE, sample));
            }
        }
    }
}

/// What is in use on each device, by anyone.
pub fn read_node(gpus: &Gpus) -> Vec<Sample> {
    let on_gpus = gpus.indices().map(|gpu| Sample::Gpu { gpu, used: gpus.memory(gpu).used });
    let on_host = HostMemory::read().map(|memory| Sample::Host {
        resident: memory.used,
        private: None,
        peak: None,
    });
    on_gpus.chain(on_host).collect()
}

pub fn read_cards(gpus: &mut Gpus, notes: &mut Vec<Event>) -> Vec<GpuSnapshot> {
    let mut cards = BTreeMap::new();
    // A torn one is left out, and so read again.
    for notes in [notes, &mut Vec::new(), &mut Vec::new()] {
        let charges = read_charges(gpus, notes);
        cards
            .extend(Cards::default().read(gpus, &charges).into_iter().map(|card| (card.gpu, card)));
        if cards.len() >= charges.len() {
            break;
        }
    }
    cards.into_values().collect()
}

fn read_charges(gpus: &mut Gpus, notes: &mut Vec<Event>) -> AllCharges {
    let mut charges = AllCharges::new();
    let mut note = |text: String| notes.push(Event::fact(0, ProcessId::NODE, Fact::Note { text }));
    if !gpus.list.is_empty() && !crate::host::process::sees_whole_node() {
        note(PARTIAL_VIEW.into());
    }
    if gpus.list.iter().any(|gpu| gpu.total_bytes.is_none()) {
        note("A GPU does not tell its size, as when it shares the host's memory; `cpu` then shows how full that is.".into());
    }
    for gpu in gpus.indices() {
        match gpus.charges(gpu) {
            Ok(list) => drop(charges.insert(gpu, list)),
            Err(reason) => note(format!("gpu:{gpu}: {reason}.")),
        }
    }
    charges
}
