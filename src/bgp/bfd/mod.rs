//! One BFD session in asynchronous mode (RFC 5880 section 6). It owns no socket and reads no clock.

mod packet;
#[cfg(test)]
mod tests;

use std::num::NonZeroU32;
use std::time::Duration;

pub use self::packet::{Packet, State};
use crate::base::BootTime;
use crate::config::BfdTimes;

/// The least interval between packets while the session is not up (section 6.8.3).
const SLOW: Duration = Duration::from_secs(1);

const NO_DIAGNOSTIC: u8 = 0;
const DETECTION_TIME_EXPIRED: u8 = 1;
const NEIGHBOUR_SIGNALLED_DOWN: u8 = 3;
const ADMINISTRATIVELY_DOWN: u8 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// [`Bfd::deadline`] has come. Deliver waiting packets first.
    Timeout,
    Received(Packet),
    /// Tell the router that the silence to come is no failure.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Send(Packet),
    /// The path was up and has failed. A router that turns BFD off does not cause this (RFC 5882 section 3.2).
    PathFailed,
}

pub struct Bfd {
    times: BfdTimes,
    discriminator: NonZeroU32,
    state: State,
    diagnostic: u8,
    /// The router's last packet, until the detection time has passed.
    remote: Option<Packet>,
    detect_at: Option<BootTime>,
    /// The router has yet to acknowledge the change from the slow rate.
    polling: bool,
    /// When the last periodic packet left. `None` until the first.
    sent_at: Option<BootTime>,
    send_at: Option<BootTime>,
    /// Seeded, so that the state machine is repeatable.
    jitter: fastrand::Rng,
}

impl Bfd {
    /// The first packet is due at once.
    pub fn new(times: BfdTimes, seed: u64, now: BootTime) -> Self {
        Self {
            times,
            discriminator: NonZeroU32::new(seed as u32).unwrap_or(NonZeroU32::MIN),
            state: State::Down,
            diagnostic: NO_DIAGNOSTIC,
            remote: None,
            detect_at: None,
            polling: false,
            sent_at: None,
            send_at: Some(now),
            jitter: fastrand::Rng::with_seed(seed),
        }
    }

    /// Takes one event and appends what must be done, in order.
    pub fn handle(&mut self, now: BootTime, event: Event, actions: &mut Vec<Action>) {
        let (state, interval) = (self.state, self.interval());
        match event {
            _ if state == State::AdminDown => return,
            Event::Timeout if self.detect_at.is_some_and(|detect_at| detect_at <= now) => {
                (self.remote, self.detect_at) = (None, None);
                self.go_down(DETECTION_TIME_EXPIRED, true, actions);
            }
            Event::Timeout => {}
            Event::Received(packet) => self.on_packet(now, packet, actions),
            Event::Stop => {
                (self.state, self.diagnostic, self.detect_at) = (State::AdminDown, ADMINISTRATIVELY_DOWN, None);
                self.polling = false;
            }
        }
        if self.interval() != interval {
            self.schedule();
        }
        // A change of state goes out at once, which section 6.8.7 allows.
        if self.state != state || self.send_at.is_some_and(|send_at| send_at <= now) {
            actions.push(Action::Send(Packet { poll: self.polling, ..self.packet() }));
            self.sent_at = Some(now);
            self.schedule();
        }
    }

    /// When [`Event::Timeout`] is next due.
    pub fn deadline(&self) -> Option<BootTime> {
        self.send_at.into_iter().chain(self.detect_at).min()
    }

    pub fn state(&self) -> State {
        self.state
    }

    /// Section 6.8.6.
    fn on_packet(&mut self, now: BootTime, packet: Packet, actions: &mut Vec<Action>) {
        if ![0, self.discriminator.get()].contains(&packet.your_discriminator) {
            return;
        }
        self.remote = Some(packet);
        self.detect_at = Some(now + self.times.receive.max(packet.desired_transmit) * packet.multiplier.into());
        self.polling &= !packet.answer;
        match (self.state, packet.state) {
            (_, State::AdminDown) => self.go_down(NEIGHBOUR_SIGNALLED_DOWN, false, actions),
            (State::Up, State::Down) => self.go_down(NEIGHBOUR_SIGNALLED_DOWN, true, actions),
            (State::Down, State::Down) => self.state = State::Init,
            (State::Down, State::Init) | (State::Init, State::Init | State::Up) => {
                (self.state, self.diagnostic) = (State::Up, NO_DIAGNOSTIC);
                self.polling = self.times.transmit < SLOW;
            }
            _ => {}
        }
        if packet.poll {
            actions.push(Action::Send(Packet { answer: true, ..self.packet() }));
        }
    }

    fn go_down(&mut self, diagnostic: u8, is_failure: bool, actions: &mut Vec<Action>) {
        if self.state == State::Up && is_failure {
            actions.push(Action::PathFailed);
        }
        if self.state != State::Down {
            (self.state, self.diagnostic, self.polling) = (State::Down, diagnostic, false);
        }
    }

    fn desired_transmit(&self) -> Duration {
        if self.state == State::Up { self.times.transmit } else { self.times.transmit.max(SLOW) }
    }

    /// The time between periodic packets, or `None` if none may be sent (section 6.8.7).
    fn interval(&self) -> Option<Duration> {
        match self.remote {
            _ if self.state == State::AdminDown => None,
            None => Some(self.desired_transmit()),
            Some(remote) if remote.required_receive.is_zero() => None,
            Some(Packet { demand: true, state: State::Up, .. }) if self.state == State::Up && !self.polling => None,
            Some(remote) => Some(self.desired_transmit().max(remote.required_receive)),
        }
    }

    fn schedule(&mut self) {
        let percent = if self.times.multiplier == 1 { 75..=90 } else { 75..=100 };
        let wait = self.interval().map(|interval| interval * self.jitter.u32(percent) / 100);
        self.send_at = wait.map(|wait| self.sent_at.map_or(BootTime::default(), |sent_at| sent_at + wait));
    }

    fn packet(&self) -> Packet {
        Packet {
            diagnostic: self.diagnostic,
            state: self.state,
            poll: false,
            answer: false,
            demand: false,
            multiplier: self.times.multiplier,
            my_discriminator: self.discriminator.get(),
            your_discriminator: self.remote.map_or(0, |remote| remote.my_discriminator),
            desired_transmit: self.desired_transmit(),
            required_receive: self.times.receive,
        }
    }
}
