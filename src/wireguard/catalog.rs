//! Works out which tunnels are in force. It does no I/O.
//!
//! A mistake in the Secret takes nothing down: the entry keeps its last good settings, and so do all if none can be read.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::secret::Unreadable;
use crate::config::wireguard::{Entry, MissingTunnels, Tunnel, WireGuard};

#[derive(Default)]
pub struct Catalog {
    settings: Option<WireGuard>,
    /// Those of the files and of the Secret, by name.
    tunnels: Vec<Tunnel>,
    /// `None` until the Secret has been read.
    entries: Option<Vec<Entry>>,
    unreadable: Option<Unreadable>,
    /// The entries that are not in force as they stand, each with its address if that is known.
    rejected: Vec<(Option<IpAddr>, String)>,
}

impl Catalog {
    pub fn set_settings(&mut self, settings: WireGuard) {
        if settings.secret.is_none() {
            (self.entries, self.unreadable) = (None, None);
        }
        self.settings = Some(settings);
        self.choose();
    }

    pub fn set_secret(&mut self, read: Result<Vec<Entry>, Unreadable>) {
        match read {
            Ok(entries) => (self.entries, self.unreadable) = (Some(entries), None),
            Err(why) => self.unreadable = Some(why),
        }
        self.choose();
    }

    fn choose(&mut self) {
        let files = self.settings.iter().flat_map(|settings| settings.tunnels.clone()).collect();
        let before = std::mem::replace(&mut self.tunnels, files);
        let last_good = |entry: &Entry| before.iter().find(|tunnel| tunnel.name == entry.name);
        // In a clash, it is the entry that has changed or is new that gives way.
        let mut entries = Vec::from_iter(self.entries.iter().flatten());
        entries.sort_by_key(|entry| {
            let has_changed = |old: &Tunnel| entry.tunnel.as_ref().is_ok_and(|new| new != old);
            last_good(entry).map_or(2, |old| u8::from(has_changed(old)))
        });
        self.rejected.clear();
        for entry in entries {
            let fits = |tunnel: Tunnel| tunnel.check_beside(&self.tunnels).map(|()| tunnel);
            let chosen = entry.tunnel.clone().and_then(fits).or_else(|why| {
                let kept = last_good(entry).cloned().ok_or_else(String::new).and_then(fits);
                let outcome = if kept.is_ok() { "keeps its last good settings" } else { "cannot be used" };
                self.rejected.push((entry.address, format!("the WireGuard tunnel {} {outcome}. {why}", entry.name)));
                kept
            });
            self.tunnels.extend(chosen.ok());
        }
        self.tunnels.sort_by(|one, other| one.name.cmp(&other.name));
        self.rejected.sort();
    }

    pub fn tunnels(&self) -> &[Tunnel] {
        &self.tunnels
    }

    pub fn replaces_links(&self) -> bool {
        self.settings.as_ref().is_some_and(|settings| settings.replaces_links)
    }

    fn is_required(&self) -> bool {
        self.settings.as_ref().is_some_and(|settings| settings.is_required)
    }

    pub fn awaits_secret(&self) -> bool {
        self.settings.as_ref().is_some_and(|settings| settings.secret.is_some()) && self.entries.is_none()
    }

    pub fn unread(&self) -> Option<String> {
        self.unreadable.as_ref().filter(|_| self.is_required() && self.awaits_secret()).map(|it| it.why.clone())
    }

    /// No address counts as lacking a tunnel before a server has said something of the Secret.
    pub fn missing(&self) -> MissingTunnels {
        let is_known = !self.awaits_secret() || self.unreadable.as_ref().is_some_and(|it| it.was_answered);
        let carries = |address: &IpAddr| self.tunnels.iter().any(|tunnel| tunnel.addresses.contains(address));
        let rejected = self.rejected.iter().filter_map(|(address, why)| Some(((*address)?, why.clone())));
        MissingTunnels {
            all_but: (self.is_required() && is_known)
                .then(|| self.tunnels.iter().flat_map(|it| it.addresses.clone()).collect()),
            unusable: BTreeMap::from_iter(rejected.filter(|(address, _)| !carries(address))),
        }
    }

    pub fn problems(&self) -> Vec<String> {
        let missing = MissingTunnels { unusable: BTreeMap::new(), ..self.missing() };
        let of_groups = self.settings.iter().flat_map(|settings| &settings.leads).filter_map(|lead| missing.why(*lead));
        let of_entries = self.rejected.iter().map(|(_, why)| why.clone());
        self.unreadable.iter().map(|it| it.why.clone()).chain(of_entries).chain(of_groups).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::load_with;
    use crate::config::wireguard::tests::{entry, secret};

    fn catalog(flags: &str) -> Catalog {
        let loaded = load_with(&format!("--services --wireguard-secret kube-system/wireguard {flags}"), &[]).unwrap();
        let mut catalog = Catalog::default();
        catalog.set_settings(loaded.settings.wireguard.unwrap());
        catalog
    }

    fn write(catalog: &mut Catalog, entries: &[String]) -> Vec<String> {
        catalog.set_secret(Ok(secret("tunnels", &entries.concat()).unwrap()));
        Vec::from_iter(catalog.tunnels().iter().map(|it| format!("{}:{}", it.name, it.listen_port.unwrap())))
    }

    fn why(catalog: &Catalog, number: u8) -> Option<String> {
        catalog.missing().why([10, 0, 0, number].into())
    }

    #[test]
    fn a_bad_entry_disturbs_no_tunnel() {
        let mut catalog = catalog("");
        let both = ["t1:51801", "t2:51802"];
        assert_eq!(write(&mut catalog, &[entry(1), entry(2)]), both);

        let clashing = entry(3).replace("51803", "51802");
        let broken = entry(1).replace("vpn.example:51820", "vpn.example");
        assert_eq!(write(&mut catalog, &[clashing, broken, entry(2)]), both);
        assert_eq!(catalog.problems().len(), 2);
        assert!(catalog.problems()[0].contains("t1 keeps its last good settings. Its peerEndpoint is not valid"));
        assert!(why(&catalog, 3).unwrap().contains("same listening port as the tunnel t2"));
        assert_eq!((why(&catalog, 1), why(&catalog, 4)), (None, None));

        catalog.set_secret(Err(Unreadable { why: "it is gone".into(), was_answered: true }));
        assert_eq!((catalog.tunnels().len(), catalog.unread()), (2, None));
        let swapped = [entry(1).replace("51801", "51802"), entry(2).replace("51802", "51801")];
        assert_eq!(write(&mut catalog, &swapped), ["t1:51802", "t2:51801"]);
        assert_eq!(write(&mut catalog, &[entry(2)]), ["t2:51802"]);
        assert_eq!(catalog.problems(), Vec::<String>::new());
    }

    #[test]
    fn an_address_lacks_a_required_tunnel_only_once_a_server_has_answered() {
        let mut catalog = catalog("--wireguard-only --vip 10.0.0.2");
        catalog.set_secret(Err(Unreadable { why: "no server answers".into(), was_answered: false }));
        assert_eq!((why(&catalog, 1), catalog.unread()), (None, Some("no server answers".into())));
        catalog.set_secret(Err(Unreadable { why: "it is forbidden".into(), was_answered: true }));
        assert!(why(&catalog, 1).is_some());
        write(&mut catalog, &[entry(1)]);
        assert_eq!((why(&catalog, 1), catalog.unread()), (None, None));
        assert_eq!(catalog.problems(), ["no WireGuard tunnel has the address 10.0.0.2: add one for it"]);
    }
}
