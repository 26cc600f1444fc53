//! The rings of all the processes in which the library is at work.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::listener::Listener;
use super::memory::{Controls, SharedMemory};
use super::ring::SharedRing;
use crate::capture::collector::process_event::{ProcessChange, ProcessEvent};
use crate::host::process;

#[derive(Default)]
pub struct SharedRings {
    pub controls: Controls,
    /// By PID.
    pub active: BTreeMap<u32, SharedRing>,
    listener: Option<Listener>,
    /// The rings that have come, oldest first, each with whether its event has been given out.
    arrived: Vec<(SharedRing, bool)>,
}

impl SharedRings {
    /// Returns the descriptors that the library wakes the collector through.
    pub fn listen(&mut self, socket: u64, token: u64) -> io::Result<[BorrowedFd<'_>; 2]> {
        Ok(self.listener.insert(Listener::bind(socket, token)?).descriptors())
    }

    /// What the library has reported, up to the time `limit`.
    pub fn read_changes(&mut self, limit: u64) -> Vec<ProcessEvent> {
        for (pid, file) in self.listener.iter().flat_map(Listener::receive) {
            match SharedMemory::map(&file).map(Arc::new) {
                Ok(memory) => {
                    let known = Some(pid).filter(|&pid| pid != 0);
                    let Some(pid) = known.or_else(|| exited_fork(&memory)) else { continue };
                    self.controls.add(&memory);
                    self.arrived.push((SharedRing::new(pid, memory), false));
                }
                Err(error) => log::debug!("process {pid}: cannot map its ring: {error:#}"),
            }
        }
        let mut events = Vec::new();
        for (ring, is_due) in &mut self.arrived {
            let (time, pid) = (ring.opened(), ring.pid);
            *is_due = time <= limit;
            events.extend(is_due.then_some(ProcessEvent {
                time,
                pid,
                change: ProcessChange::Hooked,
            }));
        }
        let due = self.arrived.iter_mut().filter(|(_, is_due)| *is_due).map(|(ring, _)| ring);
        for ring in due.chain(self.active.values_mut()) {
            ring.start_round();
            let (pid, change) = (ring.pid, ProcessChange::Loaded);
            events.extend(ring.take_load(limit).map(|time| ProcessEvent { time, pid, change }));
        }
        events
    }

    /// The ring that a [`ProcessChange::Hooked`] is about.
    pub fn take_arrived(&mut self, pid: u32) -> Option<SharedRing> {
        let index = self.arrived.iter().position(|(ring, is_due)| *is_due && ring.pid == pid)?;
        Some(self.arrived.remove(index).0)
    }

    /// Whether a process waits, whose message may have been read already.
    pub fn is_awaited(&self) -> bool {
        !self.arrived.is_empty() || self.active.values().any(SharedRing::has_new_hold)
    }

    /// Notes the holds that [`Self::release`] is to end. Returns the PIDs that are held at their exit.
    pub fn take_holds(&mut self) -> Vec<u32> {
        self.active.values_mut().filter_map(|ring| ring.take_holds().then_some(ring.pid)).collect()
    }

    pub fn release(&mut self) {
        self.active.values_mut().for_each(SharedRing::release);
    }
}

/// The PID that a fork gives for itself, unless that is a running process's.
fn exited_fork(memory: &SharedMemory) -> Option<u32> {
    let control = memory.ring.control();
    let (pid, parent) = (control.pid.load(Relaxed), control.forked_from.load(Relaxed));
    (pid != 0 && parent != 0 && process::stat(pid).is_none()).then_some(pid)
}
