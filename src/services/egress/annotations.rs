//! What a Service's annotations ask of its pods' outgoing connections, and of conntrack.
//!
//! kube-vip also keeps the pod's address in `kube-vip.io/active-endpoint`. vipd never reads that, as the Service's
//! author could name any host there.

use std::sync::Arc;

use crate::base::Family;
use crate::base::egress::{Filter, Flush, Ports};
use crate::config::{Labels, Services, parse, quoted};
use crate::kubernetes::Metadata;
use crate::services::service::{Problem, first_annotation};

const EGRESS: [&str; 2] = ["vipd/egress", "kube-vip.io/egress"];
const PORTS: [&str; 2] = ["vipd/egress-ports", "kube-vip.io/egress-destination-ports"];
const ALLOWED: [&str; 2] = ["vipd/egress-allowed-networks", "kube-vip.io/egress-allowed-networks"];
const DENIED: [&str; 2] = ["vipd/egress-denied-networks", "kube-vip.io/egress-denied-networks"];
const FLUSH: [&str; 2] = ["vipd/flush-conntrack", "kube-vip.io/flush-conntrack"];
const ONLY_IPV6: [&str; 1] = ["kube-vip.io/egress-ipv6"];
/// Despite its name, kube-vip uses it only to choose which incoming connections to flush.
const INCOMING_PORTS: [&str; 1] = ["kube-vip.io/egress-source-ports"];
const MAX_ITEMS: usize = 256;
const TURN_ON: &str = "asks for egress, which is off. Start vipd with --services-egress";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    pub uid: Arc<str>,
    /// The families in which the address must be where the pods are. A bad filter leaves them, so that nothing moves.
    pub families: Vec<Family>,
    /// `None` if nothing is to be translated.
    pub filter: Option<Arc<Filter>>,
    pub flush: Option<Arc<Flush>>,
    pub problem: Option<Problem>,
}

impl Request {
    /// `None` for a Service that asks for neither.
    pub fn read(metadata: &Metadata, selector: &Labels, settings: &Services) -> Option<Box<Self>> {
        let mut request = Self::default();
        let (egress, flush) = (request.read_egress(metadata, selector, settings), request.read_flush(metadata));
        request.problem = egress.and(flush).err().map(problem);
        (request != Self::default()).then(|| Box::new(Self { uid: metadata.uid.as_str().into(), ..request }))
    }

    fn read_egress(&mut self, metadata: &Metadata, selector: &Labels, settings: &Services) -> Result<(), String> {
        let Some((name, text)) = first_annotation(metadata, &EGRESS) else { return Ok(()) };
        let families = match (text.to_ascii_lowercase().as_str(), parse::boolean(text)) {
            ("ipv4", _) => vec![Family::V4],
            ("ipv6", _) => vec![Family::V6],
            (_, Ok(true)) if switch(metadata, &ONLY_IPV6)? => vec![Family::V6],
            (_, Ok(true)) => Family::BOTH.into(),
            (_, Ok(false)) => return Ok(()),
            (_, Err(_)) => return Err(format!("{name} cannot be {}. Write true, false, IPv4 or IPv6.", quoted(text))),
        };
        if settings.egress.is_none() {
            return Err(format!("{name} {TURN_ON}"));
        }
        if selector.is_empty() {
            return Err(format!("{name} needs spec.selector, which says whose connections get the address"));
        }
        self.families = families;
        let [allowed, denied] = [ALLOWED, DENIED].map(|names| list(metadata, &names, parse::network));
        self.filter = Some(Arc::new(Filter { ports: ports(metadata, &PORTS)?, allowed: allowed?, denied: denied? }));
        Ok(())
    }

    fn read_flush(&mut self, metadata: &Metadata) -> Result<(), String> {
        if switch(metadata, &FLUSH)? {
            let (from_address, to_address) = (ports(metadata, &PORTS)?, ports(metadata, &INCOMING_PORTS)?);
            self.flush = Some(Arc::new(Flush { from_address, to_address }));
        }
        Ok(())
    }
}

pub fn problem(why: String) -> Problem {
    Problem::new("BadEgress", why)
}

/// While egress is off, a Service that kube-vip would give it to is left to kube-vip.
pub fn left_to_kube_vip(metadata: &Metadata, settings: &Services) -> Option<Problem> {
    let asks = first_annotation(metadata, &EGRESS) == Some((EGRESS[1], "true"));
    (asks && settings.egress.is_none()).then(|| Problem::new("Unsupported", format!("{} {TURN_ON}", EGRESS[1])))
}

fn switch(metadata: &Metadata, names: &[&'static str]) -> Result<bool, String> {
    let Some((name, text)) = first_annotation(metadata, names) else { return Ok(false) };
    parse::boolean(text).map_err(|why| format!("{name} cannot be {}. {why}", quoted(text)))
}

fn list<T>(metadata: &Metadata, names: &[&'static str], read: fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
    let Some((name, text)) = first_annotation(metadata, names) else { return Ok(Vec::new()) };
    let items = text.split(|letter: char| letter == ',' || letter.is_whitespace()).filter(|item| !item.is_empty());
    let items = Vec::from_iter(items.take(MAX_ITEMS + 1));
    if !(1..=MAX_ITEMS).contains(&items.len()) {
        return Err(format!("{name} must have from 1 to {MAX_ITEMS} items"));
    }
    items.iter().map(|item| read(item).map_err(|why| format!("{name} cannot have {}. {why}", quoted(item)))).collect()
}

fn ports(metadata: &Metadata, names: &[&'static str]) -> Result<Ports, String> {
    Ok(Ports(list(metadata, names, port)?.into_iter().collect()))
}

fn port(text: &str) -> Result<(u8, u16), String> {
    let protocols = [("tcp", libc::IPPROTO_TCP), ("udp", libc::IPPROTO_UDP), ("sctp", libc::IPPROTO_SCTP)];
    let (name, number) = text.split_once(':').unwrap_or(("tcp", text));
    let protocol = protocols.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, it)| *it as u8);
    protocol.zip(parse::port(number).ok()).ok_or_else(|| "Write tcp, udp or sctp and a port, as in tcp:443.".into())
}
