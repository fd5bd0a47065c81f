//! Reads VRRP advertisements (RFC 3768 and RFC 9568), only to name a router that has one of vipd's addresses.

use std::net::IpAddr;

use super::Reader;
use crate::base::Mac;

/// VRRP's number in the IP header.
pub const PROTOCOL: u8 = 112;
const ADVERTISEMENT: u8 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advertisement {
    pub router: IpAddr,
    pub mac: Mac,
    pub virtual_router: u8,
    pub addresses: Vec<IpAddr>,
}

/// Takes an Ethernet frame. A master that is resigning, with priority 0, counts as none.
pub fn parse(frame: &[u8]) -> Option<Advertisement> {
    let mut reader = Reader(frame.get(6..)?);
    let mac = Mac(reader.array()?);
    let is_ipv6 = i32::from(reader.u16()?) == libc::ETH_P_IPV6;
    let header_len = if is_ipv6 { 40 } else { usize::from(reader.0.first()? & 0x0f) * 4 };
    let header = reader.bytes(header_len)?;
    let (protocol, source) = if is_ipv6 { (6, 8) } else { (9, 12) };
    let [kind, virtual_router, priority, count, ..] = reader.array::<8>()?;
    if *header.get(protocol)? != PROTOCOL || kind & 0x0f != ADVERTISEMENT || priority == 0 {
        return None;
    }
    let router = address(&mut Reader(header.get(source..)?), is_ipv6)?;
    let addresses = (0..count).map(|_| address(&mut reader, is_ipv6)).collect::<Option<_>>()?;
    Some(Advertisement { router, mac, virtual_router, addresses })
}

fn address(reader: &mut Reader<'_>, is_ipv6: bool) -> Option<IpAddr> {
    if is_ipv6 { reader.array::<16>().map(IpAddr::from) } else { reader.array::<4>().map(IpAddr::from) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_advertisement_is_read_whole_or_not_at_all() {
        let ethernet = [1, 0, 0x5e, 0, 0, 18, 2, 0, 0, 0, 0, 7, 8, 0];
        let ip = [0x45, 0, 0, 32, 0, 0, 0, 0, 255, PROTOCOL, 0, 0, 192, 0, 2, 7, 224, 0, 0, 18];
        let frame = [&ethernet[..], &ip, &[0x31, 51, 100, 1, 0, 100, 0, 0, 192, 0, 2, 100]].concat();
        let (router, addresses) = ([192, 0, 2, 7].into(), vec![[192, 0, 2, 100].into()]);
        let expected = Advertisement { router, mac: Mac([2, 0, 0, 0, 0, 7]), virtual_router: 51, addresses };
        assert_eq!(parse(&frame), Some(expected));
        assert!((0..frame.len()).all(|len| parse(&frame[..len]).is_none()));
    }
}
