//! What an election's thread sleeps on: its sockets, a bell that other threads ring, and a precise timer.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::base::BootTime;

const BELL: u64 = 1;

/// It does not say what is ready. There are few sockets, and they must be read in a fixed order anyway.
#[derive(Clone)]
pub struct Poller(Arc<Descriptors>);

struct Descriptors {
    epoll: OwnedFd,
    bell: OwnedFd,
    timer: OwnedFd,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let timer = time::timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &bell, EventData::new_u64(BELL), EventFlags::IN)?;
        epoll::add(&epoll, &timer, EventData::new_u64(0), EventFlags::IN)?;
        Ok(Self(Arc::new(Descriptors { epoll, bell, timer })))
    }

    /// Wakes while the socket has input, until it is closed. If several pollers watch it, one of them wakes.
    pub fn watch(&self, socket: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.0.epoll, socket, EventData::new_u64(0), EventFlags::IN | EventFlags::EXCLUSIVE)?)
    }

    /// For a socket that stays open for others.
    pub fn unwatch(&self, socket: impl AsFd) -> io::Result<()> {
        Ok(epoll::delete(&self.0.epoll, socket)?)
    }

    /// Ends the current or the next [`Self::wait`], from any thread.
    pub fn ring(&self) {
        // It fails only if the bell has already been rung 2^64 times.
        let _ = rustix::io::write(&self.0.bell, &1u64.to_ne_bytes());
    }

    pub fn wait(&self, until: BootTime) -> io::Result<()> {
        // Setting the timer also clears its last expiry. A time of zero would switch it off.
        let nanos = until.as_nanos().max(1);
        let it_value = Timespec { tv_sec: (nanos / 1_000_000_000) as _, tv_nsec: (nanos % 1_000_000_000) as _ };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        time::timerfd_settime(&self.0.timer, TimerfdTimerFlags::ABSTIME, &once)?;

        let mut ready = [epoll::Event { flags: EventFlags::empty(), data: EventData::new_u64(0) }; 8];
        let count = match epoll::wait(&self.0.epoll, &mut ready, None) {
            Err(Errno::INTR) => 0,
            count => count?,
        };
        if ready[..count].iter().any(|event| { event.data }.u64() == BELL) {
            rustix::io::read(&self.0.bell, &mut [0; 8])?;
        }
        Ok(())
    }
}
