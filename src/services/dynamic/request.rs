//! The list in which a Service asks for addresses, and the annotations that say how DHCP is asked.

use std::net::IpAddr;

use super::Requester;
use crate::base::{Family, Mac};
use crate::config::{self, Name, parse};
use crate::dhcp::Identity;
use crate::kubernetes::Metadata;
use crate::services::service::{MAX_ADDRESSES, Problem, annotation, first_annotation};

pub const KUBE_VIP_ADDRESSES: &str = "kube-vip.io/loadbalancerIPs";
const MAC: &str = "kube-vip.io/hwaddr";
const PREFERRED: &str = "kube-vip.io/requestedIP";
const DDNS: &str = "kube-vip.io/ddns";
const HOST_NAMES: [&str; 2] = ["vipd/dhcp-host-name", "kube-vip.io/loadbalancerHostname"];
const MAX_NAME_LEN: usize = 253;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    pub addresses: Vec<IpAddr>,
    pub names: Vec<Box<str>>,
    pub dhcp: Option<Box<DhcpRequest>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DhcpRequest {
    pub families: Vec<Family>,
    pub mac: Option<Mac>,
    /// It follows from the Service's UID.
    pub default_mac: Mac,
    pub host_name: Option<String>,
    /// The server is asked for these, and may offer others.
    pub preferred: Vec<IpAddr>,
    /// It was made in one of kube-vip's ways, so the Service is also shown what kube-vip needs to go on with its leases.
    pub is_kube_vips: bool,
}

impl Request {
    /// `source` names the annotation or field that has the `list`, and `families` are the Service's.
    pub fn read(source: &str, list: &str, metadata: &Metadata, families: &[Family]) -> Result<Self, Problem> {
        let (mut request, mut leased) = (Self::default(), Vec::new());
        for text in items(list) {
            let has_room = request.addresses.len() + request.names.len() < MAX_ADDRESSES;
            match (parse::unicast(text), text.parse::<IpAddr>()) {
                (Ok(address), _) if request.addresses.contains(&address) => {}
                _ if !has_room => return Err(bad(format!("{source} has over {MAX_ADDRESSES} addresses"))),
                (Ok(address), _) => request.addresses.push(address),
                (_, Ok(address)) if address.is_unspecified() => leased.push(Family::of(address)),
                _ if ["dhcp", "dhcp6"].contains(&&*text.to_ascii_lowercase()) => {
                    return Err(invalid(source, text, "For DHCP, write 0.0.0.0 or :: as the address."));
                }
                _ if is_name(source, text) => request.names.push(text.to_ascii_lowercase().into()),
                (Err(why), _) => return Err(invalid(source, text, &why)),
            }
        }
        if !request.names.is_empty() && !leased.is_empty() {
            return Err(bad(format!("{source} asks for both DHCP and a name. Put a host name in {}", HOST_NAMES[0])));
        }
        let mut host_name = first_annotation(metadata, &HOST_NAMES).map(|(source, name)| (source, name.to_owned()));
        if !request.names.is_empty() && asks_for_ddns(metadata)? {
            let [name] = &std::mem::take(&mut request.names)[..] else {
                return Err(bad(format!("{DDNS} takes one name, and {source} has several")));
            };
            host_name = name.split('.').next().map(|label| (source, label.to_owned()));
            leased = families.to_vec();
        }
        if !leased.is_empty() {
            leased.sort();
            leased.dedup();
            request.dhcp = Some(Box::new(DhcpRequest::read(source, leased, host_name, metadata)?));
        }
        Ok(request)
    }

    pub fn is_dynamic(&self) -> bool {
        !self.names.is_empty() || self.dhcp.is_some()
    }

    pub fn leases(&self, family: Family) -> bool {
        self.dhcp.as_ref().is_some_and(|dhcp| dhcp.families.contains(&family))
    }
}

impl DhcpRequest {
    fn read(
        source: &str,
        families: Vec<Family>,
        host_name: Option<(&str, String)>,
        metadata: &Metadata,
    ) -> Result<Self, Problem> {
        let mac = annotation(metadata, MAC).map(|text| unicast_mac(text).map_err(|why| invalid(MAC, text, &why)));
        let host_name =
            host_name.map(|(source, name)| config::dhcp::host_name(&name).map_err(|why| invalid(source, &name, &why)));
        let preferred = items(annotation(metadata, PREFERRED).unwrap_or_default()).take(MAX_ADDRESSES);
        let preferred = preferred.map(|text| parse::unicast(text).map_err(|why| invalid(PREFERRED, text, &why)));
        Ok(Self {
            families,
            mac: mac.transpose()?,
            default_mac: Identity::new(Family::V4, &metadata.uid, None).mac,
            host_name: host_name.transpose()?,
            preferred: preferred.collect::<Result<_, _>>()?,
            is_kube_vips: !source.starts_with("vipd/"),
        })
    }

    /// A Service keeps the MAC of its lease if it loses the annotation, as it does in `kubectl replace`.
    pub fn requester(&self, recorded: Option<&Requester>) -> Requester {
        let mac = self.mac.or(recorded.map(|requester| requester.mac)).unwrap_or(self.default_mac);
        Requester { mac, host_name: self.host_name.clone() }
    }

    /// What kube-vip writes to a Service that has these addresses, and reads again on the next node.
    pub fn kube_vip_annotations(mac: Mac, addresses: &[IpAddr]) -> [(&'static str, String); 2] {
        [(MAC, mac.to_string()), (PREFERRED, Vec::from_iter(addresses.iter().map(IpAddr::to_string)).join(","))]
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(|letter: char| letter == ',' || letter.is_whitespace()).filter(|text| !text.is_empty())
}

/// A mistyped address is no name. Nor is a single word, except to kube-vip.
fn is_name(source: &str, text: &str) -> bool {
    let starts_with_number = text.split('.').next().is_some_and(|label| label.bytes().all(|it| it.is_ascii_digit()));
    let may_be_one = text.contains('.') || source == KUBE_VIP_ADDRESSES;
    may_be_one && !starts_with_number && text.len() <= MAX_NAME_LEN && Name::is_one(text)
}

/// kube-vip also takes `t` and `f`.
fn asks_for_ddns(metadata: &Metadata) -> Result<bool, Problem> {
    match annotation(metadata, DDNS) {
        None | Some("f" | "F") => Ok(false),
        Some("t" | "T") => Ok(true),
        Some(text) => parse::boolean(text).map_err(|why| invalid(DDNS, text, &why)),
    }
}

fn unicast_mac(text: &str) -> Result<Mac, String> {
    let is_unicast = |mac: &Mac| mac.0[0] & 1 == 0 && mac.0 != [0; 6];
    Some(parse::mac(text)?).filter(is_unicast).ok_or_else(|| "No host can have that MAC. Begin it with 02.".into())
}

fn bad(why: String) -> Problem {
    Problem::new("BadRequest", why)
}

fn invalid(source: &str, text: &str, why: &str) -> Problem {
    bad(format!("{source} cannot be {:?}. {why}", text.chars().take(60).collect::<String>()))
}
