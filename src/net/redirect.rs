//! Diverts new connections for VIP:port to sockets of vipd's own, though another program listens on that port.
//!
//! The rules use `tproxy` and not NAT, so packets stay as they are: a firewall sees the port that it was told of,
//! and no connection depends on conntrack. They match only while the VIP is on this node, so a move changes nothing
//! here. And they match only while the [`Keepalive`] beats, so a frozen vipd soon stops attracting connections.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::nftables::{Field, Filled, Hook, Refusal, Rule, Table, Transaction};
use crate::base::Family;

const CHAIN: &str = "divert";
/// Has one element while the keepalive beats: the packet type `host`, which the keepalive and a connection have in common.
const ALIVE: &str = "alive";
/// Short enough for P6. A lapse does little harm, as connections then reach the local server.
const LIFETIME: Duration = Duration::from_millis(900);
/// The kernel cuts this down to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

/// Which connections go to which sockets.
#[derive(Clone)]
pub struct Redirect {
    /// Each VIP, and the listener of its family.
    routes: Vec<(IpAddr, SocketAddr)>,
    port: u16,
    keepalive_port: u16,
}

impl Redirect {
    /// Opens a listener for each family among the VIPs. Nothing reaches them before [`Redirect::install`].
    pub fn open(vips: &[IpAddr], port: u16) -> io::Result<(Self, Vec<TcpListener>, Keepalive)> {
        let (mut routes, mut listeners) = (Vec::new(), Vec::new());
        for family in Family::BOTH {
            let mut vips = vips.iter().filter(|vip| Family::of(**vip) == family).peekable();
            if vips.peek().is_some() {
                let listener = listen(family)?;
                let address = listener.local_addr()?;
                routes.extend(vips.map(|vip| (*vip, address)));
                listeners.push(listener);
            }
        }
        let keepalive = Keepalive::open()?;
        Ok((Self { routes, port, keepalive_port: keepalive.0.local_addr()?.port() }, listeners, keepalive))
    }

    /// The rules last until the table is dropped.
    pub fn install(&self) -> Result<Table, Refusal> {
        let table = Table::create("balance")?;
        let mut transaction = table.transaction();
        transaction.add_set(ALIVE, &[Field::PacketType], Filled::ByPackets);
        self.add_chain(&mut transaction);
        transaction.commit()?;
        Ok(table)
    }

    /// Puts the rules ahead of br_netfilter's hook again, with no gap.
    ///
    /// That hook hides bridged packets from every chain behind it. It has the lowest priority there is, and appears
    /// with a node's first bridge, so only a newer chain of the same priority comes before it.
    pub fn move_to_front(&self, table: &Table) -> Result<(), Refusal> {
        let mut transaction = table.transaction();
        transaction.delete_chain(CHAIN);
        self.add_chain(&mut transaction);
        transaction.commit()
    }

    /// This node's own connections to a VIP pass the same hook, on the loopback link.
    fn add_chain(&self, transaction: &mut Transaction<'_>) {
        let keepalive = Rule::new()
            .on_loopback(Field::Link)
            .destination(Ipv4Addr::LOCALHOST.into())
            .protocol(libc::IPPROTO_UDP)
            .with(Field::SourcePort, &self.keepalive_port.to_be_bytes())
            .with(Field::DestinationPort, &self.keepalive_port.to_be_bytes())
            .refresh(ALIVE, Field::PacketType, LIFETIME)
            .discard();
        let routes = self.routes.iter().map(|&(vip, listener)| {
            let to_vip = Rule::new().destination(vip).protocol(libc::IPPROTO_TCP);
            let to_port = to_vip.with(Field::DestinationPort, &self.port.to_be_bytes());
            to_port.in_set(ALIVE, &[Field::PacketType]).for_this_node().divert(listener)
        });
        transaction.add_chain(CHAIN, Hook::Prerouting, i32::MIN, routes.chain([keepalive]));
    }
}

fn listen(family: Family) -> io::Result<TcpListener> {
    let address: SocketAddr = match family {
        Family::V4 => (Ipv4Addr::LOCALHOST, 0).into(),
        Family::V6 => (Ipv6Addr::LOCALHOST, 0).into(),
    };
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    match family {
        Family::V4 => socket.set_ip_transparent_v4(true)?,
        Family::V6 => socket.set_ip_transparent_v6(true)?,
    }
    socket.bind(&address.into())?;
    // Accepted sockets have the diverted port. Without this they would keep a restarted server from binding it.
    socket.set_reuse_address(true)?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// Keeps the redirect in force: a datagram on the loopback link, which a rule takes as a sign of life.
///
/// A transaction could do the same, but each one makes a running `nft` or `iptables-restore` start over, and several
/// a second could keep kube-proxy from ever finishing.
pub struct Keepalive(UdpSocket);

impl Keepalive {
    /// How often to beat.
    pub const PERIOD: Duration = Duration::from_millis(250);

    fn open() -> io::Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket.connect(socket.local_addr()?)?;
        socket.set_nonblocking(true)?;
        Ok(Self(socket))
    }

    /// Never blocks.
    pub fn beat(&self) -> io::Result<()> {
        self.0.send(&[]).map(drop)
    }
}

#[cfg(test)]
mod in_a_namespace {
    use std::io::{Read, Write};
    use std::net::TcpStream;

    use super::*;
    use crate::net::sandbox::{self, SavedRuleset, ip, nft, wait_until};

    const PORT: u16 = 6443;

    /// Connects, and returns both ends if it was one of these listeners that got the connection.
    fn reaches(listeners: &[TcpListener], to: (IpAddr, u16)) -> Option<(TcpStream, TcpStream)> {
        let client = TcpStream::connect(to).ok()?;
        let mut accepted = listeners.iter().filter_map(|listener| listener.accept().ok());
        let (server, _) = accepted.find(|(_, from)| *from == client.local_addr().unwrap())?;
        Some((client, server))
    }

    #[test]
    #[ignore = "needs a network namespace: tests/run runs it"]
    fn connections_are_diverted_only_while_the_keepalive_beats_and_outlast_it() {
        sandbox::enter();
        let vips: [IpAddr; 2] = ["192.0.2.100", "2001:db8::64"].map(|vip| vip.parse().unwrap());
        vips.iter().for_each(|vip| _ = ip(&format!("address add {vip} dev lo")));
        let serve = |port| TcpListener::bind((Ipv6Addr::UNSPECIFIED, port));
        let (server, _other) = (serve(PORT).unwrap(), serve(22).unwrap());
        let (redirect, listeners, keepalive) = Redirect::open(&vips, PORT).unwrap();
        let table = redirect.install().unwrap();
        let diverted = |to| keepalive.beat().map(|()| reaches(&listeners, to)).unwrap();
        assert!(vips.iter().all(|vip| reaches(&listeners, (*vip, PORT)).is_none()));

        let mut open = Vec::new();
        for vip in vips {
            wait_until("a connection is diverted", || diverted((vip, PORT)).map(|ends| open.push(ends)).is_some());
            assert!(diverted((vip, 22)).is_none());
        }
        assert!(diverted((Ipv4Addr::LOCALHOST.into(), PORT)).is_none());
        drop(server);
        let mut restarted = None;
        wait_until("the server can restart", || serve(PORT).map(|server| restarted = Some(server)).is_ok());

        nft("flush ruleset");
        redirect.move_to_front(&table).unwrap();
        wait_until("the rules still work", || diverted((vips[0], PORT)).is_some());
        assert_eq!(nft("list ruleset").matches("tproxy").count(), 2);
        wait_until("the redirect lapses", || reaches(&listeners, (vips[0], PORT)).is_none());
        wait_until("a beat revives it", || diverted((vips[1], PORT)).is_some());

        drop(table);
        wait_until("the table is gone", || nft("list ruleset").is_empty());
        for (mut client, mut server) in open {
            client.write_all(b"x").unwrap();
            server.read_exact(&mut [0]).unwrap();
        }
    }

    #[test]
    #[ignore = "needs a network namespace: tests/run runs it"]
    fn a_saved_ruleset_loads_with_or_without_vipd_and_leaves_no_copy_of_its_rules() {
        sandbox::enter();
        let vips: [IpAddr; 2] = ["192.0.2.100", "2001:db8::64"].map(|vip| vip.parse().unwrap());
        vips.iter().for_each(|vip| _ = ip(&format!("address add {vip} dev lo")));
        let (redirect, listeners, keepalive) = Redirect::open(&vips, PORT).unwrap();
        let table = redirect.install().unwrap();
        nft("add table inet firewall");
        let saved = SavedRuleset::when(|ruleset| keepalive.beat().is_ok() && ruleset.contains("expires"));

        for load in [SavedRuleset::load, SavedRuleset::load_after_flush] {
            load(&saved);
            wait_until("the copy is gone", || nft("list ruleset").matches("tproxy").count() == 2);
            for vip in vips {
                wait_until("it is diverted", || keepalive.beat().is_ok() && reaches(&listeners, (vip, PORT)).is_some());
            }
        }
        drop(table);
        nft("flush ruleset");
        saved.load();
        wait_until("only the administrator's table is there", || nft("list tables") == "table inet firewall\n");
    }
}
