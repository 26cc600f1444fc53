//! Everything that the collector's main thread waits for.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::EventFd;

use crate::capture::protocol::{self, CollectorCommand};
use crate::model::ExitStatus;

pub enum Input {
    Command(CollectorCommand),
    /// A thread of the job is stopped until `release` is dropped. `exiting` is its PID if it
    /// stopped while exiting.
    Held {
        exiting: Option<u32>,
        release: Sender<()>,
    },
    HoldTimedOut,
    /// A thread of the job has ended. A main thread ends last, with its process's status.
    Exited {
        thread: u32,
        status: ExitStatus,
    },
}

pub struct InputQueue {
    epoll: Epoll,
    channel: Receiver<Input>,
    sender: InputSender,
}

#[derive(Clone)]
pub struct InputSender {
    channel: Sender<Input>,
    wakeup: Arc<EventFd>,
}

impl InputQueue {
    pub fn new(mut socket: UnixStream) -> Result<Self> {
        let (sending_end, channel) = mpsc::channel();
        let sender = InputSender { channel: sending_end, wakeup: Arc::new(EventFd::new()?) };
        let inputs = Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            channel,
            sender: sender.clone(),
        };
        inputs.wake_for(&*sender.wakeup)?;
        thread::Builder::new().name("commands".into()).spawn(move || {
            while let Ok(command) = protocol::receive(&mut socket) {
                sender.send(Input::Command(command));
            }
            sender.send(Input::Command(CollectorCommand::Stop));
        })?;
        Ok(inputs)
    }

    pub fn sender(&self) -> InputSender {
        self.sender.clone()
    }

    /// Wakeups are edge-triggered, so a ring buffer that merely holds records causes none.
    pub fn wake_for(&self, descriptor: impl AsFd) -> Result<()> {
        Ok(self
            .epoll
            .add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?)
    }

    pub fn wait(&self, timeout: Duration) -> Result<Vec<Input>> {
        match self.epoll.wait(&mut [EpollEvent::empty(); 64], EpollTimeout::try_from(timeout)?) {
            Ok(_) | Err(Errno::EINTR) => Ok(self.channel.try_iter().collect()),
            Err(error) => Err(error.into()),
        }
    }
}

impl InputSender {
    pub fn send(&self, message: Input) {
        if self.channel.send(message).is_ok() {
            let _ = self.wakeup.write(1);
        }
    }
}
