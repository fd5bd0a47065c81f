//! A group whose VIPs are leased by DHCP.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::keys::{DHCP, DHCP_FAMILY, DHCP_REQUEST, VIP};
use super::values::Values;
use super::{ConfigError, Group, Name, Seed, Settings, Store, Vip, parse};
use crate::base::Family;

/// DHCPv6 has room for no longer an identifier.
const MAX_NAME_LEN: usize = 120;
const MAX_LABEL_LEN: usize = 63;

const FAMILIES: [(&str, &[Family]); 3] = [("ipv4", &[Family::V4]), ("ipv6", &[Family::V6]), ("dual", &Family::BOTH)];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dhcp {
    /// It also identifies the lease to the server.
    pub host_name: String,
    /// The group runs while it has a lease in the first.
    pub families: &'static [Family],
    /// Addresses and DNS names.
    pub requested: Vec<String>,
}

pub(super) fn build(values: &Values) -> Result<Option<Dhcp>, ConfigError> {
    let name = |text: &str| match parse::boolean(text) {
        Ok(_) => Err("Write a host name such as api. The setting is not a switch.".into()),
        Err(_) => host_name(text),
    };
    let Some(host_name) = values.optional(&DHCP, name)? else { return Ok(None) };
    if values.is_set(&VIP) {
        let [vip, dhcp] = [&VIP, &DHCP].map(|key| values.spelling(key));
        return Err(ConfigError::new(format!("{vip} and {dhcp} are both given"))
            .note("A group's VIPs are either fixed or leased. To ask the server for an address, use --dhcp-request."));
    }
    let families = values.get(&DHCP_FAMILY, parse::choice(&FAMILIES))?;
    let requested = values.list(&DHCP_REQUEST, |text| match Name::is_one(text) {
        true => Ok(text.to_owned()),
        false => match parse::unicast(text)? {
            address if families.contains(&Family::of(address)) => Ok(address.to_string()),
            address => Err(format!("No {} address is leased. See --dhcp-family.", Family::of(address))),
        },
    })?;
    Ok(Some(Dhcp { host_name, families, requested }))
}

impl Dhcp {
    /// They stand in for the VIPs while the group's other settings are checked.
    pub(super) fn placeholders(&self) -> Vec<Vip> {
        let unspecified = |family: &Family| match family {
            Family::V4 => IpAddr::from(Ipv4Addr::UNSPECIFIED),
            Family::V6 => IpAddr::from(Ipv6Addr::UNSPECIFIED),
        };
        self.families.iter().map(unspecified).map(Vip::from).collect()
    }

    /// The names that will stand for these VIPs.
    pub(super) fn names(&self, vips: &[IpAddr]) -> Vec<Name> {
        self.requested.iter().chain([&self.host_name]).map(|name| Name::known(name, vips)).collect()
    }
}

/// Refuses what cannot go with DHCP, and removes the placeholders.
pub(super) fn finish(values: &Values, group: Group) -> Result<Group, ConfigError> {
    if group.routed.is_some() || group.openstack.is_some() {
        let spelling = values.spelling(&DHCP);
        return Err(ConfigError::new(format!("{spelling} cannot be used with BGP, a routing table or OpenStack"))
            .note("A lease is for an address on the link that ARP or NDP announces. Give a fixed one with --vip."));
    }
    Ok(group.with_addresses(&[]))
}

impl Group {
    /// The addresses must be in order.
    pub fn with_addresses(&self, addresses: &[IpAddr]) -> Self {
        let mut group = self.clone();
        group.vips = addresses.iter().copied().map(Vip::from).collect();
        group.election.vips = addresses.to_vec();
        if let (Some(Store::Kubernetes { node_label: Some(label), .. }), [lead, ..]) = (&mut group.store, addresses) {
            *label = *lead;
        }
        group
    }
}

impl Settings {
    /// Adds an ordinary group for each of [`Self::dhcp_groups`] that has a lease. It reads no file, so that an address
    /// goes when its lease does, whatever has become of the file.
    pub fn with_leases(&self, leased: impl Fn(&Dhcp, Family) -> Option<IpAddr>) -> Self {
        let mut settings = self.clone();
        let is_alone = self.groups.len() + self.dhcp_groups.len() == 1;
        for (group, dhcp) in self.dhcp_groups.iter().filter_map(|group| Some((group, group.dhcp.as_ref()?))) {
            let is_free = |address: &IpAddr| !settings.groups.iter().any(|other| other.has_vip(*address));
            let addresses = Vec::from_iter(dhcp.families.iter().map_while(|it| leased(dhcp, *it).filter(is_free)));
            if addresses.is_empty() {
                continue;
            }
            settings.groups.push(group.with_addresses(&addresses));
            settings.services.iter_mut().for_each(|services| services.reserved.extend(&addresses));
            if let Some(proxy) = settings.local_proxy.as_mut().filter(|it| is_alone && it.access.control_plane) {
                let port = proxy.access.port;
                proxy.seeds.extend(addresses.iter().map(|vip| Seed { host: vip.to_string(), port }));
            }
        }
        settings
    }
}

/// A name that a DHCP server can put in DNS. A final dot is dropped.
pub fn host_name(text: &str) -> Result<String, String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| label.len() <= MAX_LABEL_LEN && !label.starts_with('-') && !label.ends_with('-');
    match Name::is_one(text) && name.len() <= MAX_NAME_LEN && name.split('.').all(is_label) {
        true => Ok(name.to_owned()),
        false => Err(format!(
            "Write a host name such as api or api.example.com: letters, digits and inner hyphens, \
             at most {MAX_LABEL_LEN} between dots and {MAX_NAME_LEN} in all."
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::{assert_refused, load_with};

    #[test]
    fn a_group_runs_while_it_has_a_lease_in_its_first_family() {
        let loaded = load_with("--dhcp api.example.com. --dhcp-family dual --services", &[]).unwrap();
        assert_eq!((loaded.settings.groups.len(), loaded.warnings.len()), (0, 0));
        let [four, six] = ["192.0.2.150", "2001:db8::150"].map(|text| text.parse::<IpAddr>().unwrap());
        for (leased, vips) in [(vec![six], vec![]), (vec![four], vec![four]), (vec![six, four], vec![four, six])] {
            let find = |_: &Dhcp, family| leased.iter().copied().find(|address| Family::of(*address) == family);
            let settings = loaded.settings.with_leases(find);
            assert_eq!(Vec::from_iter(settings.groups.iter().flat_map(|group| group.election.vips.clone())), vips);
            assert!(settings.groups.iter().all(|group| group.name == "api.example.com"));
            assert_eq!(Vec::from_iter(settings.services.unwrap().reserved), vips);
        }
    }

    #[test]
    fn no_address_goes_to_two_groups() {
        let file = b"groups: [{dhcp: one}, {dhcp: two}, {vip: 192.0.2.9}]";
        let settings = load_with("--config DIR/vipd.yaml", &[("vipd.yaml", file)]).unwrap().settings;
        let count = |last| settings.with_leases(|_, _| Some([192, 0, 2, last].into())).groups.len();
        assert_eq!([count(9), count(150)], [1, 2]);
    }

    #[test]
    fn mistakes_are_named() {
        let file = b"groups: [{dhcp: api, name: one}, {dhcp: API, name: two}]";
        for (flags, words) in [
            ("--dhcp 192.0.2.10", "Write a host name"),
            ("--dhcp api_1", "Write a host name"),
            ("VIPD_DHCP=true", "Write a host name"),
            ("--dhcp api --vip 192.0.2.10", "--dhcp-request"),
            ("--dhcp api --dhcp-request 2001:db8::1", "--dhcp-family"),
            ("--dhcp api --dhcp-family ipv6 --peers 192.0.2.1", "IPv6"),
            ("--dhcp api --route-table 198", "routing table"),
            ("--config DIR/vipd.yaml", "both have the DHCP host name api"),
        ] {
            assert_refused(load_with(flags, &[("vipd.yaml", file)]), words);
        }
    }
}
