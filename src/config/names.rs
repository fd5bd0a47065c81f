//! VIPs that are given as DNS names.

use std::net::{IpAddr, ToSocketAddrs};

use super::parse;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DnsFamily {
    /// IPv4 if the name has it.
    Any,
    Ipv4,
    Ipv6,
    Dual,
}

impl DnsFamily {
    pub(super) const CHOICES: [(&str, Self); 4] =
        [("any", Self::Any), ("ipv4", Self::Ipv4), ("ipv6", Self::Ipv6), ("dual", Self::Dual)];

    /// Takes the lowest address of each family, so that all nodes agree whatever order the answers came in.
    fn choose(self, answers: &[IpAddr]) -> Result<Vec<IpAddr>, &'static str> {
        let ipv4 = answers.iter().copied().filter(IpAddr::is_ipv4).min().ok_or("IPv4 address");
        let ipv6 = answers.iter().copied().filter(IpAddr::is_ipv6).min().ok_or("IPv6 address");
        Ok(match self {
            Self::Any => vec![ipv4.or(ipv6).or(Err("address"))?],
            Self::Ipv4 => vec![ipv4?],
            Self::Ipv6 => vec![ipv6?],
            Self::Dual => vec![ipv4?, ipv6?],
        })
    }
}

/// A DNS name, and its addresses at the last lookup.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub text: String,
    family: DnsFamily,
    pub addresses: Vec<IpAddr>,
}

impl Name {
    /// Whether the text is a DNS name. A mistyped address is not, as the resolver would read `192.0.2` as 192.0.0.2.
    pub fn is_one(text: &str) -> bool {
        let text = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| !label.is_empty() && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
        text.split('.').all(is_label)
            && text.rsplit('.').next().is_some_and(|last| last.starts_with(char::is_alphabetic))
    }

    /// A name that is not looked up.
    pub(super) fn known(text: &str, addresses: &[IpAddr]) -> Self {
        Self { text: text.to_owned(), family: DnsFamily::Any, addresses: addresses.to_vec() }
    }

    /// Blocks for as long as the resolver takes.
    pub(super) fn look_up(text: &str, family: DnsFamily) -> Result<Self, String> {
        let answers = (text, 0).to_socket_addrs().map_err(|error| {
            format!("It is not an IP address, and as a name it does not resolve ({error}). Give the address itself.")
        })?;
        let answers: Vec<IpAddr> = answers.map(|answer| answer.ip()).collect();
        let addresses =
            family.choose(&answers).map_err(|kind| format!("The name has no {kind}. Check --dns-family."))?;
        for address in &addresses {
            parse::unicast(&address.to_string()).map_err(|why| format!("The name stands for {address}. {why}"))?;
        }
        Ok(Self { text: text.to_owned(), family, addresses })
    }

    /// Looks the name up again, and says whether its addresses have changed. A failed lookup changes nothing.
    pub fn refresh(&mut self) -> bool {
        Self::look_up(&self.text, self.family).is_ok_and(|now| std::mem::replace(self, now.clone()) != now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_node_chooses_the_same_addresses_from_a_shuffled_answer() {
        let [high, six, low] = ["192.0.2.9", "2001:db8::1", "192.0.2.1"].map(|text| text.parse::<IpAddr>().unwrap());
        assert_eq!(DnsFamily::Any.choose(&[six, high, low]), Ok(vec![low]));
        assert_eq!(DnsFamily::Any.choose(&[six]), Ok(vec![six]));
        assert_eq!(DnsFamily::Ipv6.choose(&[high, six]), Ok(vec![six]));
        assert_eq!(DnsFamily::Dual.choose(&[high, six, low]), Ok(vec![low, six]));
        assert_eq!(DnsFamily::Dual.choose(&[high]), Err("IPv6 address"));
    }

    #[test]
    fn a_mistyped_address_is_not_looked_up() {
        assert!(["api", "api.example.com", "1.api.example.com."].into_iter().all(Name::is_one));
        assert!(
            !["192.0.2", "192.0.2.1O", "0x7f.1", "2001:db8:", "api..com", "api:6443"].into_iter().any(Name::is_one)
        );
    }
}
