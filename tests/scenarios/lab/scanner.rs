//! Asks the link for many addresses by ARP or NDP, gently enough not to slow those who take them.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::{Frame, Host, Kind, Lab, MacAddr, PacketSocket, millis};

const AT_ONCE: usize = 8;
/// The pause after questions of which none was answered.
const PAUSE: Duration = millis(2);

pub struct Scanner {
    host: Host,
    socket: PacketSocket,
    timeout: Duration,
}

impl Scanner {
    pub fn new(lab: &Lab, timeout: Duration) -> Self {
        let host = lab.observer().host().clone();
        Self { socket: PacketSocket::on_link(&host, "eth0"), host, timeout }
    }

    /// Returns once each address has answered a question of this call's, with the MAC that did.
    pub fn until_answered(&self, addresses: &[IpAddr]) -> Option<BTreeMap<IpAddr, MacAddr>> {
        let (began, mut silent, mut answers) = (Instant::now(), VecDeque::from(addresses.to_vec()), BTreeMap::new());
        while self.socket.receive().is_some() {}
        while !silent.is_empty() && began.elapsed() < self.timeout {
            let asked = Vec::from_iter(silent.drain(..silent.len().min(AT_ONCE)));
            for address in &asked {
                let requester = if address.is_ipv4() { self.host.address() } else { self.host.address6() };
                self.socket.send(&Frame::question(self.host.mac(), requester, *address));
            }
            // The kernel carries a question and its answer across the lab within the call that sends it.
            let known = answers.len();
            while let Some((frame, _)) = self.socket.receive() {
                if frame.kind == Kind::Answer && frame.to == self.host.mac() && asked.contains(&frame.subject) {
                    answers.insert(frame.subject, frame.from);
                }
            }
            silent.extend(asked.into_iter().filter(|address| !answers.contains_key(address)));
            if answers.len() == known {
                sleep(PAUSE);
            }
        }
        silent.is_empty().then_some(answers)
    }
}
