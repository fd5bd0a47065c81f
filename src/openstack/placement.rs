//! Finds where each VIP belongs in the cloud: its subnet, and the ports of the nodes that may hold it.

use std::net::IpAddr;

use super::cloud::{Cloud, is_uuid};
use super::error::Error;
use super::resources::{Network, Port, Server, Subnet};
use crate::config::{ConfigError, quoted};
use crate::http::dial::excerpt;
use crate::net::{self, Location};

/// Whose ports get the pairs.
#[derive(Clone, Debug)]
pub enum Members {
    /// This node, whose ports have the MACs of the VIPs' links.
    ThisNode(net::Settings),
    /// Each is a name or an ID. With only a network, the VIPs are reserved and nothing else is done.
    Named { ports: Vec<String>, servers: Vec<String>, network: Option<String> },
}

/// A VIP's subnet, and the ports that may hold it.
pub struct Placement {
    pub vip: IpAddr,
    pub subnet: Subnet,
    pub members: Vec<Port>,
    /// This node is the member, and has the VIP now.
    pub held_here: bool,
}

impl Members {
    pub async fn placements(&self, cloud: &mut Cloud, vips: &[IpAddr]) -> Result<Vec<Placement>, Error> {
        match self {
            Self::ThisNode(settings) => of_this_node(cloud, settings).await,
            Self::Named { ports, servers, network } => of_named(cloud, vips, ports, servers, network.as_deref()).await,
        }
    }
}

async fn of_this_node(cloud: &mut Cloud, settings: &net::Settings) -> Result<Vec<Placement>, Error> {
    let mut places = Vec::new();
    for location in net::locate(settings).map_err(|why| ConfigError::new(why).note(ELSEWHERE))? {
        let port = own_port(cloud, &location).await?;
        let subnets = cloud.list(&[("network_id", &port.network_id)]).await?;
        let subnet = subnet_of(location.vip, &subnets)?;
        places.push(Placement { vip: location.vip, subnet, members: vec![port], held_here: location.held });
    }
    Ok(places)
}

const ELSEWHERE: &str = "On a machine that is not one of the nodes, name theirs with --port, --server or --network.";

/// A MAC is unique only within a network.
async fn own_port(cloud: &mut Cloud, Location { link, mac, own, .. }: &Location) -> Result<Port, Error> {
    let mut ports: Vec<Port> = cloud.list(&[("mac_address", &mac.to_string())]).await?;
    let found = ports.len();
    ports.retain(|port| found == 1 || own.is_some_and(|own| port.has_address(own)));
    match (ports.pop(), found) {
        (Some(port), _) if ports.is_empty() => Ok(port),
        (_, 0) => Err(Error::NotAMember(
            ConfigError::new(format!("no port has {mac}, the MAC of {link}"))
                .note(format!("Check that {} is for this server's project and region.", cloud.credentials.origin))
                .note(ELSEWHERE),
        )),
        _ => Err(ConfigError::new(format!("{found} ports have {mac}, the MAC of {link}"))
            .note("Name this node's: vipd openstack ensure --port ID"))?,
    }
}

async fn of_named(
    cloud: &mut Cloud,
    vips: &[IpAddr],
    ports: &[String],
    servers: &[String],
    network: Option<&str>,
) -> Result<Vec<Placement>, Error> {
    // What was named, and its ports.
    let mut named: Vec<(String, Vec<Port>)> = Vec::new();
    for port in ports {
        named.push((format!("port {}", quoted(port)), vec![cloud.find(port).await?]));
    }
    for server in servers {
        let id = if is_uuid(server) { server.clone() } else { server_id(cloud, server).await? };
        named.push((format!("server {}", quoted(server)), cloud.list(&[("device_id", &id)]).await?));
    }
    let mut members: Vec<&Port> = named.iter().flat_map(|(_, ports)| ports).collect();
    members.sort_by_key(|port| (&port.name, &port.id));
    members.dedup_by_key(|port| &port.id);

    let networks = match network {
        Some(network) => vec![cloud.find::<Network>(network).await?.id],
        None => members.iter().map(|port| port.network_id.clone()).collect(),
    };
    let mut subnets: Vec<Subnet> = Vec::new();
    for network in std::collections::BTreeSet::from_iter(networks) {
        subnets.extend(cloud.list(&[("network_id", &network)]).await?);
    }
    let has_a_vip = |subnet: &Subnet| vips.iter().any(|vip| subnet.cidr.contains(vip));
    let is_placed = |port: &Port| subnets.iter().any(|it| it.network_id == port.network_id && has_a_vip(it));
    if let Some((name, _)) = named.iter().find(|(_, ports)| !ports.iter().any(is_placed)) {
        return Err(ConfigError::new(format!("{name} is on no network that has a subnet for {}", vips[0]))
            .note("Check its name or ID, and the VIP. The nodes and the VIP must share a network."))?;
    }
    let place = |&vip: &IpAddr| {
        let subnet = subnet_of(vip, &subnets)?;
        let members = members.iter().copied().filter(|port| port.network_id == subnet.network_id).cloned().collect();
        Ok(Placement { vip, subnet, members, held_here: false })
    };
    vips.iter().map(place).collect()
}

async fn server_id(cloud: &mut Cloud, name: &str) -> Result<String, Error> {
    match cloud.find::<Server>(name).await {
        Err(Error::ConfigError(error)) => Err(error.note("If you give the server's ID, vipd does not need Nova."))?,
        found => Ok(found?.id),
    }
}

fn subnet_of(vip: IpAddr, subnets: &[Subnet]) -> Result<Subnet, ConfigError> {
    match subnets.iter().filter(|subnet| subnet.cidr.contains(&vip)).collect::<Vec<_>>()[..] {
        [subnet] => Ok(subnet.clone()),
        [] => {
            let cidrs = subnets.iter().map(|subnet| subnet.cidr.to_string()).collect::<Vec<_>>().join(", ");
            let cidrs = if cidrs.is_empty() { "none".into() } else { excerpt(&cidrs) };
            Err(ConfigError::new(format!("no subnet of the nodes' network contains {vip}"))
                .note(format!("Choose a VIP from one of its subnets: {cidrs}.")))
        }
        _ => Err(ConfigError::new(format!("the ports are on several networks that have a subnet for {vip}"))
            .note("The nodes must share one. If they do, choose it with --network.")),
    }
}
