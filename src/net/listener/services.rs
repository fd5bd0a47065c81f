//! Receives the ARP and NDP that concern Services. The filters name no address, so they do not grow with the Services.

use std::io;

use crate::net::bpf::{Field, Filter};
use crate::net::listener::{self, Receiver};
use crate::net::poller::Waker;
use crate::wire::assign;
use crate::wire::frame::MARKER_OPTION;

/// The last 32 bits of the destination, which are 1 only for all nodes.
const IPV6_DESTINATION_END: u32 = 50;

/// What a [`ServiceReceiver`] is for. Beacons have a socket of their own, so that a takeover's announcements cannot crowd them out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    Beacons,
    /// Any frame will do, to show that the switch port forwards.
    Anything,
    /// Answers, announcements and solicitations. Clients' ARP requests are the kernel's business.
    Addresses,
}

pub struct ServiceReceiver {
    pub link: u32,
    pub ipv6: bool,
    pub topic: Topic,
    pub socket: Receiver,
}

impl ServiceReceiver {
    pub fn open(link: u32, ipv6: bool, topic: Topic, waker: &Waker) -> io::Result<Self> {
        // The kernel doubles it, and then has room for about 5,000 frames. It costs nothing while it is empty.
        let socket = Receiver::open(link, ipv6, filter(link, ipv6, topic), 2 << 20)?;
        waker.watch(&socket)?;
        Ok(Self { link, ipv6, topic, socket })
    }

    pub fn set_topic(&mut self, topic: Topic) -> io::Result<()> {
        self.topic = topic;
        self.socket.set_filter(filter(self.link, self.ipv6, topic))
    }
}

fn filter(link: u32, ipv6: bool, topic: Topic) -> Filter {
    let mut filter = listener::arriving_on(link);
    let [solicitation, advertisement] = [135, 136].map(|kind| (Field::Byte(listener::NDP_TYPE), kind));
    let magic = u32::from(u16::from_be_bytes(assign::MAGIC));
    if ipv6 && topic != Topic::Anything {
        filter.drop_unless(Field::Byte(listener::IPV6_NEXT_HEADER), libc::IPPROTO_ICMPV6 as u32);
    }
    match (topic, ipv6) {
        (Topic::Anything, _) => filter.accept_if(&[]),
        (Topic::Beacons, false) => filter.accept_if(&[(Field::Half(listener::ARP_MARKER), magic)]),
        (Topic::Beacons, true) => {
            let option = (Field::Byte(listener::NDP_MARKER_OPTION), MARKER_OPTION.into());
            filter.accept_if(&[solicitation, option, (Field::Half(listener::NDP_MARKER_OPTION + 2), magic)])
        }
        (Topic::Addresses, false) => filter
            .accept_if(&[(Field::Half(listener::ARP_OPERATION), libc::ARPOP_REPLY.into())])
            .drop_if(Field::Half(listener::ARP_MARKER), magic)
            .accept_if_alike(Field::Word(listener::ARP_SENDER), Field::Word(listener::ARP_TARGET)),
        (Topic::Addresses, true) => {
            filter.accept_if(&[advertisement]).drop_if(Field::Word(IPV6_DESTINATION_END), 1).accept_if(&[solicitation])
        }
    };
    filter
}
