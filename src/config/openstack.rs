//! A group's settings for OpenStack. The credentials are not read here: they may come later, and change.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::ConfigError;
use super::keys::*;
use super::parse::{self, DAY};
use super::values::Values;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpenStack {
    pub access: CloudAccess,
    pub floating_ip: Option<FloatingSource>,
    /// The name or ID of the group that gets the rule for peer UDP.
    pub security_group: Option<String>,
    pub interval: Duration,
}

/// Where the credentials are. By default they are looked for in the usual places.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CloudAccess {
    pub credentials: Option<PathBuf>,
    pub cloud: Option<String>,
    pub ca_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FloatingSource {
    /// A floating IP that the project already has.
    Address(IpAddr),
    /// The name or ID of an external network to allocate one from.
    Network(String),
}

pub(super) fn build(values: &Values, vips: &[IpAddr], is_routed: bool) -> Result<Option<OpenStack>, ConfigError> {
    if !values.switch(&OPENSTACK)? {
        return Ok(None);
    }
    if is_routed {
        return Err(ConfigError::new(format!("{} is for a VIP on the nodes' own subnet", values.spelling(&OPENSTACK)))
            .note("It does not go with BGP or a routing table. Add such a VIP's pairs with `openstack port set`."));
    }
    let text = |text: &str| Ok(text.to_owned());
    let floating_ip = values.optional(&OPENSTACK_FLOATING_IP, |text| match text.parse() {
        _ if !vips.iter().any(IpAddr::is_ipv4) => Err("A floating IP leads to an IPv4 VIP, and there is none.".into()),
        Ok(address @ IpAddr::V4(_)) => Ok(FloatingSource::Address(address)),
        Ok(IpAddr::V6(_)) => Err("Floating IPs are IPv4. Give one, or the name of an external network.".into()),
        Err(_) => Ok(FloatingSource::Network(text.to_owned())),
    })?;
    Ok(Some(OpenStack {
        access: CloudAccess {
            credentials: values.optional(&OPENSTACK_CREDENTIALS, parse::path)?,
            cloud: values.optional(&OPENSTACK_CLOUD, text)?,
            ca_file: values.optional(&OPENSTACK_CA_FILE, parse::path)?,
        },
        floating_ip,
        security_group: values.optional(&OPENSTACK_SECURITY_GROUP, text)?,
        interval: values.get(&OPENSTACK_INTERVAL, parse::duration(Duration::from_secs(1)..=DAY))?,
    }))
}
