//! Tells each group which other groups send through its switch port, as they share one frame budget (P9).

use std::sync::{Arc, Mutex};

use super::mail::Mail;
use crate::base::{Mac, lock};
use crate::driver::Mailbox;
use crate::election::{Event, PortShare};

/// A port goes by the MAC of the lead VIP's link, since a VLAN or a bridge usually has the MAC of the link below it.
#[derive(Clone, Default)]
pub struct SwitchPorts(Arc<Mutex<Vec<Member>>>);

struct Member {
    port: Mac,
    mailbox: Mailbox<Mail>,
}

impl SwitchPorts {
    /// Moves the group with this mailbox to a port, or to none. Every group on its old and new port gets its new share.
    pub(super) fn set(&self, group: &Mailbox<Mail>, port: Option<Mac>) {
        let mut members = lock(&self.0);
        let old = port_of(group, &members);
        if old == port {
            return;
        }
        members.retain(|member| member.mailbox != *group);
        members.extend(port.map(|port| Member { port, mailbox: group.clone() }));
        for port in old.into_iter().chain(port) {
            let on_port = || members.iter().filter(|member| member.port == port);
            let groups = on_port().count() as u32;
            for (index, member) in (0..).zip(on_port()) {
                member.mailbox.post(Mail::Event(Event::PortShared(PortShare::new(index, groups))));
            }
        }
    }

    /// Gives an event to the other groups on this group's port.
    pub(super) fn tell_others(&self, group: &Mailbox<Mail>, event: Event) {
        let members = lock(&self.0);
        let port = port_of(group, &members);
        let others = members.iter().filter(|member| Some(member.port) == port && member.mailbox != *group);
        others.for_each(|member| member.mailbox.post(Mail::Event(event)));
    }
}

fn port_of(group: &Mailbox<Mail>, members: &[Member]) -> Option<Mac> {
    members.iter().find(|member| member.mailbox == *group).map(|member| member.port)
}
