//! Follows the kernel's link, address and route events.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use libc::{RTMGRP_IPV4_IFADDR, RTMGRP_IPV4_ROUTE, RTMGRP_IPV6_IFADDR, RTMGRP_IPV6_ROUTE, RTMGRP_LINK};
use rustix::io::Errno;

use super::netlink::{BUFFER_LEN, Message, Netlink};
use super::topology::{Change, IFA_RT_PRIORITY, SERVICE_METRIC, SERVICE_METRIC_MASK, Topology};
use crate::net::bpf::{Field, Filter};
use crate::net::socket::set_receive_buffer;

/// Room for the events of a node that starts a hundred pods at once. It costs nothing while it is empty.
const RECEIVE_BUFFER: usize = 1 << 20;
/// The most events read at a time. It is more than the socket holds.
const MAX_EVENTS: usize = 4096;
/// The group that tells when a link starts or stops forwarding IPv6.
const IPV6_SETTINGS: u32 = 1 << (libc::RTNLGRP_IPV6_NETCONF - 1);

pub struct Monitor {
    pub topology: Topology,
    /// What has changed since the drivers were last told.
    pub(super) changes: Vec<Change>,
    events: Netlink,
    buffer: Vec<u8>,
    /// Events were lost, and the topology has yet to be read again.
    stale: bool,
}

impl Monitor {
    /// Subscribes and then lists, so that no change falls between the two.
    pub fn open() -> io::Result<Self> {
        let groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR | RTMGRP_IPV4_ROUTE | RTMGRP_IPV6_ROUTE;
        let events = Netlink::route_events(groups as u32 | IPV6_SETTINGS)?;
        set_receive_buffer(&events, RECEIVE_BUFFER)?;
        relevant_events().attach(&events)?;
        Ok(Self {
            topology: Topology::read()?,
            changes: Vec::with_capacity(8),
            events,
            buffer: vec![0; BUFFER_LEN],
            stale: false,
        })
    }

    /// Applies the events that wait, and notes what they changed.
    pub fn read(&mut self) {
        for _ in 0..MAX_EVENTS {
            match self.events.receive(&mut self.buffer) {
                Ok(bytes) => {
                    self.changes.extend(Message::all(bytes).filter_map(|message| self.topology.apply(message)))
                }
                Err(Errno::NOBUFS) => self.stale = true,
                // The events that were not lost are older than a fresh list, so it must come after them.
                Err(_) if self.stale => return drop(self.list()),
                Err(_) => return,
            }
        }
    }

    /// Lists everything again, which also finds the Services' addresses that another process has added.
    pub fn read_everything(&mut self) -> io::Result<()> {
        self.read();
        self.list()
    }

    fn list(&mut self) -> io::Result<()> {
        (self.topology, self.stale) = (Topology::read()?, false);
        self.changes.push(Change::Unknown);
        Ok(())
    }

    pub fn is_stale(&self) -> bool {
        self.stale
    }
}

/// A CNI or a routing daemon may change thousands of other routes than the default a second, and vipd refreshes
/// thousands of Services' addresses.
fn relevant_events() -> Filter {
    const MESSAGE_TYPE: Field = Field::Half(4);
    const PREFIX_LEN: Field = Field::Byte(17);
    const ADDRESS_ATTRIBUTES: u32 = 24;
    let mut filter = Filter::default();
    // A filter reads big-endian numbers, and netlink writes the machine's.
    for kind in [libc::RTM_NEWROUTE, libc::RTM_DELROUTE].map(|kind| u32::from(kind.to_be())) {
        filter.accept_if(&[(MESSAGE_TYPE, kind), (PREFIX_LEN, 0)]).drop_if(MESSAGE_TYPE, kind);
    }
    filter.accept_unless(MESSAGE_TYPE, libc::RTM_NEWADDR.to_be().into());
    filter.drop_if_attribute(ADDRESS_ATTRIBUTES, IFA_RT_PRIORITY, SERVICE_METRIC_MASK, SERVICE_METRIC).accept_if(&[]);
    filter
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}
