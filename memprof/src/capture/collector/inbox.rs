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

use crate::capture::protocol::{self, Order};

pub enum Message {
    Order(Order),
    /// A thread of the job is stopped until `release` is dropped. `exiting` is its PID if it
    /// stopped on its way out.
    Held {
        exiting: Option<u32>,
        release: Sender<()>,
    },
    HoldTimedOut,
}

pub struct Inbox {
    epoll: Epoll,
    messages: Receiver<Message>,
    postbox: Postbox,
}

#[derive(Clone)]
pub struct Postbox {
    messages: Sender<Message>,
    bell: Arc<EventFd>,
}

impl Inbox {
    pub fn new(mut orders: UnixStream) -> Result<Self> {
        let (sender, messages) = mpsc::channel();
        let postbox = Postbox { messages: sender, bell: Arc::new(EventFd::new()?) };
        let inbox = Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            messages,
            postbox: postbox.clone(),
        };
        inbox.wake_for(&*postbox.bell)?;
        thread::Builder::new().name("orders".into()).spawn(move || {
            while let Ok(order) = protocol::receive(&mut orders) {
                postbox.post(Message::Order(order));
            }
            postbox.post(Message::Order(Order::Stop));
        })?;
        Ok(inbox)
    }

    pub fn postbox(&self) -> Postbox {
        self.postbox.clone()
    }

    /// Edge-triggered: a ring that merely holds records is no reason to wake.
    pub fn wake_for(&self, descriptor: impl AsFd) -> Result<()> {
        Ok(self
            .epoll
            .add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?)
    }

    pub fn wait(&self, timeout: Duration) -> Result<Vec<Message>> {
        match self.epoll.wait(&mut [EpollEvent::empty(); 64], EpollTimeout::try_from(timeout)?) {
            Ok(_) | Err(Errno::EINTR) => Ok(self.messages.try_iter().collect()),
            Err(error) => Err(error.into()),
        }
    }
}

impl Postbox {
    pub fn post(&self, message: Message) {
        if self.messages.send(message).is_ok() {
            let _ = self.bell.write(1);
        }
    }
}
