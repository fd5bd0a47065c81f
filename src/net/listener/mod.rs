//! Receives ARP and NDP frames. The groups of a thread share one socket for each link and family.

mod services;
mod socket;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::{io, mem};

use socket2::{Domain, Socket, Type};

pub use self::services::{ServiceReceiver, Topic};
pub use self::socket::*;
use super::poller::{Token, Waker};
use super::socket::close_in_background;
use crate::base::Mac;
use crate::wire::frame::{self, Kind, Parsed};
use crate::wire::marker::GroupId;
use crate::wire::octets;

/// Longer frames are cut short, and then fail to parse. A marked one is 158 bytes at most.
pub const MAX_FRAME_LEN: usize = 512;
/// The kernel doubles it, and then has room for about 300 frames.
const RECEIVE_BUFFER: usize = 128 * 1024;
/// This is more than such a buffer holds, so one read takes all that had arrived.
const FRAMES_PER_BUFFER: usize = 512;
/// A socket gets one more such buffer for this many groups.
const GROUPS_PER_BUFFER: usize = 16;
const VIPS_PER_BUFFER: usize = 128;

/// The frames that one group needs from one link, in one family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interest {
    pub link: u32,
    pub ipv6: bool,
    /// Sorted.
    pub vips: Vec<IpAddr>,
    pub group: Option<GroupId>,
    /// The gateway or other host whose answers are wanted.
    pub gateway: Option<IpAddr>,
    /// Any frame of the protocol will do, to show that the switch port forwards.
    pub everything: bool,
}

impl Interest {
    fn matches(&self, frame: &Received) -> bool {
        let concerns_group = |Parsed { sender, kind, .. }| match kind {
            Kind::Question { marker: Some(marker), .. } => Some(marker.group) == self.group,
            Kind::Question { about, claims, .. } => claims && self.vips.binary_search(&about).is_ok(),
            Kind::Answer { .. } if Some(sender.address) == self.gateway => true,
            Kind::Answer { .. } | Kind::Announcement => self.vips.binary_search(&sender.address).is_ok(),
            Kind::Beacon(_) => false,
        };
        self.is_for(frame.link, frame.ipv6) && (self.everything || frame.heard.is_some_and(concerns_group))
    }

    pub fn is_for(&self, link: u32, ipv6: bool) -> bool {
        (self.link, self.ipv6) == (link, ipv6)
    }
}

#[derive(Clone, Copy)]
pub struct Received {
    pub link: u32,
    pub ipv6: bool,
    pub source: Mac,
    /// `None` for a frame that is not ARP or NDP as vipd knows them.
    pub heard: Option<Parsed>,
}

pub struct Listeners {
    waker: Waker,
    /// By their link, and whether they are for IPv6. Each stays open for as long as its link exists.
    sockets: BTreeMap<(u32, bool), SharedSocket>,
    subscribers: Vec<Subscriber>,
}

struct SharedSocket {
    token: Token,
    receiver: Receiver,
    selection: Selection,
    buffers: usize,
}

struct Subscriber {
    waker: Waker,
    interests: Vec<Interest>,
    /// The sockets serve those interests.
    is_applied: bool,
    queue: VecDeque<Received>,
    /// Keeps the node in the VIPs' solicited-node groups while it is a standby, past NICs and snooping bridges.
    _memberships: Option<Socket>,
}

impl Listeners {
    pub(super) fn new(waker: Waker) -> Self {
        Self { waker, sockets: BTreeMap::new(), subscribers: Vec::new() }
    }

    /// Queues the frames that match `interests` for this waker, in place of those that it asked for before.
    pub fn subscribe(&mut self, waker: &Waker, interests: &[Interest]) -> io::Result<()> {
        let known = self.subscribers.iter().position(|other| other.waker.token() == waker.token());
        let index = known.unwrap_or_else(|| {
            let (waker, queue) = (waker.clone(), VecDeque::with_capacity(8));
            self.subscribers.push(Subscriber {
                waker,
                interests: Vec::new(),
                is_applied: false,
                queue,
                _memberships: None,
            });
            self.subscribers.len() - 1
        });
        let subscriber = &mut self.subscribers[index];
        if subscriber.is_applied && subscriber.interests == interests {
            return Ok(());
        }
        if !ipv6_vips(&subscriber.interests).eq(ipv6_vips(interests)) {
            subscriber._memberships = join_solicited_node_groups(interests)?;
        }
        subscriber.is_applied = false;
        let old = mem::replace(&mut subscriber.interests, interests.to_vec());
        self.narrow_sockets(&old);
        interests.iter().try_for_each(|interest| self.update_socket(interest))?;
        self.subscribers[index].is_applied = true;
        Ok(())
    }

    pub fn unsubscribe(&mut self, waker: &Waker) {
        let gone = self.subscribers.extract_if(.., |subscriber| subscriber.waker.token() == waker.token()).next();
        self.narrow_sockets(&gone.map(|subscriber| subscriber.interests).unwrap_or_default());
    }

    /// A filter that cannot be narrowed only lets more frames through.
    fn narrow_sockets(&mut self, ended: &[Interest]) {
        for interest in ended {
            if self.sockets.contains_key(&(interest.link, interest.ipv6)) {
                let _ = self.update_socket(interest);
            }
        }
    }

    /// Opens the socket for this interest's link and family, and makes it serve all who have an interest there.
    fn update_socket(&mut self, &Interest { link, ipv6, .. }: &Interest) -> io::Result<()> {
        let socket = match self.sockets.entry((link, ipv6)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let (selection, waker) = (Selection::default(), self.waker.sibling());
                let receiver = Receiver::open(link, ipv6, selection.filter(link, ipv6), RECEIVE_BUFFER)?;
                waker.watch(&receiver)?;
                place.insert(SharedSocket { token: waker.token(), receiver, selection, buffers: 1 })
            }
        };
        let interests = self.subscribers.iter().flat_map(|subscriber| &subscriber.interests);
        let interests = interests.filter(|interest| interest.is_for(link, ipv6));
        let (selection, buffers) = (Selection::of(interests.clone()), buffers_for(interests));
        if buffers > socket.buffers {
            socket.receiver.set_buffer(buffers * RECEIVE_BUFFER)?;
            socket.buffers = buffers;
        }
        if selection != socket.selection {
            // The kernel may lack the memory for a long filter beside the old one.
            let attach = |selection: &Selection| socket.receiver.set_filter(selection.filter(link, ipv6));
            attach(&selection).or_else(|_| attach(&Selection::AnyAddress))?;
            socket.selection = selection;
        }
        Ok(())
    }

    /// The oldest frame that is queued for this waker.
    pub fn next(&mut self, waker: &Waker) -> Option<Received> {
        self.subscribers.iter_mut().find(|subscriber| subscriber.waker.token() == waker.token())?.queue.pop_front()
    }

    pub(super) fn close_unless(&mut self, link_exists: impl Fn(u32) -> bool) {
        close_in_background(self.sockets.extract_if(.., |(link, _), _| !link_exists(*link)));
    }

    pub(super) fn read(&mut self, ready: &[Token]) {
        let mut buffer = [0; MAX_FRAME_LEN];
        for (&(link, ipv6), socket) in self.sockets.iter().filter(|(_, socket)| ready.contains(&socket.token)) {
            for _ in 0..socket.buffers * FRAMES_PER_BUFFER {
                let Some(bytes) = socket.receiver.receive(&mut buffer) else { break };
                let Some(source) = bytes.get(6..).and_then(<[u8]>::first_chunk).map(|mac| Mac(*mac)) else { continue };
                let frame = Received { link, ipv6, source, heard: frame::parse(bytes) };
                for Subscriber { waker, interests, queue, .. } in &mut self.subscribers {
                    if queue.len() < socket.buffers * FRAMES_PER_BUFFER
                        && interests.iter().any(|interest| interest.matches(&frame))
                    {
                        queue.push_back(frame);
                        waker.wake();
                    }
                }
            }
        }
    }
}

/// A takeover's announcements must not crowd out the election's frames.
fn buffers_for<'a>(interests: impl Iterator<Item = &'a Interest> + Clone) -> usize {
    let most_vips = interests.clone().map(|interest| interest.vips.len()).max().unwrap_or(0);
    interests.count().div_ceil(GROUPS_PER_BUFFER) + most_vips / VIPS_PER_BUFFER
}

/// Each IPv6 VIP, with the index of its link.
fn ipv6_vips(interests: &[Interest]) -> impl Iterator<Item = (IpAddr, u32)> {
    interests.iter().filter(|it| it.ipv6).flat_map(|it| it.vips.iter().map(|vip| (*vip, it.link)))
}

fn join_solicited_node_groups(interests: &[Interest]) -> io::Result<Option<Socket>> {
    if ipv6_vips(interests).next().is_none() {
        return Ok(None);
    }
    let socket = Socket::new(Domain::IPV6, Type::DGRAM, None)?;
    for (vip, link) in ipv6_vips(interests) {
        match socket.join_multicast_v6(&frame::solicited_node(octets(vip).into()), link) {
            // Two VIPs may share a group.
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => return Err(error),
            _ => {}
        }
    }
    Ok(Some(socket))
}
