//! Turns one item of text into a value. An error is a sentence or two that give the cause and the fix.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use humantime::format_duration;
use hyper::Uri;
use ipnet::IpNet;

use super::{LeaseName, ObjectName, read};
use crate::base::Mac;

pub const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// humantime panics if the parts add up to exactly 2^64 seconds, which cannot be written in so few digits.
const MAX_DURATION_DIGITS: usize = 15;

pub fn boolean(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("Write true or false.".into()),
    }
}

pub fn number<T: FromStr + PartialOrd + Display>(range: RangeInclusive<T>) -> impl Fn(&str) -> Result<T, String> {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("Write a whole number from {} to {}.", range.start(), range.end()))
    }
}

pub fn port(text: &str) -> Result<u16, String> {
    number(1..=u16::MAX)(text)
}

pub fn duration(range: RangeInclusive<Duration>) -> impl Fn(&str) -> Result<Duration, String> {
    move |text| {
        let out_of_range =
            || format!("Choose from {} to {}.", format_duration(*range.start()), format_duration(*range.end()));
        if text.bytes().filter(u8::is_ascii_digit).count() > MAX_DURATION_DIGITS {
            return Err(format!("It has more than {MAX_DURATION_DIGITS} digits. {}", out_of_range()));
        }
        match humantime::parse_duration(text) {
            Ok(duration) if range.contains(&duration) => Ok(duration),
            Ok(_) => Err(out_of_range()),
            Err(_) if text.parse::<u32>().is_ok() => Err(format!("It needs a unit, such as {text}ms or {text}s.")),
            Err(_) => Err("Write a number and a unit, such as 100ms, 15s or 2m.".into()),
        }
    }
}

/// A duration in whole seconds. The range is in seconds too.
pub fn whole_seconds(range: RangeInclusive<u64>) -> impl Fn(&str) -> Result<Duration, String> {
    let duration = duration(Duration::from_secs(*range.start())..=Duration::from_secs(*range.end()));
    move |text| match duration(text)? {
        duration if duration.subsec_nanos() == 0 => Ok(duration),
        _ => Err("Write it in whole seconds, such as 15s.".into()),
    }
}

pub fn choice<T: Copy>(choices: &[(&str, T)]) -> impl Fn(&str) -> Result<T, String> {
    move |text| {
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, value)| *value);
        chosen.ok_or_else(|| format!("Choose one of: {}.", choices.iter().map(|c| c.0).collect::<Vec<_>>().join(", ")))
    }
}

/// An address that one host can have.
pub fn unicast(text: &str) -> Result<IpAddr, String> {
    let address = text.parse::<IpAddr>().map(|address| address.to_canonical()).map_err(|_| {
        let hint = if text.parse::<SocketAddr>().is_ok() { ", without a port" } else { "" };
        format!("Write an IP address such as 192.0.2.10 or 2001:db8::10{hint}.")
    })?;
    let kind = match address {
        _ if address.is_unspecified() => "the unspecified",
        _ if address.is_loopback() => "a loopback",
        _ if address.is_multicast() => "a multicast",
        IpAddr::V4(Ipv4Addr::BROADCAST) => "the broadcast",
        _ => return Ok(address),
    };
    Err(format!("That is {kind} address. Use one that other hosts can reach a node at."))
}

/// A link's name, or one of its alternative names, which may be longer.
/// An address alone stands for one host.
pub fn network(text: &str) -> Result<IpNet, String> {
    let network = text.parse::<IpNet>().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
    network.map(|it| it.trunc()).ok_or_else(|| "Write a network such as 192.0.2.0/24 or 2001:db8::/64.".into())
}

pub fn link(text: &str) -> Result<String, String> {
    if text.is_empty() { Err("Name a link, such as eth1.".into()) } else { word(127)(text) }
}

pub fn mac(text: &str) -> Result<Mac, String> {
    let digits: Option<Vec<u32>> = text.chars().filter(|c| !":-.".contains(*c)).map(|c| c.to_digit(16)).collect();
    match digits {
        Some(digits) if digits.len() == 12 => {
            Ok(Mac(std::array::from_fn(|byte| (digits[2 * byte] * 16 + digits[2 * byte + 1]) as u8)))
        }
        _ => Err("Write a MAC address such as 02:00:5e:10:00:01.".into()),
    }
}

/// `:2112` and `2112` mean every address of both families.
pub fn listener(text: &str) -> Result<SocketAddr, String> {
    let (host, number) = text.rsplit_once(':').unwrap_or(("", text));
    let address = match (host, port(number)) {
        ("", Ok(port)) => Some((Ipv6Addr::UNSPECIFIED, port).into()),
        ("localhost", Ok(port)) => Some((Ipv4Addr::LOCALHOST, port).into()),
        (_, Ok(_)) => text.parse().ok(),
        (_, Err(_)) => None,
    };
    address.ok_or_else(|| "Write a port with or without an IP address: :2112, 127.0.0.1:2112 or [::1]:2112.".into())
}

/// Text of at most `longest` bytes with no spaces or control characters.
pub fn word(longest: usize) -> impl Fn(&str) -> Result<String, String> {
    move |text| match text.chars().any(|letter| letter.is_whitespace() || letter.is_control()) {
        true => Err("Write it without spaces or control characters.".into()),
        false if text.len() > longest => Err(format!("It has {} bytes, and the most is {longest}.", text.len())),
        false => Ok(text.to_owned()),
    }
}

pub fn path(text: &str) -> Result<PathBuf, String> {
    Ok(text.into())
}

pub fn readable_file(text: &str) -> Result<PathBuf, String> {
    read::readable(text.as_ref()).map(|()| text.into())
}

/// A URL with one of these schemes, a host, and no login.
pub fn url(text: &str, schemes: &[&str], example: &str) -> Result<Uri, String> {
    let invalid = || format!("Write a URL such as {example}, with an IPv6 address in brackets.");
    let url: Uri = text.parse().map_err(|_| invalid())?;
    let (Some(scheme), Some(authority)) = (url.scheme_str(), url.authority()) else { return Err(invalid()) };
    if authority.as_str().contains('@') {
        return Err("A URL shows in logs and in status, so it cannot hold a user or a password.".into());
    }
    let port_is_valid = authority.as_str() == authority.host() || authority.port_u16().is_some_and(|port| port != 0);
    if schemes.contains(&scheme) && !authority.host().is_empty() && port_is_valid { Ok(url) } else { Err(invalid()) }
}

/// Puts `scheme://` in front of a URL that has no scheme.
pub fn with_scheme(text: &str, scheme: &str) -> String {
    if text.contains("://") { text.to_owned() } else { format!("{scheme}://{text}") }
}

fn is_label(label: &str) -> bool {
    label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        && !(label.is_empty() || label.starts_with('-') || label.ends_with('-'))
}

pub fn namespace(text: &str) -> Result<String, String> {
    match is_label(text) && text.len() <= 63 {
        true => Ok(text.to_owned()),
        false => Err("A namespace has up to 63 lower-case letters, digits and inner dashes.".into()),
    }
}

pub fn lease(text: &str) -> Result<LeaseName, String> {
    object_name("kube-system/plndr-cp-lock")(text)
}

pub fn object_name(example: &str) -> impl Fn(&str) -> Result<ObjectName, String> {
    move |text| {
        let (namespace, name) = text.split_once('/').ok_or(format!("Write NAMESPACE/NAME, such as {example}."))?;
        if self::namespace(namespace).is_ok() && name.split('.').all(is_label) && name.len() <= 253 {
            Ok(ObjectName { namespace: namespace.to_owned(), name: name.to_owned() })
        } else {
            Err(format!("Kubernetes takes lower-case letters, digits and inner dashes: {example}."))
        }
    }
}
