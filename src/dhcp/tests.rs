use rtnetlink::packet_route::address::AddressFlags;

use super::site::Site;
use super::snooping::Snooping;
use super::*;
use crate::base::{BootTime, Mac};
use crate::net::topology::{Address, Route, Topology};
use crate::wire::dhcp::{Answer, Grant, Kind, Message, Source};

fn host(number: u8) -> IpAddr {
    [192, 0, 2, number].into()
}

/// A node with 192.0.2.11 on eth0 and 198.51.100.11 on eth1, whose gateway is 192.0.2.254.
fn site(flags: AddressFlags) -> Site {
    let mut topology = Topology::default();
    let address = |net: &str| Address { net: net.parse().unwrap(), flags, global: true, marked: false };
    let link = topology.add_test_link("eth0", [address("192.0.2.11/24")].into_iter());
    topology.add_test_link("eth1", [address("198.51.100.11/24")].into_iter());
    let (to, gateway) = ("0.0.0.0/0".parse().unwrap(), Some(host(254)));
    topology.default_routes.push(Route { to, metric: 0, link, gateway, is_direct: false });
    Site::new(&topology, None, Family::V4)
}

/// A client and its clock. The test plays the servers.
struct Story {
    machine: Machine,
    now: BootTime,
    last: Option<Message>,
}

impl Story {
    fn new() -> Self {
        let now = BootTime::default() + Duration::from_secs(1000);
        Self { machine: Machine::new(None, None, now), now, last: None }
    }

    /// It has 192.0.2.150 from server 1 for 600 s.
    fn bound() -> Self {
        let mut story = Self::new();
        for kind in [Kind::Discover, Kind::Request, Kind::Renew] {
            assert_eq!(story.address(), None);
            assert_eq!(story.next().0, kind);
            story.answer(1, Some((host(150), 600)));
        }
        assert_eq!(story.address(), Some(host(150)));
        story
    }

    fn address(&self) -> Option<IpAddr> {
        self.machine.binding().map(|binding| binding.address)
    }

    /// Waits for the next message.
    fn next(&mut self) -> (Kind, Option<IpAddr>) {
        loop {
            let due = self.machine.due();
            self.now = self.now.max(self.machine.binding().map_or(due, |binding| binding.expires.min(due)));
            self.machine.handle_timeout(self.now);
            if let Some(message) = self.machine.poll_transmit(self.now) {
                let message = self.last.insert(message);
                return (message.kind, message.address);
            }
        }
    }

    fn answer(&mut self, server: u8, grant: Option<(IpAddr, u32)>) {
        let answer = answer(self.last.as_ref().unwrap(), server, grant);
        self.machine.handle_answer(&answer, |address| site(AddressFlags::Permanent).admit(address), self.now);
    }
}

fn answer(to: &Message, server: u8, grant: Option<(IpAddr, u32)>) -> Answer {
    Answer {
        transaction: to.transaction,
        client_id: None,
        server: vec![192, 0, 2, server],
        is_offer: to.kind == Kind::Discover,
        grants: Vec::from_iter(grant.map(|(address, seconds)| Grant { address, seconds, renew_after: 0 })),
        hosts: vec![host(server)],
    }
}

#[test]
fn with_no_server_it_renews_then_rebinds_and_lets_go_before_the_lease_ends() {
    let mut story = Story::bound();
    let (granted, mut kinds) = (story.now, Vec::new());
    while story.address().is_some() {
        kinds.push(story.next().0);
        assert!((300..600).contains(&(story.now - granted).as_secs()));
    }
    assert_eq!(kinds[..3], [Kind::Renew, Kind::Renew, Kind::Request]);
    assert!(kinds.contains(&Kind::Rebind) && kinds.len() < 30, "{kinds:?}");
    assert_eq!(story.next(), (Kind::Discover, Some(host(150))));
    assert!(story.machine.problem.unwrap().contains("expired"));
}

#[test]
fn a_server_that_lost_its_record_is_asked_for_the_address_again() {
    let mut story = Story::bound();
    story.next();
    story.answer(1, None);
    assert_eq!((story.next(), story.address()), ((Kind::Request, Some(host(150))), Some(host(150))));
    story.answer(1, None);
    assert_eq!((story.address(), story.next().0), (None, Kind::Discover));
}

#[test]
fn another_server_can_refuse_only_a_rebinding() {
    let mut story = Story::bound();
    while story.next().0 != Kind::Rebind {
        story.answer(2, None);
        assert_eq!(story.address(), Some(host(150)));
    }
    story.answer(2, Some((host(150), 600)));
    assert_eq!(story.machine.binding().unwrap().server, [192, 0, 2, 2]);
}

#[test]
fn an_address_that_the_server_has_replaced_is_never_used_nor_asked_back() {
    let mut story = Story::new();
    for grant in [Some((host(150), 600)), Some((host(150), 600)), None] {
        story.next();
        story.answer(1, grant);
        assert_eq!(story.address(), None);
    }
    assert_eq!(story.next().0, Kind::Discover);

    let mut story = Story::bound();
    story.machine.confirm();
    story.next();
    story.answer(1, None);
    assert_eq!((story.address(), story.next().0), (None, Kind::Discover));
}

#[test]
fn among_several_offers_the_wanted_address_wins_and_then_the_lowest_server() {
    for (wanted, chosen) in [(None, 151), (Some(host(153)), 153)] {
        let mut story = Story::new();
        story.machine = Machine::new(wanted, None, story.now);
        story.next();
        [2, 1, 3].into_iter().for_each(|server| story.answer(server, Some((host(150 + server), 600))));
        assert_eq!(story.next(), (Kind::Request, Some(host(chosen))));
    }
}

#[test]
fn a_harmful_grant_is_never_requested_and_ends_no_lease() {
    let addresses = "192.0.2.11 198.51.100.11 192.0.2.254 192.0.2.1 192.0.2.0 192.0.2.255 198.51.100.7 203.0.113.7 \
                     224.0.0.1 0.0.0.0 127.0.0.1 255.255.255.255 169.254.0.1 2001:db8::1";
    let grants = addresses.split(' ').map(|address| (address.parse().unwrap(), 600));
    for grant in grants.chain([(host(150), 0), (host(150), 9)]) {
        for (mut story, again, kept) in [(Story::new(), Kind::Discover, None), (Story::bound(), Kind::Renew, Some(150))]
        {
            story.next();
            story.answer(1, Some(grant));
            assert!(story.machine.problem.as_ref().unwrap().contains(&grant.0.to_string()));
            assert_eq!((story.next().0, story.address()), (again, kept.map(host)), "{grant:?}");
        }
    }
}

#[test]
fn an_answer_to_another_transaction_is_ignored() {
    let mut story = Story::bound();
    story.next();
    story.last.as_mut().unwrap().transaction ^= 1;
    story.answer(1, Some((host(151), 600)));
    assert_eq!(story.address(), Some(host(150)));
}

#[test]
fn a_server_that_refuses_its_own_offers_is_asked_ever_less_often() {
    let mut story = Story::new();
    let start = story.now;
    for grant in [Some((host(150), 600)), None].repeat(20) {
        story.next();
        story.answer(1, grant);
    }
    assert!(story.now - start > Duration::from_secs(300));
}

#[test]
fn a_declined_address_is_not_asked_for_again_and_a_release_is_the_end() {
    let mut story = Story::bound();
    story.machine.decline();
    assert_eq!([story.next(), story.next()], [(Kind::Decline, Some(host(150))), (Kind::Discover, None)]);

    let mut story = Story::bound();
    story.machine.release();
    assert_eq!(story.next(), (Kind::Release, Some(host(150))));
    assert!(story.machine.is_released());
}

#[test]
fn a_stored_lease_never_lasts_longer_than_it_was_granted_for() {
    let lease = |expires| Lease { address: host(150), server: vec![1], seconds: 60, expires };
    assert_eq!(lease(u64::MAX).time_left(), Duration::from_secs(60));
    assert!(!lease(1).is_usable());
}

#[test]
fn the_macs_are_made_equal_only_when_nothing_else_is_answered() {
    let (identity, mut story) = (Mac([2; 6]), Story::new());
    let [fixed, leased] = [AddressFlags::Permanent, AddressFlags::empty()].map(|flags| site(flags).port.unwrap());
    let mut snooping = Snooping::new();
    // Which of a test's two frames are answered, and whether the MACs are equal after that.
    for (answered, is_equal) in [(0..0, false), (1..2, false), (0..2, false), (1..2, false), (1..2, true)] {
        story.next();
        for (message, _) in &snooping.test(story.last.as_ref().unwrap(), fixed, identity, story.now)[answered] {
            snooping.handle_answer(&answer(message, 1, None));
        }
        let chaddr = if is_equal { fixed.mac } else { identity };
        assert_eq!(snooping.source(fixed, identity), Source::V4 { mac: fixed.mac, chaddr });
    }
    let Source::V4 { mac, chaddr } = snooping.source(leased, identity) else { unreachable!() };
    assert!(mac == chaddr && mac != identity && mac != leased.mac);
}
