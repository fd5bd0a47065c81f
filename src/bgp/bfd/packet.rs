//! The BFD control packet (RFC 5880 section 4.1), without authentication.

use std::time::Duration;

pub const LENGTH: usize = 24;

const VERSION: u8 = 1;
const POLL: u8 = 0x20;
const FINAL: u8 = 0x10;
const AUTHENTICATED: u8 = 0x04;
const DEMAND: u8 = 0x02;
const MULTIPOINT: u8 = 0x01;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    AdminDown = 0,
    Down = 1,
    Init = 2,
    Up = 3,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::AdminDown => "admin_down",
            Self::Down => "down",
            Self::Init => "init",
            Self::Up => "up",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub diagnostic: u8,
    pub state: State,
    pub poll: bool,
    /// The Final bit: this packet answers a poll.
    pub answer: bool,
    pub demand: bool,
    pub multiplier: u8,
    pub my_discriminator: u32,
    pub your_discriminator: u32,
    pub desired_transmit: Duration,
    pub required_receive: Duration,
}

impl Packet {
    /// Returns `None` for every packet that section 6.8.6 discards without looking at a session.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (words, _) = bytes.first_chunk::<LENGTH>()?.as_chunks::<4>();
        let [first, flags, multiplier, length] = words[0];
        let word = |index: usize| u32::from_be_bytes(words[index]);
        let packet = Self {
            diagnostic: first & 0x1f,
            state: [State::AdminDown, State::Down, State::Init, State::Up][usize::from(flags >> 6)],
            poll: flags & POLL != 0,
            answer: flags & FINAL != 0,
            demand: flags & DEMAND != 0,
            multiplier,
            my_discriminator: word(1),
            your_discriminator: word(2),
            desired_transmit: Duration::from_micros(word(3).into()),
            required_receive: Duration::from_micros(word(4).into()),
        };
        let valid = first >> 5 == VERSION
            && (LENGTH..=bytes.len()).contains(&length.into())
            && flags & (AUTHENTICATED | MULTIPOINT) == 0
            && multiplier != 0
            && packet.my_discriminator != 0
            && (packet.your_discriminator != 0 || matches!(packet.state, State::Down | State::AdminDown));
        valid.then_some(packet)
    }

    /// The last word stays zero: vipd asks for no echo packets.
    pub fn encode(&self) -> [u8; LENGTH] {
        let bit = |set: bool, bit: u8| if set { bit } else { 0 };
        let micros = |interval: Duration| u32::try_from(interval.as_micros()).unwrap_or(u32::MAX);
        let flags = (self.state as u8) << 6 | bit(self.poll, POLL) | bit(self.answer, FINAL) | bit(self.demand, DEMAND);
        let words = [
            u32::from_be_bytes([VERSION << 5 | self.diagnostic, flags, self.multiplier, LENGTH as u8]),
            self.my_discriminator,
            self.your_discriminator,
            micros(self.desired_transmit),
            micros(self.required_receive),
        ];
        let mut bytes = [0; LENGTH];
        for (place, word) in bytes.chunks_mut(4).zip(words) {
            place.copy_from_slice(&word.to_be_bytes());
        }
        bytes
    }
}
