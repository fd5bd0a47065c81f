//! Creates and removes VLAN links. Either can block for tens of milliseconds, so an event loop must not call this.
//!
//! The links that vipd creates are in a link group of its installation's. That mark is part of the request that creates
//! a link, so after any crash the next vipd knows which links are its own.

use std::collections::BTreeMap;
use std::io;

use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use rtnetlink::packet_route::link::{LinkFlags, LinkHeader};
use rustix::io::Errno;

use super::attributes::Attributes;
use super::netlink::{Batch, Netlink, attribute, number};
use super::topology::{Topology, service_metric};
use crate::config::{Installation, Vlan};

/// Each link has an election, with sockets and frames of its own.
const MAX_LINKS: usize = 64;
const LINK_HEADER_LEN: usize = 16;

struct Link {
    index: u32,
    /// The link that it is on top of, if that is in this namespace.
    lower: Option<u32>,
    is_port: bool,
    is_up: bool,
    is_own: bool,
}

/// What [`reconcile`] did.
#[derive(Debug, Default)]
pub struct Changes {
    pub created: Vec<Vlan>,
    pub removed: Vec<String>,
    /// Each with the reason.
    pub failed: BTreeMap<Vlan, String>,
    /// A link that is no longer needed is still there.
    pub has_leftovers: bool,
}

/// Creates the links that are missing, in this order, and removes the installation's others unless they are in use.
pub fn reconcile(needed: &[Vlan], installation: Installation) -> io::Result<Changes> {
    let (netlink, group, mut changes) = (Netlink::route()?, service_metric(installation), Changes::default());
    let links = list(&netlink, group)?;
    let names = Vec::from_iter(needed.iter().map(Vlan::to_string));
    let unneeded = Vec::from_iter(links.iter().filter(|(name, link)| link.is_own && !names.contains(name)));
    if !unneeded.is_empty() {
        let topology = Topology::read()?;
        for (name, link) in unneeded {
            let remove = || request(&netlink, libc::RTM_DELLINK, 0, &header(link.index, 0), Attributes::new());
            match !is_in_use(link, &links, &topology) && remove().is_ok() {
                true => changes.removed.push(name.clone()),
                false => changes.has_leftovers = true,
            }
        }
    }
    let mut count = links.values().filter(|link| link.is_own).count() - changes.removed.len();
    for (vlan, name) in needed.iter().zip(names) {
        let outcome = match (links.get(&name), links.get(&vlan.parent)) {
            (Some(link), _) if link.is_own && !link.is_up => bring_up(&netlink, link.index),
            (Some(_), _) => Ok(()),
            (None, None) => Err(format!("there is no link named {}", vlan.parent)),
            // The VLAN link would take that VLAN's frames from the bridge or bond, and the node may depend on them.
            (None, Some(parent)) if parent.is_port => {
                Err(format!("{} is a port of a bridge or bond. Name that link in its place", vlan.parent))
            }
            (None, Some(_)) if count >= MAX_LINKS => {
                Err(format!("vipd has made {MAX_LINKS} links, which is the limit"))
            }
            (None, Some(parent)) => create(&netlink, vlan, parent.index, group).and_then(|index| {
                count += 1;
                changes.created.push(vlan.clone());
                bring_up(&netlink, index)
            }),
        };
        changes.failed.extend(outcome.err().map(|why| (vlan.clone(), why)));
    }
    Ok(changes)
}

fn list(netlink: &Netlink, group: u32) -> io::Result<BTreeMap<String, Link>> {
    let parse = |payload: &[u8]| {
        let (header, attributes) = (LinkHeader::parse(payload).ok()?, payload.get(LINK_HEADER_LEN..)?);
        let get = |kind| attribute(attributes, kind).and_then(number);
        let name = String::from_utf8_lossy(attribute(attributes, libc::IFLA_IFNAME)?.strip_suffix(&[0])?).into_owned();
        let link = Link {
            index: header.index,
            lower: get(libc::IFLA_LINK).filter(|_| get(libc::IFLA_LINK_NETNSID).is_none()),
            is_port: get(libc::IFLA_MASTER).is_some(),
            is_up: header.flags.contains(LinkFlags::Up),
            is_own: get(libc::IFLA_GROUP) == Some(group),
        };
        Some((name, link))
    };
    let mut links = BTreeMap::new();
    let is_whole = netlink.dump(libc::RTM_GETLINK, &header(0, 0), |message| links.extend(parse(message.payload)))?;
    if is_whole { Ok(links) } else { Err(io::ErrorKind::Interrupted.into()) }
}

/// A Service's address may still be leaving it, and another installation or the administrator may have begun to use it.
fn is_in_use(link: &Link, links: &BTreeMap<String, Link>, topology: &Topology) -> bool {
    let mut addresses = topology.links.get(&link.index).into_iter().flat_map(|it| &it.addresses);
    link.is_port
        || links.values().any(|upper| upper.lower == Some(link.index))
        || topology.services.iter().any(|(_, on)| *on == link.index)
        || addresses.any(|address| address.global || address.is_vipds())
}

/// Returns the index of the new link, which is down.
fn create(netlink: &Netlink, vlan: &Vlan, parent: u32, group: u32) -> Result<u32, String> {
    const IFLA_VLAN_ID: u16 = 1;
    let (name, id) = (vlan.to_string(), Attributes::new().bytes(IFLA_VLAN_ID, &vlan.id.to_ne_bytes()));
    let attributes = Attributes::new()
        .text(libc::IFLA_IFNAME, &name)
        .bytes(libc::IFLA_LINK, &parent.to_ne_bytes())
        .bytes(libc::IFLA_GROUP, &group.to_ne_bytes())
        .nested(
            libc::IFLA_LINKINFO,
            Attributes::new().text(libc::IFLA_INFO_KIND, "vlan").nested(libc::IFLA_INFO_DATA, id),
        );
    let created = request(netlink, libc::RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, &header(0, 0), attributes);
    let index = created.and_then(|()| Ok(nix::net::if_::if_nametoindex(name.as_str())?));
    index.map_err(|error| match Errno::from_io_error(&error) {
        Some(Errno::EXIST) => "that VLAN has a link of another name. Name it in kube-vip.io/serviceInterface".into(),
        Some(Errno::OPNOTSUPP) => format!("{} cannot carry VLANs, or the kernel lacks the module 8021q", vlan.parent),
        _ => format!("the kernel says: {error}"),
    })
}

fn bring_up(netlink: &Netlink, link: u32) -> Result<(), String> {
    drop_router_advertisements(netlink, link).map_err(|error| {
        format!("it stays down, as its router advertisements cannot be dropped: {error}. That needs the module cls_bpf")
    })?;
    let up = request(netlink, libc::RTM_SETLINK, 0, &header(link, LinkFlags::Up.bits()), Attributes::new());
    up.map_err(|error| format!("it cannot be brought up: {error}"))
}

/// Keeps the node from taking an address or a default route from the VLAN's routers.
///
/// Netlink cannot set `accept_ra`, and `/proc/sys` is read-only in a pod. A `tc` filter also hides the advertisements from
/// network managers, and lasts exactly as long as the link.
fn drop_router_advertisements(netlink: &Netlink, link: u32) -> io::Result<()> {
    use libc::{BPF_ABS, BPF_B, BPF_H, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};
    const CLSACT: u32 = 0xffff_fff1;
    const INGRESS: u32 = 0xffff_fff2;
    const TCA_BPF_OPS_LEN: u16 = 4;
    const TCA_BPF_OPS: u16 = 5;
    const TCA_BPF_FLAGS: u16 = 8;
    const DIRECT_ACTION: u32 = 1;
    const DROP: u32 = 2;
    const NEXT_FILTER: u32 = u32::MAX;
    let (load_half, load_byte) = (BPF_LD | BPF_H | BPF_ABS, BPF_LD | BPF_B | BPF_ABS);
    let equals = BPF_JMP | BPF_JEQ;
    // Each step has an operation, the steps to skip if it holds and if it does not, and an operand.
    let program: [(u32, u8, u8, u32); _] = [
        (load_half, 0, 0, 12),
        (equals, 0, 10, libc::ETH_P_IPV6 as u32),
        // Only a packet with the highest hop limit counts as an advertisement.
        (load_byte, 0, 0, 21),
        (equals, 0, 8, 255),
        // An extension header could hide one.
        (load_byte, 0, 0, 20),
        (equals, 5, 0, libc::IPPROTO_HOPOPTS as u32),
        (equals, 4, 0, libc::IPPROTO_ROUTING as u32),
        (equals, 3, 0, libc::IPPROTO_DSTOPTS as u32),
        (equals, 0, 3, libc::IPPROTO_ICMPV6 as u32),
        (load_byte, 0, 0, 54),
        (equals, 0, 1, 134),
        (BPF_RET, 0, 0, DROP),
        (BPF_RET, 0, 0, NEXT_FILTER),
    ];
    let steps = program.map(|(code, yes, no, operand)| {
        [&(code as u16).to_ne_bytes()[..], &[yes, no], &operand.to_ne_bytes()].concat()
    });
    let options = Attributes::new()
        .bytes(TCA_BPF_OPS_LEN, &(program.len() as u16).to_ne_bytes())
        .bytes(TCA_BPF_OPS, &steps.concat())
        .bytes(TCA_BPF_FLAGS, &DIRECT_ACTION.to_ne_bytes());
    let first_for_all_protocols = 1 << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
    let [queue, filter] = [[0, link, 0xffff_0000, CLSACT, 0], [0, link, 1, INGRESS, first_for_all_protocols]]
        .map(|words| words.map(u32::to_ne_bytes).concat());
    let kind = |name| Attributes::new().text(libc::TCA_KIND, name);
    request(netlink, libc::RTM_NEWQDISC, NLM_F_CREATE, &queue, kind("clsact"))?;
    request(netlink, libc::RTM_NEWTFILTER, NLM_F_CREATE, &filter, kind("bpf").nested(libc::TCA_OPTIONS, options))
}

/// The header of a link's message, which turns these flags on.
fn header(link: u32, flags: u32) -> Vec<u8> {
    [0, link, flags, flags].map(u32::to_ne_bytes).concat()
}

fn request(netlink: &Netlink, kind: u16, flags: u16, header: &[u8], attributes: Attributes) -> io::Result<()> {
    let mut batch = Batch::default();
    batch.push_bytes(kind, flags, &[header, attributes.as_bytes()].concat());
    netlink.execute(&batch, |_, _| false)
}

/// The kernel may lack VLANs, so other kinds of link stand in for them. `tests/vm` has real ones.
#[cfg(test)]
mod in_a_namespace {
    use std::net::{Ipv6Addr, SocketAddrV6};

    use socket2::{Domain, Protocol, Socket, Type};

    use super::*;
    use crate::net::sandbox::{enter, ip, wait_until};

    fn run(names: &str) -> Changes {
        let needed = Vec::from_iter(names.split_whitespace().map(|name| Vlan::parse(name).unwrap()));
        reconcile(&needed, Installation::default()).unwrap()
    }

    #[test]
    #[ignore = "needs a network namespace"]
    fn only_its_own_links_are_removed_and_only_when_nothing_uses_them() {
        enter();
        for (name, group) in [("t.1", 7446), ("t.2", 7446), ("t.3", 7446), ("t.4", 0), ("t.5", 1 << 16 | 7446)] {
            ip(&format!("link add name {name} group {group} type bridge"));
        }
        ip("address add 192.0.2.1/24 dev t.2");
        let changes = run("t.3 t.4");
        assert_eq!((changes.removed, changes.has_leftovers, changes.failed.len()), (vec!["t.1".into()], true, 0));
        assert!(ip("link show up").contains("t.3") && !ip("link show up").contains("t.4"));
        ip("address flush dev t.2");
        assert_eq!(run("").removed, ["t.2", "t.3"]);
    }

    #[test]
    #[ignore = "needs a network namespace"]
    fn a_missing_parent_a_port_and_one_link_too_many_are_refused() {
        enter();
        ip("link add name br0 type bridge");
        ip("link add name port master br0 type veth peer name far");
        let names = Vec::from_iter((1..=MAX_LINKS).map(|id| format!("t.{id}")));
        names.iter().for_each(|name| _ = ip(&format!("link add name {name} group 7446 up type bridge")));
        let failed = run(&format!("br0.1 none.1 port.1 {}", names.join(" "))).failed;
        assert_eq!(failed.len(), 3);
        for (why, words) in failed.values().zip(["the limit", "no link named none", "is a port"]) {
            assert!(why.contains(words), "{why}");
        }
    }

    #[test]
    #[ignore = "needs a network namespace"]
    fn its_own_link_ignores_an_advertisement_that_another_link_follows() {
        enter();
        ip("link add name lan up type bridge mcast_snooping 0");
        for (name, group) in [("t.1", 7446), ("t.2", 0), ("router", 0)] {
            ip(&format!("link add name {name} group {group} type veth peer name to-{name}"));
            ip(&format!("link set dev to-{name} master lan up"));
        }
        ip("link set dev t.2 up");
        ip("link set dev router up");
        ip("address add fe80::1/64 dev router nodad");
        for name in ["t.1", "t.2"] {
            std::fs::write(format!("/proc/sys/net/ipv6/conf/{name}/accept_ra"), "2").unwrap();
        }
        // The second time finds the filter there, as after a crash.
        for _ in 0..2 {
            ip("link set dev t.1 down");
            assert_eq!(run("t.1 t.2").failed, BTreeMap::new());
        }
        let socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6)).unwrap();
        socket.set_multicast_hops_v6(255).unwrap();
        let link = nix::net::if_::if_nametoindex("router").unwrap();
        let all_nodes = SocketAddrV6::new(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1), 0, 0, link);
        let advertisement = [134, 0, 0, 0, 64, 0, 7, 8, 0, 0, 0, 0, 0, 0, 0, 0];
        wait_until("both links are ready", || {
            ["t.1", "t.2"].iter().all(|it| ip(&format!("-6 address show dev {it} -tentative")).contains("fe80"))
        });
        wait_until("the other link has a default route", || {
            let _ = socket.send_to(&advertisement, &all_nodes.into());
            ip("-6 route show default").contains("t.2")
        });
        assert!(!ip("-6 route show default").contains("t.1"));
    }
}
