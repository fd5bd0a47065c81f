//! A run of addresses in a pool.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::IpNet;

use crate::base::Family;
use crate::config::parse;

const LAYOUT: &str = "Write a CIDR such as 192.0.2.16/28, or a range, with no spaces, such as 192.0.2.20-192.0.2.29.";

/// Consecutive addresses of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Range {
    pub first: IpAddr,
    pub last: IpAddr,
    /// What may be a subnet's own is given out only on request: an IPv4 address that ends in .0 or .255, and the first
    /// address of an IPv6 /64.
    pub(super) avoids_ends: bool,
}

impl Range {
    /// `CIDR`, `FIRST-LAST` or `ADDRESS`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let address = |text: &str| text.trim().parse::<IpAddr>().map_err(|_| LAYOUT);
        match text.split_once('-') {
            Some((first, last)) => Self::between(address(first)?, address(last)?),
            None if text.contains('/') => match text.parse::<IpNet>().map_err(|_| LAYOUT)? {
                net if net.addr() == net.network() => Self::of_subnet(net),
                net => Err(format!("That lies inside {}. Write that, or a range as FIRST-LAST.", net.trunc())),
            },
            None => Self::between(address(text)?, address(text)?),
        }
    }

    pub(super) fn of_subnet(net: IpNet) -> Result<Self, String> {
        let avoids_ends = net.prefix_len() + 1 < net.max_prefix_len();
        Ok(Self { avoids_ends, ..Self::between(net.network(), net.broadcast())? })
    }

    pub(super) fn between(first: IpAddr, last: IpAddr) -> Result<Self, String> {
        for end in [first, last] {
            if parse::unicast(&end.to_string())? != end {
                return Err("Write an IPv4 address in its own form, without ::ffff: in front.".into());
            }
        }
        match (first.is_ipv4() == last.is_ipv4(), first <= last) {
            (false, _) => Err("A range has one family. Give one for IPv4 and another for IPv6.".into()),
            (true, false) => Err(format!("The lower address comes first: {last}-{first}")),
            (true, true) => Ok(Self { first, last, avoids_ends: false }),
        }
    }

    pub fn family(&self) -> Family {
        Family::of(self.first)
    }

    pub fn bounds(&self) -> RangeInclusive<IpAddr> {
        self.first..=self.last
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.bounds().contains(&address)
    }

    /// The addresses that are given out unasked, of those whose [`number`] is `within`.
    pub(super) fn addresses(&self, within: RangeInclusive<u128>) -> impl DoubleEndedIterator<Item = IpAddr> + use<> {
        let (is_ipv4, avoids_ends) = (self.first.is_ipv4(), self.avoids_ends);
        let is_end = move |number: u128| if is_ipv4 { matches!(number as u8, 0 | 255) } else { number as u64 == 0 };
        let numbers = number(self.first).max(*within.start())..=number(self.last).min(*within.end());
        numbers.filter(move |number| !(avoids_ends && is_end(*number))).map(move |number| match is_ipv4 {
            true => Ipv4Addr::from_bits(number as u32).into(),
            false => Ipv6Addr::from_bits(number).into(),
        })
    }

    /// How many addresses are given out unasked, saturating.
    pub fn size(&self) -> u64 {
        // A range never has the lowest or the highest address of its family.
        let (first, last) = (number(self.first), number(self.last));
        let ends = match self.family() {
            _ if !self.avoids_ends => 0,
            Family::V4 => ((last >> 8) - ((first - 1) >> 8)) + (((last + 1) >> 8) - (first >> 8)),
            Family::V6 => (last >> 64) - ((first - 1) >> 64),
        };
        (last - first + 1 - ends).try_into().unwrap_or(u64::MAX)
    }
}

impl fmt::Display for Range {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{}", self.first, self.last)
    }
}

pub(super) fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}
