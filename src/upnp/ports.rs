//! Opens and closes one port: by a port mapping in IPv4, and by a pinhole in IPv6.

use super::{Error, Gateway};

const NO_SUCH_ENTRY: u16 = 714;
const ONLY_PERMANENT_LEASES: u16 = 725;
const MAX_PINHOLE_SECONDS: u32 = 86_400;
/// It begins the description of vipd's mappings.
const MARK: &str = "vipd";
/// miniupnpd keeps no more.
const MAX_DESCRIPTION_LEN: usize = 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp = 6,
    Udp = 17,
}

/// A port, which has the same number on the gateway and on the address.
#[derive(Clone, Copy)]
pub struct Mapping<'a> {
    pub transport: Transport,
    pub port: u16,
    /// `NAMESPACE/NAME`.
    pub service: &'a str,
}

/// What the gateway has for a port.
#[derive(Debug)]
enum Entry {
    Missing,
    Own,
    /// Something else has mapped it to the same place. It works, and stays that one's to change.
    Equivalent,
    Foreign(Error),
}

impl Gateway {
    /// Opens the port or renews it. A lease of 0 is as long as the gateway allows.
    pub async fn open(&self, mapping: Mapping<'_>, lease_seconds: u32) -> Result<(), Error> {
        if self.dialler.source.is_ipv6() {
            let seconds = if lease_seconds == 0 { u32::MAX } else { lease_seconds };
            return self.add_pinhole(mapping, seconds.min(MAX_PINHOLE_SECONDS)).await.map(drop);
        }
        // Some gateways replace another host's mapping if they are asked to.
        match self.entry(mapping).await? {
            Entry::Equivalent => Ok(()),
            Entry::Foreign(error) => Err(error),
            Entry::Missing | Entry::Own => match self.add_mapping(mapping, lease_seconds).await {
                Err(Error::Refused { code: ONLY_PERMANENT_LEASES, .. }) => self.add_mapping(mapping, 0).await,
                outcome => outcome,
            },
        }
    }

    /// Returns false if the gateway has no such mapping of vipd's.
    pub async fn close(&self, mapping: Mapping<'_>) -> Result<bool, Error> {
        if self.dialler.source.is_ipv6() {
            // Only adding a pinhole tells its ID. One that was remembered may be another's since the gateway restarted.
            let id = self.add_pinhole(mapping, 1).await?;
            self.call("DeletePinhole", &[("UniqueID", id.to_string())]).await?;
        } else if let Entry::Own = self.entry(mapping).await? {
            self.call("DeletePortMapping", &mapping.key()).await?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    async fn entry(&self, mapping: Mapping<'_>) -> Result<Entry, Error> {
        let mut fields = match self.call("GetSpecificPortMappingEntry", &mapping.key()).await {
            Err(Error::Refused { code: NO_SUCH_ENTRY, .. }) => return Ok(Entry::Missing),
            answer => answer?,
        };
        let names = ["NewInternalClient", "NewInternalPort", "NewPortMappingDescription"];
        let [client, port, description] = names.map(|name| fields.remove(name).unwrap_or_default());
        // kube-vip's description is the Service's name. Some gateways keep none.
        let is_kube_vips = mapping.service.rsplit('/').next() == Some(&description);
        let is_own = description.starts_with(MARK) || is_kube_vips || description.is_empty();
        Ok(match client.parse() == Ok(self.dialler.source) && port.parse() == Ok(mapping.port) {
            true if is_own => Entry::Own,
            true => Entry::Equivalent,
            false if client.is_empty() => Entry::Missing,
            false => Entry::Foreign(Error::Taken { client, port, description }),
        })
    }

    async fn add_mapping(&self, mapping: Mapping<'_>, lease_seconds: u32) -> Result<(), Error> {
        let description = format!("{MARK} {}", mapping.service).chars().take(MAX_DESCRIPTION_LEN).collect();
        let target = [
            ("NewInternalPort", mapping.port.to_string()),
            ("NewInternalClient", self.dialler.source.to_string()),
            ("NewEnabled", "1".into()),
            ("NewPortMappingDescription", description),
            ("NewLeaseDuration", lease_seconds.to_string()),
        ];
        self.call("AddPortMapping", &[&mapping.key()[..], &target].concat()).await.map(drop)
    }

    /// For a pinhole that it has, the gateway changes the lease and returns the same ID.
    async fn add_pinhole(&self, mapping: Mapping<'_>, lease_seconds: u32) -> Result<u16, Error> {
        let arguments = [
            ("RemoteHost", String::new()),
            ("RemotePort", "0".into()),
            ("InternalClient", self.dialler.source.to_string()),
            ("InternalPort", mapping.port.to_string()),
            ("Protocol", (mapping.transport as u8).to_string()),
            ("LeaseTime", lease_seconds.to_string()),
        ];
        let id = self.call("AddPinhole", &arguments).await?.get("UniqueID").and_then(|id| id.parse().ok());
        id.ok_or_else(|| self.dialler.bad_answer("gave the pinhole no ID".into()))
    }
}

impl Mapping<'_> {
    fn key(self) -> [(&'static str, String); 3] {
        let protocol = if self.transport == Transport::Tcp { "TCP" } else { "UDP" };
        [("NewRemoteHost", String::new()), ("NewExternalPort", self.port.to_string()), ("NewProtocol", protocol.into())]
    }
}
