//! Finds the gateways on one link, by SSDP.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use hyper::Uri;
use ipnet::IpNet;
use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout_at};

use crate::net::topology::Topology;

const PORT: u16 = 1900;
const GROUP4: Ipv4Addr = Ipv4Addr::new(239, 255, 255, 250);
const GROUP6: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0xc);
/// A gateway of version 2 answers for version 1 too.
const DEVICE: &str = "urn:schemas-upnp-org:device:InternetGatewayDevice:";
/// The search asks for an answer within a second.
const WAIT: Duration = Duration::from_millis(1200);
const ATTEMPTS: usize = 2;
const MAX_GATEWAYS: usize = 4;
const MAX_DATAGRAMS: usize = 256;

pub struct Link {
    pub index: u32,
    pub name: String,
    pub subnets: Vec<IpNet>,
    /// The next hops of its default routes.
    pub routers: Vec<IpAddr>,
}

/// A host that says that it is a gateway.
#[derive(Debug, PartialEq, Eq)]
pub struct Answer {
    /// It is the only host that is dialled, whichever one the URLs name.
    pub host: SocketAddr,
    pub location: Uri,
}

impl Link {
    pub fn read(index: u32) -> io::Result<Self> {
        let topology = Topology::read()?;
        let link = topology.links.get(&index).ok_or_else(|| io::Error::other("its link has gone"))?;
        let routes = topology.default_routes.iter().filter(|route| route.link == index);
        Ok(Self {
            index,
            name: link.name.clone(),
            subnets: link.sample_of_addresses().iter().filter_map(|address| address.subnet()).collect(),
            routers: routes.filter_map(|route| route.gateway).collect(),
        })
    }

    /// Returns the default router alone if it answers, as replies to clients leave through it.
    ///
    /// The search comes from the node's own address. The port filter would drop the answers to a Service's, since
    /// connection tracking does not take them for replies to a multicast.
    pub async fn search(&self, ipv6: bool) -> io::Result<Vec<Answer>> {
        let (any, group): (IpAddr, SocketAddr) = match ipv6 {
            true => (Ipv6Addr::UNSPECIFIED.into(), SocketAddrV6::new(GROUP6, PORT, 0, self.index).into()),
            false => (Ipv4Addr::UNSPECIFIED.into(), (GROUP4, PORT).into()),
        };
        let socket = UdpSocket::bind(SocketAddr::new(any, 0)).await?;
        socket.bind_device(Some(self.name.as_bytes()))?;
        let host = SocketAddr::new(group.ip(), PORT);
        let request =
            format!("M-SEARCH * HTTP/1.1\r\nHOST: {host}\r\nMAN: \"ssdp:discover\"\r\nMX: 1\r\nST: {DEVICE}1\r\n\r\n");
        let (mut answers, mut buffer) = (Vec::<Answer>::new(), vec![0; 2048]);
        for _ in 0..ATTEMPTS {
            socket.send_to(request.as_bytes(), group).await?;
            let deadline = Instant::now() + WAIT;
            for _ in 0..MAX_DATAGRAMS {
                let Ok(received) = timeout_at(deadline, socket.recv_from(&mut buffer)).await else { break };
                let (len, host) = received?;
                let Some(answer) = self.read_answer(host, &buffer[..len]) else { continue };
                if self.routers.contains(&host.ip()) {
                    return Ok(vec![answer]);
                }
                if answers.len() < MAX_GATEWAYS && answers.iter().all(|known| known.host.ip() != host.ip()) {
                    answers.push(answer);
                }
            }
            if !answers.is_empty() {
                break;
            }
        }
        // The same one is chosen each time, whichever answers first.
        answers.sort_by_key(|answer| answer.host);
        Ok(answers)
    }

    pub fn read_answer(&self, host: SocketAddr, datagram: &[u8]) -> Option<Answer> {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut response = httparse::Response::new(&mut headers);
        let mut lenient = httparse::ParserConfig::default();
        lenient.allow_spaces_after_header_name_in_responses(true).ignore_invalid_headers_in_responses(true);
        // Some gateways leave out the last empty line.
        let datagram = [datagram, b"\r\n\r\n"].concat();
        lenient.parse_response(&mut response, &datagram).ok()?;
        let header = |name: &str| {
            let found = response.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
            str::from_utf8(found.value).ok()
        };
        let location = header("location")?.parse().ok().filter(|url: &Uri| url.scheme_str() == Some("http"))?;
        let is_on_link = self.subnets.iter().any(|subnet| subnet.contains(&host.ip()));
        (is_on_link && response.code == Some(200) && header("st")?.starts_with(DEVICE))
            .then_some(Answer { host, location })
    }
}
