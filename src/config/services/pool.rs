//! The addresses that vipd may give to Services.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::config::keys::POOL;
use crate::config::values::Values;
use crate::config::{ConfigError, parse};

const MAX_POOLS: usize = 4096;

/// A range of addresses of one family. No two overlap, unless they are the same range for different namespaces.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pool {
    /// `None` serves every namespace that has no pool of its own.
    pub namespace: Option<String>,
    pub first: IpAddr,
    pub last: IpAddr,
    /// It was given as a CIDR, so it may cover a subnet's network and broadcast addresses.
    avoids_ends: bool,
}

impl Pool {
    /// `[NAMESPACE=]CIDR`, `[NAMESPACE=]FIRST-LAST` or `[NAMESPACE=]ADDRESS`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (namespace, run) = match text.split_once('=') {
            Some((namespace, run)) => (Some(parse::namespace(namespace)?), run),
            None => (None, text),
        };
        let layout =
            || "Write a CIDR such as 192.0.2.16/28, or a range, with no spaces, such as 192.0.2.20-192.0.2.29.";
        let address = |text: &str| text.parse::<IpAddr>().map_err(|_| layout());
        let (first, last, avoids_ends) = match run.split_once('-') {
            Some((first, last)) => (address(first)?, address(last)?, false),
            None if run.contains('/') => {
                let net: IpNet = run.parse().map_err(|_| layout())?;
                if net.addr() != net.network() {
                    return Err(format!("That lies inside {}. Write that, or a range as FIRST-LAST.", net.trunc()));
                }
                (net.network(), net.broadcast(), net.prefix_len() + 1 < net.max_prefix_len())
            }
            None => (address(run)?, address(run)?, false),
        };
        for end in [first, last] {
            if parse::unicast(&end.to_string())? != end {
                return Err("Write an IPv4 address in its own form, without ::ffff: in front.".into());
            }
        }
        match (first.is_ipv4() == last.is_ipv4(), first <= last) {
            (false, _) => Err("A range has one family. Give one pool for IPv4 and another for IPv6.".into()),
            (true, false) => Err(format!("The lower address comes first: {last}-{first}")),
            (true, true) => Ok(Self { namespace, first, last, avoids_ends }),
        }
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        (self.first..=self.last).contains(&address)
    }

    /// The addresses that are allocated automatically: first the ones above `after`, and then the rest.
    pub fn addresses(&self, after: Option<IpAddr>) -> impl Iterator<Item = IpAddr> + use<> {
        let (first, last, is_ipv4) = (number(self.first), number(self.last), self.first.is_ipv4());
        let start = after.filter(|after| self.contains(*after)).map_or(first, |after| number(after) + 1);
        let avoids_ends = self.avoids_ends;
        let is_end = move |number: u128| if is_ipv4 { matches!(number as u8, 0 | 255) } else { number as u64 == 0 };
        let numbers = (start..=last).chain(first..start).filter(move |number| !(avoids_ends && is_end(*number)));
        numbers.map(move |number| match is_ipv4 {
            true => Ipv4Addr::from_bits(number as u32).into(),
            false => Ipv6Addr::from_bits(number).into(),
        })
    }

    /// How many [`Pool::addresses`] yields, saturating.
    pub fn size(&self) -> u64 {
        let (first, last) = (number(self.first), number(self.last));
        let ends = match self.first {
            _ if !self.avoids_ends => 0,
            IpAddr::V4(_) => 2 * ((last - first) >> 8) + u128::from(first as u8 == 0) + u128::from(last as u8 == 255),
            IpAddr::V6(_) => ((last - first) >> 64) + u128::from(first as u64 == 0),
        };
        (last - first + 1 - ends).try_into().unwrap_or(u64::MAX)
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{}", self.first, self.last)
    }
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

pub fn all(values: &Values) -> Result<Vec<Pool>, ConfigError> {
    let (pools, spelling) = (values.list(&POOL, Pool::parse)?, values.spelling(&POOL));
    if pools.len() > MAX_POOLS {
        return Err(ConfigError::new(format!("{spelling} has {} entries", pools.len()))
            .note(format!("The most is {MAX_POOLS}. Write neighbouring addresses as one range.")));
    }
    let mut sorted: Vec<&Pool> = pools.iter().collect();
    sorted.sort_by_key(|pool| (pool.first, pool.last, &pool.namespace));
    for [lower, upper] in sorted.array_windows() {
        let is_shared = (lower.first, lower.last) == (upper.first, upper.last) && lower.namespace != upper.namespace;
        if lower.contains(upper.first) && !is_shared {
            return Err(ConfigError::new(format!("{spelling} has {lower} and {upper}, which overlap"))
                .note("Make them distinct. Namespaces may share a pool if each names the whole of it."));
        }
    }
    Ok(pools)
}
