//! What a thread sleeps on: its sockets, wake-ups from other threads, and a precise timer.

use std::io;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::sys::boot_time;
use crate::base::{BootTime, lock};

/// Says which [`Waker`] has input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(u64);

/// For the timer and the eventfd, which are not reported.
const INTERNAL: u64 = 0;

pub struct Poller {
    shared: Arc<Shared>,
    timer: OwnedFd,
    timer_set_to: BootTime,
}

struct Shared {
    epoll: OwnedFd,
    eventfd: OwnedFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last_token: u64,
    woken: Vec<Token>,
    /// Only a sleeping poller needs the eventfd, so a wake-up from its own thread makes no system call.
    is_sleeping: bool,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn new_waker(self: &Arc<Self>) -> Waker {
        let mut state = self.state();
        state.last_token += 1;
        Waker { shared: self.clone(), token: Token(state.last_token) }
    }
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let timer = time::timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        // They are edge-triggered, so neither has to be read.
        for descriptor in [&eventfd, &timer] {
            epoll::add(&epoll, descriptor, EventData::new_u64(INTERNAL), EventFlags::IN | EventFlags::ET)?;
        }
        let shared = Arc::new(Shared { epoll, eventfd, state: Mutex::default() });
        Ok(Self { shared, timer, timer_set_to: BootTime::default() })
    }

    /// A waker with a token of its own.
    pub fn waker(&self) -> Waker {
        self.shared.new_waker()
    }

    /// Sleeps until some waker has input or the time has come, and adds the tokens of those with input to `ready`.
    pub fn wait(&mut self, until: BootTime, ready: &mut Vec<Token>) -> io::Result<()> {
        let sleeps = until > boot_time() && {
            let mut state = self.shared.state();
            state.is_sleeping = state.woken.is_empty();
            state.is_sleeping
        };
        if sleeps && mem::replace(&mut self.timer_set_to, until) != until {
            let nanos = until.as_nanos();
            let it_value = Timespec { tv_sec: (nanos / 1_000_000_000) as _, tv_nsec: (nanos % 1_000_000_000) as _ };
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            time::timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &once)?;
        }
        let mut buffer = [MaybeUninit::<epoll::Event>::uninit(); 512];
        let timeout = (!sleeps).then(Timespec::default);
        match epoll::wait(&self.shared.epoll, &mut buffer, timeout.as_ref()) {
            Ok((events, _)) => {
                let tokens = events.iter().map(|event| { event.data }.u64());
                ready.extend(tokens.filter(|token| *token != INTERNAL).map(Token));
            }
            // The process was stopped and has continued. What arrived meanwhile must be reported before any timeout.
            Err(Errno::INTR) => return self.wait(BootTime::default(), ready),
            Err(error) => return Err(error.into()),
        }
        self.take_woken(ready);
        Ok(())
    }

    /// Adds the tokens of the wakers that have been woken since the last call, with no system call.
    pub fn take_woken(&self, ready: &mut Vec<Token>) {
        let mut state = self.shared.state();
        state.is_sleeping = false;
        ready.append(&mut state.woken);
    }
}

/// Makes a [`Poller`] report one token. It can be used from any thread.
#[derive(Clone)]
pub struct Waker {
    shared: Arc<Shared>,
    token: Token,
}

impl Waker {
    pub fn token(&self) -> Token {
        self.token
    }

    /// Another waker of the same poller, with a token of its own.
    pub fn sibling(&self) -> Self {
        self.shared.new_waker()
    }

    /// Reports the token while the socket has input, until the socket is closed.
    pub fn watch(&self, socket: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.shared.epoll, socket, EventData::new_u64(self.token.0), EventFlags::IN)?)
    }

    /// Reports the token each time that input arrives, even if earlier input is left unread.
    pub fn watch_arrivals(&self, socket: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.shared.epoll, socket, EventData::new_u64(self.token.0), EventFlags::IN | EventFlags::ET)?)
    }

    /// Reports the token once.
    pub fn wake(&self) {
        let mut state = self.shared.state();
        if !state.woken.contains(&self.token) {
            state.woken.push(self.token);
        }
        let was_sleeping = mem::take(&mut state.is_sleeping);
        drop(state);
        if was_sleeping {
            // This fails only after 2^64 wake-ups.
            let _ = rustix::io::write(&self.shared.eventfd, &1u64.to_ne_bytes());
        }
    }
}
