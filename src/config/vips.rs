//! A group's VIPs, each with the prefix and the link that it was given: `203.0.113.2/29%eth1`.

use std::net::IpAddr;
use std::ops::Range;

use ipnet::IpNet;

use super::keys::{DNS_FAMILY, VIP};
use super::names::{DnsFamily, Name};
use super::values::Values;
use super::{ConfigError, parse};
use crate::election::{MAX_IPV6_VIPS, MAX_VIPS};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vip {
    pub address: IpAddr,
    /// `None` if it was given no prefix, or one that describes no subnet: a host prefix or /0.
    pub subnet: Option<IpNet>,
    /// It takes the place of `--interface`.
    pub link: Option<String>,
}

impl From<IpAddr> for Vip {
    fn from(address: IpAddr) -> Self {
        Self { address, subnet: None, link: None }
    }
}

/// The prefix lengths for addresses that come without one. A length of up to 32 is IPv4's, and a longer one IPv6's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PrefixLengths {
    pub ipv4: Option<u8>,
    pub ipv6: Option<u8>,
}

impl PrefixLengths {
    /// Those that describe no subnet are left out.
    pub fn new(lengths: &[u8]) -> Self {
        let among = |range: Range<u8>| lengths.iter().copied().rfind(|len| range.contains(len));
        Self { ipv4: among(1..32), ipv6: among(33..128) }
    }

    pub fn subnet_of(self, address: IpAddr) -> Option<IpNet> {
        Some(IpNet::new(address, if address.is_ipv4() { self.ipv4 } else { self.ipv6 }?).ok()?.trunc())
    }
}

/// Whether the address means something only on one link, so that a node may have it on several.
pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// One item as it was typed.
struct Item<'a> {
    host: &'a str,
    prefix_len: Option<&'a str>,
    link: Option<&'a str>,
}

impl<'a> Item<'a> {
    /// The link may also come before the prefix, as in RFC 4007: `fe80::1%eth1/64`.
    fn split(text: &'a str) -> Self {
        let cut = |text: &'a str, at| text.split_once(at).map_or((text, None), |(left, right)| (left, Some(right)));
        let (rest, link) = cut(text, '%');
        let (host, prefix_len) = cut(rest, '/');
        match link.map(|link| cut(link, '/')) {
            Some((link, prefix_len @ Some(_))) if host == rest => Self { host, prefix_len, link: Some(link) },
            _ => Self { host, prefix_len, link },
        }
    }

    /// For a name with an address of each family, a prefix length of up to 32 is IPv4's, and a longer one IPv6's.
    fn vips(&self, addresses: &[IpAddr]) -> Result<Vec<Vip>, String> {
        let longest = if addresses.iter().all(IpAddr::is_ipv4) && !Name::is_one(self.host) { 32 } else { 128 };
        let prefix_len = self.prefix_len.map(parse::number(0..=longest)).transpose();
        let prefix_len =
            prefix_len.map_err(|_| format!("A prefix length is from 0 to {longest}. It can be left out."))?;
        let link = self.link.map(parse::link).transpose()?;
        let vip = |&address: &IpAddr| {
            let applies = |len: &u8| *len > if address.is_ipv6() && Name::is_one(self.host) { 32 } else { 0 };
            let net = prefix_len.filter(applies).and_then(|len| IpNet::new(address, len).ok());
            let subnet = net.filter(|net| net.prefix_len() < net.max_prefix_len()).map(|net| net.trunc());
            Vip { address, subnet, link: link.clone() }
        };
        Ok(addresses.iter().map(vip).collect())
    }
}

/// The address of a VIP that is written as for `--vip`.
pub fn address_of(text: &str) -> Result<IpAddr, String> {
    let item = Item::split(text);
    let address = parse::unicast(item.host)?;
    item.vips(&[address]).map(|_| address)
}

/// The address or the DNS name, without its prefix and link.
pub fn host_of(text: &str) -> &str {
    Item::split(text).host
}

/// In the order of their addresses. A link-local address comes once for each of its links, in the order typed.
pub(super) fn build(values: &Values, interface: Option<&str>, names: &mut Vec<Name>) -> Result<Vec<Vip>, ConfigError> {
    let has_name = values.list(&VIP, |text| Ok(Name::is_one(host_of(text))))?.contains(&true);
    let family = if has_name { values.get(&DNS_FAMILY, parse::choice(&DnsFamily::CHOICES))? } else { DnsFamily::Any };
    let items = values.list(&VIP, |text| {
        let item = Item::split(text);
        match Name::is_one(item.host).then(|| Name::look_up(item.host, family)).transpose()? {
            Some(name) => Ok((item.vips(&name.addresses)?, Some(name))),
            None => Ok((item.vips(&[parse::unicast(item.host)?])?, None)),
        }
    })?;
    let (typed, looked_up): (Vec<_>, Vec<_>) = items.into_iter().unzip();
    names.extend(looked_up.into_iter().flatten());
    let vips = merge_repeats(typed.concat(), interface).map_err(|address| {
        ConfigError::new(format!("{} puts {address} on two links", values.spelling(&VIP)))
            .note("Keep one of them. Only an IPv6 link-local address can be a VIP on several links.")
    })?;
    let ipv6 = vips.iter().filter(|vip| vip.address.is_ipv6()).count();
    match vips.len() {
        0 => Err(ConfigError::new("no VIP is given")
            .note("Name the address to keep: --vip 192.0.2.10, VIPD_VIP, or `vip:` in the file of --config.")),
        1..=MAX_VIPS if ipv6 > MAX_IPV6_VIPS => {
            Err(ConfigError::new(format!("{} has {ipv6} IPv6 addresses", values.spelling(&VIP)))
                .note(format!("A group has at most {MAX_IPV6_VIPS}, as the kernel is slow to refresh more.")))
        }
        1..=MAX_VIPS => Ok(vips),
        count => Err(ConfigError::new(format!("{} has {count} addresses", values.spelling(&VIP)))
            .note(format!("A group has at most {MAX_VIPS}. Split them into several `groups:` in a file."))),
    }
}

/// Of two prefixes for one VIP, the longer is kept. The error is an address that was given two links.
fn merge_repeats(mut typed: Vec<Vip>, interface: Option<&str>) -> Result<Vec<Vip>, IpAddr> {
    typed.sort_by_key(|vip| vip.address);
    let mut vips: Vec<Vip> = Vec::new();
    for vip in typed {
        let default = interface.filter(|_| is_link_local(vip.address));
        let is_elsewhere = |other: &Vip| {
            let links = vip.link.as_deref().or(default).zip(other.link.as_deref().or(default));
            links.is_some_and(|(one, another)| one != another)
        };
        let first = vips.partition_point(|other| other.address < vip.address);
        let is_repeated = first < vips.len();
        match vips[first..].iter_mut().find(|other| !is_elsewhere(other)) {
            Some(same) => (same.subnet, same.link) = (same.subnet.max(vip.subnet), same.link.take().or(vip.link)),
            None if is_repeated && !is_link_local(vip.address) => return Err(vip.address),
            None => vips.push(vip),
        }
    }
    Ok(vips)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::load_with;

    fn read(flags: &str) -> Result<String, String> {
        let settings = load_with(flags, &[]).map_err(|error| error.to_string())?.settings;
        let show = |Vip { address, subnet, link }: &Vip| {
            let subnet = subnet.map(|subnet| format!(" in {subnet}")).unwrap_or_default();
            format!("{address}{subnet}{}", link.as_ref().map(|link| format!(" on {link}")).unwrap_or_default())
        };
        Ok(Vec::from_iter(settings.groups[0].vips.iter().map(show)).join(", "))
    }

    #[test]
    fn each_vip_may_have_a_prefix_and_a_link() {
        for (flags, expected) in [
            ("--vip 203.0.113.2/29%eth1", "203.0.113.2 in 203.0.113.0/29 on eth1"),
            ("VIPD_VIP=fe80::1%eth1/64,192.0.2.9%eth0.7", "192.0.2.9 on eth0.7, fe80::1 in fe80::/64 on eth1"),
            ("--vip 192.0.2.9/32 192.0.2.8/0 2001:db8::9/128", "192.0.2.8, 192.0.2.9, 2001:db8::9"),
            ("--vip 192.0.2.9/24 192.0.2.9%eth1 192.0.2.9/25", "192.0.2.9 in 192.0.2.0/25 on eth1"),
            ("--vip fe80::1%wan fe80::1%lan fe80::1%wan", "fe80::1 on wan, fe80::1 on lan"),
            ("--vip fe80::1 fe80::1%lan --interface wan", "fe80::1, fe80::1 on lan"),
            ("--vip 192.0.2.9%a-long-alternative-name", "192.0.2.9 on a-long-alternative-name"),
        ] {
            assert_eq!(read(flags).as_deref(), Ok(expected), "{flags}");
        }
    }

    #[test]
    fn a_wrong_prefix_or_link_is_named() {
        for (flags, expected) in [
            ("--vip 192.0.2.9/33%eth1", "from 0 to 32"),
            ("--vip 2001:db8::9%eth1/129", "from 0 to 128"),
            ("--vip 192.0.2.9/%eth1", "prefix length"),
            ("--vip 192.0.2.9/24%", "Name a link"),
            ("--vip %eth1", "Write an IP address"),
            ("--vip 192.0.2.9%eth0 192.0.2.9%eth1", "on two links"),
        ] {
            assert!(read(flags).is_err_and(|error| error.contains(expected)), "{flags}: {:?}", read(flags));
        }
    }
}
