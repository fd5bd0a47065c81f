//! The addresses of Services that ask for a DNS name. A node that looks up no names goes by each Service's status.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use tracing::warn;

use super::{Cache, namespace};
use crate::base::Family;
use crate::config::parse;
use crate::kubernetes::Key;
use crate::services::dynamic::resolver::Question;
use crate::services::dynamic::{Dynamic, Found};
use crate::services::service::{Problem, Role, Service};

#[derive(Default)]
pub struct Names {
    /// The Services that ask for each name.
    users: BTreeMap<Question, BTreeSet<Key>>,
    answers: BTreeMap<Question, Answer>,
}

struct Answer {
    /// From the last lookup that succeeded, sorted.
    addresses: Vec<IpAddr>,
    /// Why the last lookup failed.
    error: Option<String>,
}

impl Names {
    pub fn reindex(&mut self, key: &Key, old: Option<&Service>, new: Option<&Service>) {
        let [old, new] = [old, new].map(|service| {
            let dynamic = service.filter(|it| it.role == Role::Served).and_then(|it| it.dynamic.as_ref());
            let names = dynamic.into_iter().flat_map(|dynamic| &dynamic.request.names);
            Vec::<Question>::from_iter(names.map(|name| (namespace(key).into(), name.clone())))
        });
        for question in old.iter().filter(|question| !new.contains(question)) {
            if self.users.get_mut(question).is_some_and(|users| users.remove(key) && users.is_empty()) {
                self.users.remove(question);
                self.answers.remove(question);
            }
        }
        new.into_iter().for_each(|question| _ = self.users.entry(question).or_default().insert(key.clone()));
    }
}

impl Cache {
    /// The names to look up. A node that `resolves` no longer forgets the answers, as they would grow stale.
    pub fn questions(&mut self, resolves: bool) -> BTreeSet<Question> {
        if !resolves {
            std::mem::take(&mut self.names.answers).keys().for_each(|question| self.review_users_of(question));
        }
        self.names.users.keys().filter(|_| resolves).cloned().collect()
    }

    pub fn is_asked(&self, question: &Question) -> bool {
        self.names.users.contains_key(question)
    }

    /// Returns whether anything has changed. After a failure, the name stands for what it did before.
    pub fn set_answer(&mut self, question: &Question, answer: Result<Vec<IpAddr>, String>) -> bool {
        if !self.is_asked(question) {
            return false;
        }
        let old = self.names.answers.remove(question);
        let (mut addresses, error) = match answer {
            Ok(addresses) => (addresses, None),
            Err(why) => (old.as_ref().map(|old| old.addresses.clone()).unwrap_or_default(), Some(why)),
        };
        addresses.sort();
        addresses.dedup();
        if let Some(why) = error.as_ref().filter(|_| old.as_ref().is_some_and(|old| old.error.is_none())) {
            warn!("{} no longer resolves, so its Services keep their addresses: {why}", question.1);
        }
        let is_news = old.is_none_or(|old| old.addresses != addresses);
        self.names.answers.insert(question.clone(), Answer { addresses, error });
        if is_news {
            self.review_users_of(question);
        }
        is_news
    }

    fn review_users_of(&mut self, question: &Question) {
        self.names.users.get(question).cloned().into_iter().flatten().for_each(|key| self.review_dynamic(&key));
    }

    /// Nodes may get different answers. If each of them writes, one that sees another's write waits for its next lookup.
    pub(super) fn doubt_answers(&mut self, key: &Key, new: &Service) {
        let has_moved = || self.services.get(key).is_some_and(|old| old.assigned != new.assigned);
        if self.every_node_leads && has_moved() {
            let Names { users, answers } = &mut self.names;
            answers.retain(|question, _| users.get(question).is_none_or(|users| !users.contains(key)));
        }
    }

    /// While a name gives no address, the Service is taken to ask for those that it has.
    pub(super) fn find_named(&self, key: &Key, service: &Service, dynamic: &Dynamic, found: &mut Found) {
        let mut is_complete = true;
        for name in &dynamic.request.names {
            match self.names.answers.get(&(namespace(key).into(), name.clone())).map(|it| it.choose(service)) {
                Some(Ok(addresses)) => {
                    found.addresses.extend(addresses);
                    continue;
                }
                Some(Err(why)) => {
                    _ = found.problem.get_or_insert(Problem::new("NameNotResolved", format!("{name} {why}")))
                }
                None => found.is_pending = true,
            }
            is_complete = false;
        }
        if !is_complete {
            found.addresses.extend(service.assigned.iter().filter(|address| !found.lapsed.contains(address)));
        }
    }
}

impl Answer {
    /// One address for each of the Service's families: the one that it has, or else the lowest.
    fn choose(&self, service: &Service) -> Result<Vec<IpAddr>, String> {
        if let Some(why) = self.error.as_ref().filter(|_| self.addresses.is_empty()) {
            return Err(format!("does not resolve on the leader: {why}"));
        }
        let (mut chosen, mut missing) = (Vec::new(), None);
        for &family in &service.families {
            let is_usable = |it: &IpAddr| Family::of(*it) == family && parse::unicast(&it.to_string()) == Ok(*it);
            match self.addresses.iter().copied().filter(is_usable).min_by_key(|it| !service.assigned.contains(it)) {
                Some(address) => chosen.push(address),
                None => missing = Some(family),
            }
        }
        match missing.filter(|_| chosen.is_empty() || service.needs_both_families) {
            Some(family) => {
                Err(format!("has no {family} address that a node can hold, and spec.ipFamilies asks for one"))
            }
            None => Ok(chosen),
        }
    }
}
