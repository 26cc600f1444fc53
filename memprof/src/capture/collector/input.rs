//! Everything that the collector's main thread waits for.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::EventFd;

use crate::capture::protocol::{self, CollectorCommand};

pub struct InputQueue {
    epoll: Epoll,
    channel: Receiver<CollectorCommand>,
}

impl InputQueue {
    pub fn new(mut socket: UnixStream) -> Result<Self> {
        let ((sender, channel), wakeup) = (mpsc::channel(), EventFd::new()?);
        let inputs = Self { epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, channel };
        inputs.wake_for(&wakeup)?;
        thread::Builder::new().name("commands".into()).spawn(move || {
            let commands = std::iter::from_fn(|| protocol::receive(&mut socket).ok());
            for command in commands.chain([CollectorCommand::Stop]) {
                let _ = (sender.send(command), wakeup.write(1));
            }
        })?;
        Ok(inputs)
    }

    /// Wakeups are edge-triggered, so a ring buffer that merely holds records causes none.
    pub fn wake_for(&self, descriptor: impl AsFd) -> Result<()> {
        Ok(self
            .epoll
            .add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?)
    }

    pub fn wait(&self, timeout: Duration) -> Result<Vec<CollectorCommand>> {
        match self.epoll.wait(&mut [EpollEvent::empty(); 64], EpollTimeout::try_from(timeout)?) {
            Ok(_) | Err(Errno::EINTR) => Ok(self.channel.try_iter().collect()),
            Err(error) => Err(error.into()),
        }
    }
}
