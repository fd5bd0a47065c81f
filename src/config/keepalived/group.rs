//! Turns a `vrrp_instance`, or a `vrrp_sync_group` with its instances, into one group.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use humantime::format_duration;
use serde::Serialize;

use super::scripts::Hooks;
use super::statement::{Statement, seconds};
use super::trackers::{self, Check, Weights};
use crate::config::translation::{Remarks, is_default};
use crate::config::{ConfigError, parse, vips};
use crate::wire::datagram::HEARTBEATS;

/// The priority of a node that owns the address, which keepalived never changes.
const OWNER: u8 = 255;
const DEFAULT_HEARTBEAT: Duration = Duration::from_millis(100);

/// What the whole file says.
pub struct Context<'a> {
    pub root: &'a Statement,
    pub script_user: String,
    /// `vrrp_strict` is set.
    pub is_strict: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Group {
    name: String,
    vip: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    interface: Option<String>,
    priority: u8,
    preempt_after: String,
    #[serde(skip_serializing_if = "is_default")]
    heartbeat: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    peers: BTreeSet<IpAddr>,
    #[serde(skip_serializing_if = "is_default")]
    check: Vec<Check>,
    #[serde(skip_serializing_if = "is_default")]
    check_required: bool,
    #[serde(skip_serializing_if = "is_default")]
    script_user: Option<String>,
    #[serde(flatten)]
    hooks: Hooks,
}

struct Instance<'a> {
    block: &'a Statement,
    interface: Option<String>,
    priority: u8,
    vips: Vec<Vip<'a>>,
}

struct Vip<'a> {
    address: IpAddr,
    /// As it was typed, with its prefix length.
    text: &'a str,
    link: Option<String>,
}

impl Group {
    /// `None` if no instance has an address.
    pub fn read(
        sync_group: Option<&Statement>,
        blocks: &[&Statement],
        context: &Context,
        remarks: &mut Remarks,
    ) -> Result<Option<Self>, ConfigError> {
        let instances: Vec<_> = blocks.iter().map(|block| Instance::read(block, remarks)).collect::<Result<_, _>>()?;
        // vipd elects on the link of the lowest VIP, so that instance's settings are the group's.
        let lowest_vips = instances.iter().filter_map(|it| Some((it.vips.iter().map(|vip| vip.address).min()?, it)));
        let Some((lowest_vip, lead)) = lowest_vips.min_by_key(|(address, _)| *address) else {
            for block in blocks.iter().copied().chain(sync_group) {
                let why = "It has no address. If a script moves one, add that one to virtual_ipaddress.";
                remarks.lose(&block.place, &format!("{} {}", block.keyword, block.name()), why);
                block.use_all();
            }
            return Ok(None);
        };
        let preempt_after = lead.preempt_after(context)?;
        let peers = lead.peers(lowest_vip, remarks)?;
        for other in &instances {
            if (other.priority, &other.preempt_after(context)?) != (lead.priority, &preempt_after) {
                let why =
                    format!("The sync group has one priority and one pre-emption: those of {}.", lead.block.name());
                remarks.lose(
                    &other.block.place,
                    &format!("The priority or pre-emption of {}", other.block.name()),
                    &why,
                );
            }
            if peers.is_empty() && !other.block.items("unicast_peer").is_empty() {
                remarks.lose(
                    &other.block.place,
                    "unicast_peer",
                    "The sync group elects on the link of its lowest VIP.",
                );
            }
            other.block.items("unicast_peer");
            other.block.all("unicast_src_ip");
        }

        let check = checks(sync_group, &instances, context, remarks)?;
        let hooks = Hooks::read(&Vec::from_iter(blocks.iter().copied().chain(sync_group)), remarks)?;
        let runs_scripts = !is_default(&hooks) || check.iter().any(|check| check.target.starts_with("exec:"));
        let spell = |vip: &Vip| match &vip.link {
            Some(link) if vip.link != lead.interface => format!("{}%{link}", vip.text),
            _ => vip.text.to_owned(),
        };
        let named = sync_group.unwrap_or(lead.block);
        Ok(Some(Self {
            name: named.parse("the name", named.name(), parse::word(63))?,
            vip: instances.iter().flat_map(|instance| &instance.vips).map(spell).collect(),
            interface: lead.interface.clone(),
            priority: lead.priority,
            preempt_after,
            heartbeat: heartbeat(blocks)?,
            peers,
            check_required: check.iter().any(|check| check.weight == 0),
            check,
            script_user: runs_scripts.then(|| context.script_user.clone()),
            hooks,
        }))
    }
}

impl<'a> Instance<'a> {
    fn read(block: &'a Statement, remarks: &mut Remarks) -> Result<Self, ConfigError> {
        let interface = block.value("interface", parse::link)?;
        let mut vips = Vec::new();
        for item in [block.items("virtual_ipaddress"), block.items("virtual_ipaddress_excluded")].concat() {
            let address = item.parse("an address", &item.keyword, vips::address_of)?;
            let link = item.argument_after("dev").map(str::to_owned).or(interface.clone());
            vips.push(Vip { address, text: &item.keyword, link });
            lose_address_options(item, remarks);
        }
        let usual_priority = if has_state_master(block) { OWNER } else { 100 };
        let priority = block.value("priority", parse::number(1..=OWNER))?.unwrap_or(usual_priority);
        Ok(Self { block, interface, vips, priority })
    }

    /// keepalived pre-empts unless told not to, and ignores being told so in an instance that starts as the master.
    fn preempt_after(&self, context: &Context) -> Result<String, ConfigError> {
        // This leaves strict_mode unused, so that it is still reported for its firewall rules.
        let strict_mode = self.block.block.iter().rfind(|setting| setting.keyword == "strict_mode");
        let is_strict = strict_mode.map_or(context.is_strict, |setting| !setting.is_off());
        let is_master = self.starts_as_master(is_strict);
        let delay = self.block.value("preempt_delay", seconds)?.filter(|_| !is_master && !is_strict);
        let choices = [self.block.all("preempt"), self.block.all("nopreempt")].concat();
        let choice = choices.into_iter().max_by_key(|choice| &choice.place);
        Ok(match choice.is_some_and(|choice| choice.keyword == "nopreempt") && !is_master {
            true => "never".to_owned(),
            false => format_duration(delay.unwrap_or_default()).to_string(),
        })
    }

    /// In strict mode, and with AH, only the owner of the address may start as the master.
    fn starts_as_master(&self, is_strict: bool) -> bool {
        let auth_type = self.block.get("authentication").and_then(|block| block.get("auth_type"));
        let uses_ah = auth_type.is_some_and(|auth_type| auth_type.name() == "AH");
        self.priority == OWNER || (has_state_master(self.block) && !is_strict && !uses_ah)
    }

    fn peers(&self, lowest_vip: IpAddr, remarks: &mut Remarks) -> Result<BTreeSet<IpAddr>, ConfigError> {
        let mut peers = BTreeSet::new();
        for item in self.block.items("unicast_peer") {
            let peer = item.parse("a peer", &item.keyword, parse::unicast)?;
            if !item.arguments.is_empty() {
                remarks.lose(&item.place, "The TTL range of a peer", "A key-file keeps other hosts out.");
            }
            if peer.is_ipv4() == lowest_vip.is_ipv4() {
                peers.insert(peer);
            } else {
                remarks.lose(&item.place, "This peer", "A group with an IPv4 address elects over IPv4.");
            }
        }
        let own = self.block.value("unicast_src_ip", parse::unicast)?.filter(|_| !peers.is_empty());
        peers.extend(own);
        Ok(peers)
    }
}

fn has_state_master(instance: &Statement) -> bool {
    instance.all("state").iter().any(|state| state.name() == "MASTER")
}

fn lose_address_options(item: &Statement, remarks: &mut Remarks) {
    let mut words = item.arguments.iter().map(String::as_str);
    while let Some(option) = words.next() {
        let takes_value = matches!(option, "dev" | "brd" | "broadcast" | "scope" | "label" | "peer" | "preferred_lft");
        match (option, if takes_value { words.next() } else { None }) {
            ("dev" | "brd" | "broadcast" | "no_track", _) | ("scope", Some("global")) => {}
            _ => remarks.lose(&item.place, &format!("The address's {option}"), "vipd adds the address without it."),
        }
    }
}

/// vipd's default is faster than keepalived's, and stays unless `advert_int` is faster still.
fn heartbeat(blocks: &[&Statement]) -> Result<Option<String>, ConfigError> {
    let intervals: Vec<_> = blocks.iter().map(|block| block.value("advert_int", seconds)).collect::<Result<_, _>>()?;
    let shortest = intervals.into_iter().flatten().min().filter(|interval| *interval < DEFAULT_HEARTBEAT);
    Ok(shortest.map(|interval| format_duration(interval.max(*HEARTBEATS.start())).to_string()))
}

fn checks(
    sync_group: Option<&Statement>,
    instances: &[Instance],
    context: &Context,
    remarks: &mut Remarks,
) -> Result<Vec<Check>, ConfigError> {
    let links = Vec::from_iter(instances.iter().flat_map(|it| &it.vips).filter_map(|vip| vip.link.as_deref()));
    let forbids_weights =
        sync_group.is_some_and(|it| !(it.has("sync_group_tracking_weight") | it.has("global_tracking")));
    let mut all = Vec::new();
    for instance in instances {
        let weights = match instance.priority {
            OWNER => Weights::OfOwner,
            _ if forbids_weights => Weights::InSyncGroup,
            _ => Weights::Apply,
        };
        all.extend(trackers::read(instance.block, context.root, weights, remarks)?);
        match (instance.interface.as_deref(), instance.block.get("dont_track_primary")) {
            (Some(link), None) => all.push(Check::of_link(link)),
            (Some(link), Some(setting)) if links.contains(&link) => {
                remarks.lose(&setting.place, "dont_track_primary", "A node lets go of a VIP whose link is down.");
            }
            _ => {}
        }
    }
    if let Some(sync_group) = sync_group {
        all.extend(trackers::read(sync_group, context.root, Weights::Apply, remarks)?);
    }
    let mut checks = Vec::new();
    for check in all {
        // vipd tracks the VIPs' own links without being told.
        if !checks.contains(&check) && !links.iter().any(|link| check == Check::of_link(link)) {
            checks.push(check);
        }
    }
    Ok(checks)
}
