//! Records the ARP and NDP frames that hosts send, as the switch's ports receive them.

use std::sync::{Arc, Mutex};

use super::frames::link_address;
use super::host::mac_of;
use super::wait::Ticker;
use super::{Frame, Host, OBSERVER, PacketSocket, millis};

pub struct Tap {
    recorder: Arc<Mutex<Recorder>>,
    _ticker: Ticker,
}

struct Recorder {
    socket: PacketSocket,
    /// The bridge receives each broadcast a second time.
    bridge: usize,
    frames: Vec<Frame>,
}

impl Tap {
    pub fn start(switch: &Host) -> Self {
        let bridge = link_address(switch, "br0").ifindex();
        let recorder =
            Arc::new(Mutex::new(Recorder { socket: PacketSocket::on_every_link(switch), bridge, frames: Vec::new() }));
        let shared = recorder.clone();
        Self { recorder, _ticker: Ticker::start(millis(50), move || shared.lock().unwrap().catch_up()) }
    }

    pub fn frames(&self) -> Vec<Frame> {
        let mut recorder = self.recorder.lock().unwrap();
        recorder.catch_up();
        recorder.frames.clone()
    }

    pub fn forget(&self) {
        let mut recorder = self.recorder.lock().unwrap();
        recorder.catch_up();
        recorder.frames.clear();
    }
}

impl Recorder {
    fn catch_up(&mut self) {
        while let Some((frame, link)) = self.socket.receive() {
            if link != self.bridge && ![frame.from, frame.to].contains(&mac_of(OBSERVER)) {
                self.frames.push(frame);
            }
        }
    }
}
