//! Rule 3: the successor of a dead or frozen daemon watches by echo for the moment at which the VIPs expire.

use std::net::IpAddr;

use crate::base::{BootTime, Mac};
use crate::election::group::context::Context;
use crate::election::timing::KERNEL_OUTLIVES_DAEMON;
use crate::election::{Action, ExpiryStep, ExpiryWatch, VipIndex};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Echoes {
    NeverAnswered,
    Answered,
    NoLongerAnswered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Watched {
    vip: VipIndex,
    watch: ExpiryWatch,
    echoes: Echoes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Expiry {
    holder: Mac,
    ends: BootTime,
    /// The last VIP of each family. It is refreshed last, and the kernel has a timer for each family.
    watched: [Option<Watched>; 2],
}

impl Expiry {
    pub fn new(cx: &Context, holder: Mac, last_heard: BootTime) -> Self {
        let watched = [IpAddr::is_ipv4, IpAddr::is_ipv6].map(|is_of_family| {
            let vip = VipIndex(cx.settings.vips.iter().rposition(is_of_family)? as u16);
            Some(Watched { vip, watch: ExpiryWatch::new(last_heard), echoes: Echoes::NeverAnswered })
        });
        Self { holder, ends: last_heard + KERNEL_OUTLIVES_DAEMON, watched }
    }

    /// Sends the echoes that are due. Returns whether the VIPs have just stopped answering, with no loss before that.
    pub fn advance(&mut self, cx: &mut Context) -> bool {
        let mut has_changed = false;
        for watched in self.watched.iter_mut().flatten() {
            match watched.watch.poll(&mut cx.timer, cx.intervals) {
                Some(ExpiryStep::SendEcho) => cx.act(Action::EchoVip { mac: self.holder, vip: watched.vip }),
                Some(ExpiryStep::Probe) => (watched.echoes, has_changed) = (Echoes::NoLongerAnswered, true),
                None => {}
            }
        }
        let has_expired = |it: &Watched| it.echoes == Echoes::NoLongerAnswered && !it.watch.saw_loss();
        has_changed && self.watched.iter().flatten().all(has_expired)
    }

    pub fn on_reply(&mut self, vip: VipIndex) {
        for watched in self.watched.iter_mut().flatten().filter(|watched| watched.vip == vip) {
            watched.watch.handle_reply();
            watched.echoes = Echoes::Answered;
        }
    }

    /// Whether the old holder still has one of the other VIPs. Probes ask only for the lead VIP, which may expire first
    /// (P2).
    pub fn has_vips_left(&self, cx: &mut Context) -> bool {
        let is_left = |it: &Watched| it.vip != VipIndex::LEAD && it.echoes == Echoes::Answered;
        self.watched.iter().flatten().any(is_left) && !cx.due(self.ends)
    }
}
