//! The keys, port and peer of a WireGuard link, over generic netlink.

use std::io;
use std::net::SocketAddr;

use ipnet::IpNet;
use netlink_packet_generic::ctrl::nlas::GenlCtrlAttrs;
use netlink_packet_generic::ctrl::{GenlCtrl, GenlCtrlCmd};
use netlink_packet_generic::{GenlFamily, GenlMessage};
use netlink_packet_wireguard::{
    WireguardAddressFamily, WireguardAllowedIp, WireguardAllowedIpAttr, WireguardAttribute as Attribute, WireguardCmd,
    WireguardDeviceFlags, WireguardMessage, WireguardPeer, WireguardPeerAttribute as PeerAttribute, WireguardPeerFlags,
};
use rtnetlink::packet_core::{Emitable, ParseableParametrized};

use super::Error;
use crate::config::wireguard::Tunnel;
use crate::net::netlink::{Batch, Netlink, attribute};

const NO_KEY: [u8; 32] = [0; 32];
const HEADER_LEN: usize = 4;

pub struct Device {
    link: u32,
    netlink: Netlink,
    family: u16,
}

#[derive(Default)]
pub struct State {
    pub port: u16,
    pub mark: u32,
    pub peer: Option<Peer>,
}

#[derive(Default)]
pub struct Peer {
    key: [u8; 32],
    pub received: u64,
}

impl Device {
    pub fn open(link: u32) -> io::Result<Self> {
        let (netlink, mut buffer) = (Netlink::generic()?, [0; 1024]);
        let nlas = vec![GenlCtrlAttrs::FamilyName(WireguardMessage::family_name().into())];
        let request = GenlMessage::from_payload(GenlCtrl { cmd: GenlCtrlCmd::GetFamily, nlas });
        let reply = netlink.get(libc::GENL_ID_CTRL as u16, &request, &mut buffer)?;
        let family = reply.get(HEADER_LEN..).and_then(|it| attribute(it, libc::CTRL_ATTR_FAMILY_ID as u16));
        let family = family.and_then(|id| id.try_into().ok()).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { link, netlink, family: u16::from_ne_bytes(family) })
    }

    pub fn read(&self) -> io::Result<State> {
        let (request, mut state) = (self.message(WireguardCmd::GetDevice, Vec::new()), State::default());
        let mut bytes = vec![0; request.buffer_len()];
        request.emit(&mut bytes);
        self.netlink.dump(self.family, &bytes, |part| {
            // The part has the private key, so a failure to parse it is not shown.
            let parsed = GenlMessage::<WireguardMessage>::parse_with_param(part.payload, self.family);
            for attribute in parsed.into_iter().flat_map(|message| message.payload.attributes) {
                match attribute {
                    Attribute::ListenPort(port) => state.port = port,
                    Attribute::Fwmark(mark) => state.mark = mark,
                    Attribute::Peers(peers) if state.peer.is_none() => state.peer = peers.first().map(Peer::of),
                    _ => {}
                }
            }
        })?;
        Ok(state)
    }

    pub fn set_mark(&self, mark: u32) -> io::Result<()> {
        self.set([vec![Attribute::Fwmark(mark)]])
    }

    pub fn listen_on(&self, port: u16) -> Result<(), Error> {
        match self.set([vec![Attribute::ListenPort(port)]]) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                // This frees the old port, for which the tunnel that has the new one may be waiting.
                self.set([vec![Attribute::ListenPort(0)]])?;
                Err(Error::PortInUse(port))
            }
            outcome => Ok(outcome?),
        }
    }

    /// The kernel has no request for a handshake. But a change of the private key stops it from sending in the present
    /// session, in which it goes on receiving, and turning keepalives on sends one. So no packet is lost.
    pub fn connect(&self, tunnel: &Tunnel, endpoint: SocketAddr) -> io::Result<()> {
        let peer_key = tunnel.peer_key.expose();
        let peer = |mut attributes: Vec<PeerAttribute>| {
            attributes.insert(0, PeerAttribute::PublicKey(peer_key));
            Attribute::Peers(vec![WireguardPeer(attributes)])
        };
        let mut pause = vec![Attribute::PrivateKey(NO_KEY)];
        pause.push(match self.read()?.peer {
            Some(known) if known.key == peer_key => peer(vec![PeerAttribute::PersistentKeepalive(0)]),
            _ => Attribute::Flags(WireguardDeviceFlags::ReplacePeers),
        });
        let settings = peer(vec![
            PeerAttribute::PresharedKey(tunnel.preshared_key.map_or(NO_KEY, |key| key.expose())),
            PeerAttribute::Endpoint(endpoint),
            PeerAttribute::Flags(WireguardPeerFlags::ReplaceAllowedIps),
            PeerAttribute::AllowedIps(tunnel.allowed_ips.iter().map(allowed_ip).collect()),
            PeerAttribute::PersistentKeepalive(tunnel.keepalive_seconds),
        ]);
        self.set([pause, vec![Attribute::PrivateKey(tunnel.private_key.expose()), settings]])
    }

    pub fn disconnect(&self) -> io::Result<()> {
        self.set([vec![Attribute::PrivateKey(NO_KEY), Attribute::Flags(WireguardDeviceFlags::ReplacePeers)]])
    }

    fn set(&self, changes: impl IntoIterator<Item = Vec<Attribute>>) -> io::Result<()> {
        let mut batch = Batch::default();
        for attributes in changes {
            batch.push(self.family, 0, &self.message(WireguardCmd::SetDevice, attributes));
        }
        self.netlink.execute(&batch, |_, _| false)
    }

    fn message(&self, cmd: WireguardCmd, mut attributes: Vec<Attribute>) -> GenlMessage<WireguardMessage> {
        attributes.insert(0, Attribute::IfIndex(self.link));
        GenlMessage::from_payload(WireguardMessage { cmd, attributes })
    }
}

impl Peer {
    fn of(WireguardPeer(attributes): &WireguardPeer) -> Self {
        attributes.iter().fold(Self::default(), |peer, attribute| match *attribute {
            PeerAttribute::PublicKey(key) => Self { key, ..peer },
            PeerAttribute::RxBytes(received) => Self { received, ..peer },
            _ => peer,
        })
    }
}

fn allowed_ip(network: &IpNet) -> WireguardAllowedIp {
    let family = if network.addr().is_ipv4() { WireguardAddressFamily::Ipv4 } else { WireguardAddressFamily::Ipv6 };
    WireguardAllowedIp(vec![
        WireguardAllowedIpAttr::Family(family),
        WireguardAllowedIpAttr::IpAddr(network.addr()),
        WireguardAllowedIpAttr::Cidr(network.prefix_len()),
    ])
}
