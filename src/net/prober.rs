//! Asks a link who has an address, for `vipd doctor`. Its probes carry no marker, so it never joins an election.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::listener::{Receiver, Selection};
use super::sender::FrameSender;
use super::topology::Topology;
use crate::base::Mac;
use crate::election::{Node, Role};
use crate::wire::frame::{self, Kind, Parsed};
use crate::wire::marker::GroupId;

/// With the daemon's twelve frames a second (P9), this stays within the fifteen that switches allow.
const GAP: Duration = Duration::from_millis(340);
const READ_EVERY: Duration = Duration::from_millis(20);
const MAX_HEARD: usize = 4096;

pub struct Prober {
    link: u32,
    me: Node,
    group: GroupId,
    receiver: Receiver,
    sender: FrameSender,
    /// Each address that was answered for, and by whom.
    answers: BTreeSet<(IpAddr, Mac)>,
    /// What the group's nodes said of themselves meanwhile.
    pub nodes: Vec<(Node, Role)>,
}

impl Prober {
    /// Asks as `me`, and overhears the nodes of the `lead` VIP's group.
    pub fn open(link: u32, me: Node, lead: IpAddr) -> io::Result<Self> {
        let (ipv6, group) = (me.address.is_ipv6(), GroupId::of(lead));
        let receiver = Receiver::open(link, ipv6, selection(None, group).filter(link, ipv6), 128 * 1024)?;
        Ok(Self {
            link,
            me,
            group,
            receiver,
            sender: FrameSender::open(&Topology::read()?)?,
            answers: BTreeSet::new(),
            nodes: Vec::new(),
        })
    }

    /// Sends one probe, to everybody or to one MAC, and listens until the next may go.
    pub async fn ask(&mut self, to: Option<Mac>, about: IpAddr) -> io::Result<()> {
        self.receiver.set_filter(selection(Some(about), self.group).filter(self.link, self.me.address.is_ipv6()))?;
        self.sender.send(frame::probe(self.me, to, about, None).iter().map(|frame| (self.link, frame)))?;
        self.listen(GAP).await;
        Ok(())
    }

    /// Whether this MAC answers for the address now, when asked up to twice.
    pub async fn has(&mut self, to: Option<Mac>, address: IpAddr, mac: Mac) -> io::Result<bool> {
        self.answers.remove(&(address, mac));
        for _ in 0..2 {
            self.ask(to, address).await?;
            if self.answers.contains(&(address, mac)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub async fn listen(&mut self, time: Duration) {
        let (until, mut buffer) = (Instant::now() + time, [0; 512]);
        loop {
            let is_over = Instant::now() >= until;
            for _ in 0..MAX_HEARD {
                let Some(bytes) = self.receiver.receive(&mut buffer) else { break };
                frame::parse(bytes).into_iter().for_each(|heard| self.note(heard));
            }
            if is_over {
                return;
            }
            sleep(READ_EVERY).await;
        }
    }

    fn note(&mut self, Parsed { sender, kind, .. }: Parsed) {
        match kind {
            _ if self.answers.len() + self.nodes.len() >= MAX_HEARD => {}
            Kind::Answer { to } if to == self.me.mac => _ = self.answers.insert((sender.address, sender.mac)),
            Kind::Question { marker: Some(marker), .. } if marker.group == self.group => {
                let node = (sender, marker.message.report.role);
                self.nodes.extend(Some(node).filter(|node| !self.nodes.contains(node)));
            }
            _ => {}
        }
    }

    pub fn answerers(&self, address: IpAddr) -> Vec<Mac> {
        self.answers.iter().filter(|(about, _)| *about == address).map(|(_, mac)| *mac).collect()
    }
}

fn selection(vip: Option<IpAddr>, group: GroupId) -> Selection {
    Selection::Named { vips: Vec::from_iter(vip), gateways: Vec::new(), groups: vec![group] }
}
