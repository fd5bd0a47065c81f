//! How other threads reach a driver.

use std::sync::mpsc::{self, Receiver, Sender};

use crate::net::poller::Waker;

/// The queue needs no bound: stores and checks are paced by timers, and other senders wait for a reply.
pub struct Mailbox<M> {
    queue: Sender<M>,
    waker: Waker,
}

impl<M> Clone for Mailbox<M> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), waker: self.waker.clone() }
    }
}

impl<M> PartialEq for Mailbox<M> {
    fn eq(&self, other: &Self) -> bool {
        self.waker.token() == other.waker.token()
    }
}

impl<M> Mailbox<M> {
    pub fn new(waker: Waker) -> (Self, Receiver<M>) {
        let (queue, inbox) = mpsc::channel();
        (Self { queue, waker }, inbox)
    }

    /// The waker of the driver that reads it.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Mail for a driver that has stopped is dropped.
    pub fn post(&self, mail: M) {
        if self.queue.send(mail).is_ok() {
            self.waker.wake();
        }
    }
}
