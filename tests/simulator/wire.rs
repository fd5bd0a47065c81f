//! The link: a switch that can lose, delay, repeat and block, and the kernels that answer on it.

use crate::base::Mac;
use crate::election::{Ask, Datagram, Event, LinkIndex, LinkReport, Message, Role, Stamp, VipIndex};
use crate::world::{MAX_HOSTS, MS, Nanos, Network, Pending, World};

const GATEWAY: Mac = Mac([2, 0, 0, 0, 1, 0]);
/// The switch port of the client and the gateway.
pub const OUTSIDE: usize = MAX_HOSTS;
const PORTS: usize = MAX_HOSTS + 1;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Block {
    #[default]
    Nothing,
    Udp,
    /// Only ARP passes.
    Ip,
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Port {
    Works,
    OnlySends,
    OnlyReceives,
    /// It has carrier, and forwards nothing.
    Dead,
    NoCarrier,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Noise {
    pub loss_percent: u64,
    pub duplicate_percent: u64,
    /// Each packet takes up to this much longer, so packets overtake each other too.
    pub delay: Nanos,
    /// ARP is not affected.
    pub ip_only: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Packet {
    Frame { ask: Ask, message: Message, link: LinkIndex },
    Answer(VipIndex),
    Announcement(VipIndex),
    Datagram(Datagram),
    EchoRequest(Stamp),
    EchoReply(Stamp),
    VipEchoRequest(VipIndex),
    VipEchoReply(VipIndex),
}

#[derive(Clone, Default)]
pub struct Wire {
    blocks: [[Block; PORTS]; PORTS],
    pub noise: Noise,
    pub gateway_is_silent: bool,
    pub blocks_echoes: bool,
    /// The last machine to announce, which a caching switch answers for.
    pub last_announcer: Option<usize>,
    /// Until when ARP from one machine to another was lost, blocked, or too slow to count as connected.
    pub disturbed_until: [[Option<Nanos>; MAX_HOSTS]; MAX_HOSTS],
}

impl Wire {
    fn block(&mut self, from: u16, to: u16, block: Block) {
        let members = |set: u16| (0..PORTS).filter(move |index| set & (1 << index) != 0);
        members(from).for_each(|from| members(to).for_each(|to| self.blocks[from][to] = block));
    }

    pub fn between(&self, from: usize, to: usize) -> Block {
        if from == to { Block::Nothing } else { self.blocks[from][to] }
    }

    pub fn passes(&self, from: usize, to: usize) -> bool {
        self.between(from, to) != Block::Everything
    }

    pub fn joins(&self, one: usize, other: usize) -> bool {
        self.passes(one, other) && self.passes(other, one)
    }
}

impl World {
    pub fn block(&mut self, from: u16, to: u16, block: Block) {
        // On a shared port frames are rare, so the last one that was lost does not show when a block ended.
        for one in (0..self.hosts.len()).filter(|_| self.setup.share.groups > 1) {
            for other in 0..self.hosts.len() {
                if !self.wire.passes(one, other) {
                    self.wire.disturbed_until[one][other] = self.wire.disturbed_until[one][other].max(Some(self.now));
                }
            }
        }
        self.wire.block(from, to, block);
    }

    /// Whether both machines' ports on the packet's link let it through.
    fn ports_pass(&self, from: usize, to: usize, packet: Packet) -> bool {
        let link = match (packet, self.setup.network) {
            (Packet::Frame { .. } | Packet::Answer(_) | Packet::Announcement(_), Network::Routed) => return false,
            (Packet::VipEchoRequest(_), Network::Routed) => return false,
            (Packet::EchoRequest(_), _) if self.wire.blocks_echoes => return false,
            (Packet::Frame { link, .. }, _) => link,
            (Packet::VipEchoRequest(vip) | Packet::VipEchoReply(vip), _) => self.setup.link_of(vip),
            (Packet::Answer(vip) | Packet::Announcement(vip), _) => self.setup.link_of(vip),
            (_, Network::HeartbeatLink) => return true,
            _ => LinkIndex::LEAD,
        };
        let port = |host: usize| self.hosts[host].ports[link.position()];
        matches!(port(from), Port::Works | Port::OnlySends) && matches!(port(to), Port::Works | Port::OnlyReceives)
    }

    fn reaches_witness(&self, host: usize, link: LinkIndex) -> bool {
        let has_port = self.hosts[host].ports[link.position()] == Port::Works;
        has_port && !self.wire.gateway_is_silent && self.wire.joins(host, OUTSIDE)
    }

    fn transmit(&mut self, from: usize, to: usize, packet: Packet) {
        let is_arp = matches!(packet, Packet::Frame { .. } | Packet::Answer(_) | Packet::Announcement(_));
        let blocked = match self.wire.between(from, to) {
            Block::Nothing => false,
            Block::Udp => matches!(packet, Packet::Datagram(_)),
            Block::Ip => !is_arp,
            Block::Everything => true,
        };
        let noise = if is_arp && self.wire.noise.ip_only { Noise::default() } else { self.wire.noise };
        let is_from_vip = matches!(packet, Packet::Answer(_) | Packet::Announcement(_) | Packet::VipEchoReply(_));
        let filtered = self.hosts[from].vip_filtered && is_from_vip;
        let blocked = blocked || !self.ports_pass(from, to, packet);
        let lost = blocked || filtered || !self.hosts[from].is_attached() || self.random.percent(noise.loss_percent);
        let copies = if lost { 0 } else { 1 + usize::from(self.random.percent(noise.duplicate_percent)) };
        let mut disturbed_until = lost.then_some(self.now);
        for copy in 0..copies {
            let delay = self.random.within(MS / 20..MS / 5 + noise.delay);
            if delay > self.setup.heartbeat / 8 || copy > 0 && matches!(packet, Packet::Frame { .. }) {
                disturbed_until = disturbed_until.max(Some(self.now + delay));
            }
            self.after(delay, Pending::Packet { from, to, packet });
        }
        if is_arp || !self.wire.passes(from, to) {
            self.wire.disturbed_until[from][to] = self.wire.disturbed_until[from][to].max(disturbed_until);
        }
        if self.logs_packets {
            self.log(Some(from), || format!("  to n{to}{}: {}", if lost { " (lost)" } else { "" }, describe(&packet)));
        }
    }

    fn broadcast(&mut self, from: usize, packet: Packet) {
        for to in 0..self.hosts.len() {
            if to != from && self.hosts[to].powered {
                self.transmit(from, to, packet);
            }
        }
    }

    pub fn announce(&mut self, from: usize, vip: VipIndex, frames: usize) {
        self.activity.iter_mut().for_each(|activity| activity.announced.push(vip));
        // Groups that move together announce all their VIPs at once.
        let is_exempt = self.checker.warned[from].is_some_and(|at| self.now < at + 1050 * MS);
        if self.hosts[from].daemon.is_some() && !is_exempt {
            (0..frames).for_each(|_| self.count_frame(from, None));
        }
        let leaves = self.hosts[from].is_attached() && !self.hosts[from].vip_filtered;
        if leaves && self.wire.passes(from, OUTSIDE) {
            self.wire.last_announcer = Some(from);
            let loss = if self.wire.noise.ip_only { 0 } else { self.wire.noise.loss_percent };
            if vip == VipIndex::LEAD && !self.random.percent(loss) {
                self.client.on_announcement(self.now, from);
            }
        }
        self.broadcast(from, Packet::Announcement(vip));
    }

    pub fn send_frame(&mut self, from: usize, to: Option<Mac>, ask: Ask, message: Message) {
        self.count_frame(from, None);
        if self.setup.network == Network::Trunk && matches!(ask, Ask::Nothing | Ask::Vip(VipIndex::LEAD)) {
            self.count_frame(from, None);
        }
        let run = self.hosts[from].run().unwrap_or_default();
        for link in self.setup.links() {
            let is_copied = self.setup.earlier_release != Some(from) || link == LinkIndex::LEAD;
            let answer = |event| Pending::Event { host: from, run, event };
            let ask = match ask {
                Ask::Gateway if link == LinkIndex::LEAD && self.reaches_witness(from, link) => {
                    self.after(MS / 2, answer(Event::GatewayAnswered(GATEWAY)));
                    continue;
                }
                Ask::Witness(asked) if link == asked && self.reaches_witness(from, link) => {
                    self.after(MS / 2, answer(Event::WitnessAnswered(link)));
                    continue;
                }
                Ask::Vip(VipIndex::LEAD) if is_copied => Ask::Vip(VipIndex(link.0.into())),
                Ask::FirstVipOn(asked) if link == asked => Ask::Vip(VipIndex(link.0.into())),
                Ask::Nothing if is_copied => ask,
                Ask::Vip(vip) if self.setup.link_of(vip) == link => ask,
                _ => continue,
            };
            let packet = Packet::Frame { ask, message, link };
            match to {
                Some(Mac([.., host])) => self.transmit(from, host.into(), packet),
                None => self.broadcast(from, packet),
            }
        }
        if let (None, Ask::Vip(vip), Some(cached)) = (to, ask, self.wire.last_announcer)
            && self.setup.caching_switch
            && cached != from
            && self.wire.joins(from, OUTSIDE)
        {
            let event = Event::Answer { mac: self.hosts[cached].node.mac, vip };
            self.after(MS / 25, Pending::Event { host: from, run, event });
        }
    }

    pub fn send_datagram(&mut self, from: usize, to: usize, datagram: Datagram) {
        self.transmit(from, to, Packet::Datagram(datagram));
    }

    pub fn send_echo(&mut self, from: usize, to: usize, stamp: Stamp) {
        self.transmit(from, to, Packet::EchoRequest(stamp));
    }

    pub fn send_vip_echo(&mut self, from: usize, Mac([.., to]): Mac, vip: VipIndex) {
        self.transmit(from, to.into(), Packet::VipEchoRequest(vip));
    }

    pub fn receive(&mut self, from: usize, to: usize, mut packet: Packet) {
        if !self.hosts[to].is_attached() {
            return;
        }
        if let Packet::Frame { message, .. } | Packet::Datagram(Datagram { message, .. }) = &mut packet
            && self.setup.earlier_release == Some(to)
        {
            (message.report.slowdown, message.report.links) = (0, LinkReport::default());
        }
        let node = self.hosts[from].node;
        let event = match packet {
            Packet::Frame { ask: Ask::Vip(vip), message, link } => {
                if self.hosts[to].vip.is_some() || self.hosts[to].proxy_arp {
                    // P9 is for each port, and the first link's has the most frames.
                    if link == LinkIndex::LEAD || self.setup.network == Network::Trunk {
                        self.count_frame(to, Some(from));
                    }
                    self.transmit(to, from, Packet::Answer(vip));
                }
                Event::Marked { from: node, message, asks: Some(vip), link }
            }
            Packet::Frame { message, link, .. } => Event::Marked { from: node, message, asks: None, link },
            Packet::Answer(vip) => Event::Answer { mac: node.mac, vip },
            Packet::Announcement(vip) => Event::Announcement { mac: node.mac, vip },
            Packet::Datagram(datagram) => {
                if self.setup.vips > 1 && datagram.message.report.role == Role::Holder {
                    self.deliver(
                        to,
                        if self.lists_differ { Event::HolderHasOtherVips } else { Event::HolderHasSameVips },
                    );
                }
                Event::Datagram { from: node, datagram }
            }
            Packet::EchoRequest(stamp) => {
                self.transmit(to, from, Packet::EchoReply(stamp));
                if self.setup.network == Network::Routed {
                    return;
                }
                Event::EchoRequest { from: node.address }
            }
            Packet::EchoReply(stamp) => Event::EchoReply { from: node.address, stamp },
            Packet::VipEchoRequest(vip) if self.hosts[to].vip.is_some() => {
                return self.transmit(to, from, Packet::VipEchoReply(vip));
            }
            Packet::VipEchoRequest(_) => return,
            Packet::VipEchoReply(vip) => Event::VipEchoed(vip),
        };
        let is_unknown = matches!(event, Event::Marked { link, .. } if link != LinkIndex::LEAD);
        if !(is_unknown && self.setup.earlier_release == Some(to)) {
            self.deliver(to, event);
        }
    }
}

fn describe(packet: &Packet) -> String {
    let summary = |Message { report, note }: &Message| format!("{:?} {:?} {note:?}", report.role, report.readiness);
    match packet {
        Packet::Frame { ask, message, link } => {
            format!("frame on link {} asking {ask:?}, {}", link.0, summary(message))
        }
        Packet::Datagram(datagram) => format!("datagram, {} {:?}", summary(&datagram.message), datagram.ballot),
        Packet::EchoRequest(_) => "echo request".to_owned(),
        Packet::EchoReply(_) => "echo reply".to_owned(),
        other => format!("{other:?}"),
    }
}
