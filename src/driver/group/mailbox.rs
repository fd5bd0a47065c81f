//! How other threads reach the election's.

use std::net::IpAddr;
use std::sync::mpsc::{self, Receiver, Sender};

use tokio::sync::oneshot;

use super::{Handover, Snapshot, StopReason};
use crate::election::{MoveError, Node, Outcome, Role, StoreEvent};
use crate::net::poller::Poller;

pub enum Mail {
    Store(StoreEvent),
    Check(Checked),
    Rewired,
    Drain(bool),
    Snapshot(oneshot::Sender<Snapshot>),
    Move(Option<IpAddr>, oneshot::Sender<Result<Node, MoveError>>),
    Stop { stop_reason: StopReason, reply: oneshot::Sender<Handover> },
}

/// What one check means for this node, and why.
pub struct Checked {
    pub verdict: (Outcome, String),
    /// What it means instead if this node is the holder.
    pub for_a_holder: Option<(Outcome, String)>,
}

impl Checked {
    pub fn verdict_on(self, role: Role) -> (Outcome, String) {
        self.for_a_holder.filter(|_| role == Role::Holder).unwrap_or(self.verdict)
    }
}

/// The queue needs no bound: stores and checks are paced by timers, and other senders wait for a reply.
pub struct Mailbox<M = Mail> {
    queue: Sender<M>,
    poller: Poller,
}

impl<M> Clone for Mailbox<M> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), poller: self.poller.clone() }
    }
}

impl<M> Mailbox<M> {
    pub fn new(poller: Poller) -> (Self, Receiver<M>) {
        let (queue, inbox) = mpsc::channel();
        (Self { queue, poller }, inbox)
    }

    /// Mail for a group that has stopped is dropped.
    pub fn post(&self, mail: M) {
        if self.queue.send(mail).is_ok() {
            self.poller.ring();
        }
    }
}
