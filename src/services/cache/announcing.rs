//! What the pools need of this node to be announced: an election on its links, and sessions with its routers.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::Cache;
use crate::config::{Announcing, Bgp, BgpPeer, ListedPeer, ListedSession, Secret, quoted};
use crate::services::{DesiredState, Update};

#[derive(Default)]
pub struct Needs {
    /// The rest reflects the pools, this node's labels and the passwords.
    is_current: bool,
    has_pool_on_link: bool,
    /// How many wanted addresses are on a link. One that lies in no pool may be the only one.
    wanted_on_link: usize,
    /// One of this node's routers has a password.
    pub needs_passwords: bool,
    /// `None` until the Secret has been read, or has turned out to be missing or forbidden.
    passwords: Option<BTreeMap<String, Secret>>,
    /// Why a router that is listed for this node is not dialled.
    pub problems: Vec<String>,
    /// What the driver was last told.
    pub uses_link: Option<bool>,
    sessions: Option<Vec<ListedSession>>,
}

impl Needs {
    /// Call it when the pools or this node's labels have changed.
    pub fn review(&mut self) {
        self.is_current = false;
    }
}

impl Cache {
    /// How an address is announced, given what its pool says.
    pub(super) fn announcing_by<'a>(&'a self, pool: Option<&'a Announcing>) -> &'a Announcing {
        pool.unwrap_or(self.settings.default_announcing())
    }

    pub(super) fn announcing(&self, address: IpAddr) -> &Announcing {
        match self.wanted.get(&address) {
            Some(Some(want)) => self.announcing_by(want.announcing.as_ref()),
            _ => self.announcing_by(self.pools.containing(address).and_then(|pool| pool.announcing.as_ref())),
        }
    }

    /// Call it before what is wanted of an address changes.
    pub(super) fn count_on_link(&mut self, address: IpAddr, new: Option<&DesiredState>) {
        let old = self.wanted.get(&address).and_then(Option::as_ref);
        let [was, is] =
            [old, new].map(|want| want.is_some_and(|it| self.announcing_by(it.announcing.as_ref()).on_link));
        self.needs.wanted_on_link = self.needs.wanted_on_link + usize::from(is) - usize::from(was);
    }

    fn own_peers(&self) -> impl Iterator<Item = &ListedPeer> {
        let labels = self.nodes.own().map(|node| &node.labels);
        let is_own = move |peer: &&ListedPeer| {
            peer.node_selector.as_ref().is_none_or(|selector| labels.is_some_and(|labels| selector.matches(labels)))
        };
        self.pools.bgp_peers.iter().filter(is_own)
    }

    /// Takes the Secret's entries. A password that has gone from it stays in use, so that a bad edit ends no session.
    pub fn add_passwords(&mut self, passwords: BTreeMap<String, Secret>) {
        self.needs.passwords.get_or_insert_default().extend(passwords);
        self.needs.review();
    }

    /// What the driver has yet to learn. It comes after the addresses, so that the elections stop once they have none.
    pub fn changed_needs(&mut self) -> Vec<Update> {
        let mut updates = Vec::new();
        if !std::mem::replace(&mut self.needs.is_current, true) {
            let is_on_link = |announcing| self.announcing_by(announcing).on_link;
            self.needs.has_pool_on_link = match self.pools.list.as_slice() {
                [] => is_on_link(None),
                pools => pools.iter().any(|pool| is_on_link(pool.announcing.as_ref())),
            };
            let needs_passwords = self.own_peers().any(|peer| peer.password_key.is_some());
            self.needs.needs_passwords = needs_passwords;
            // After a reload, the sessions that have a password stay as they are until it has been read again.
            if self.needs.passwords.is_some() || !needs_passwords {
                updates.extend(self.changed_sessions().map(Update::BgpPeers));
            }
        }
        let uses_link = self.needs.has_pool_on_link || self.needs.wanted_on_link > 0;
        updates.extend(
            (self.needs.uses_link.replace(uses_link) != Some(uses_link)).then_some(Update::UsesLink(uses_link)),
        );
        updates
    }

    fn changed_sessions(&mut self) -> Option<Vec<ListedSession>> {
        let (mut sessions, mut problems) = (Vec::new(), Vec::new());
        for peer in self.own_peers() {
            let password = match peer.password_key.as_ref().map(|key| self.password(key)).transpose() {
                _ if sessions.len() == Bgp::MAX_PEERS => {
                    Err(format!("{} others come before it, which is the most for one node", Bgp::MAX_PEERS))
                }
                password => password,
            };
            match password.map(|password| peer.session(&self.settings, password)) {
                Ok(session) => {
                    sessions.extend(session.map(|session| ListedSession { name: peer.name.clone(), session }))
                }
                Err(why) => problems.push(format!("the BGP peer {} is not dialled: {why}", quoted(&peer.name))),
            }
        }
        self.needs.problems = problems;
        (self.needs.sessions.replace(sessions.clone()).as_ref() != Some(&sessions)).then_some(sessions)
    }

    fn password(&self, key: &str) -> Result<Secret, String> {
        let name = self.settings.config_map.as_ref().map(ToString::to_string).unwrap_or_default();
        self.needs.passwords.as_ref().and_then(|passwords| passwords.get(key)).cloned().ok_or_else(|| {
            format!(
                "put its password, of 1 to {} bytes, under {} in the Secret {name}, and let vipd list and watch that",
                BgpPeer::MAX_PASSWORD,
                quoted(key)
            )
        })
    }
}
