//! Waiting for a holder, and checking the promises against what the observer and the switch saw.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use super::{Frame, Host, Lab, MacAddr, Round, secs, wait_for, wait_until};

/// P9: the most ARP frames that a node may send in any second.
pub const FRAME_BUDGET: usize = 12;

impl Lab {
    /// The MACs that answer a question asked from now on.
    #[track_caller]
    pub fn answerers(&self, vip: IpAddr) -> Vec<MacAddr> {
        let now = Instant::now();
        let round = || self.observer.rounds_since(now).into_iter().find(|round| round.vip == vip);
        wait_for(&format!("the observer asks for {vip}"), round).answerers
    }

    /// The host that alone answers for this address now.
    pub fn holder_of(&self, vip: IpAddr) -> Option<Host> {
        let [mac] = self.answerers(vip)[..] else { return None };
        self.world.hosts().into_iter().find(|host| host.has_mac(mac))
    }

    /// The host that alone answers for all the lab's VIPs now.
    pub fn holder(&self) -> Option<Host> {
        let (first, others) = self.vips().split_first().expect("the lab has no VIP");
        self.holder_of(*first).filter(|holder| others.iter().all(|vip| self.answerers(*vip) == [holder.mac()]))
    }

    #[track_caller]
    pub fn wait_for_holder(&self) -> Host {
        wait_for("one node holds the VIP", || self.holder())
    }

    /// Waits for a holder that hears every other running daemon, so that it can hand over.
    #[track_caller]
    pub fn settle(&self) -> Host {
        let holder = self.wait_for_holder();
        for standby in self.nodes_other_than(&holder).into_iter().filter(Host::has_daemon) {
            wait_until(&format!("{holder} and {standby} hear each other"), || {
                standby.hears(&holder, "holder") && holder.hears(&standby, "standby")
            });
        }
        holder
    }

    /// Starts vipd on `first`, and once that holds the VIP, on the other nodes.
    #[track_caller]
    pub fn start_with_holder(&self, first: &Host) {
        first.start();
        self.wait_until_held_by(first);
        for node in self.nodes_other_than(first) {
            node.start();
        }
        assert_eq!(&self.settle(), first);
    }

    #[track_caller]
    pub fn wait_for_holder_other_than(&self, old: &Host) -> Host {
        wait_for(&format!("one node other than {old} holds the VIP"), || self.holder().filter(|holder| holder != old))
    }

    #[track_caller]
    pub fn wait_until_held_by(&self, node: &Host) {
        wait_for(&format!("{node} alone holds the VIP"), || self.holder().filter(|holder| holder == node));
    }

    #[track_caller]
    pub fn wait_until_vacant(&self) {
        wait_for("nobody answers for the VIP", || self.is_vacant().then_some(()));
    }

    /// This node, and no other, answers every question of the next two seconds.
    #[track_caller]
    pub fn assert_holder_stays(&self, node: &Host) {
        self.assert_holder_stays_for(node, secs(2));
    }

    #[track_caller]
    pub fn assert_holder_stays_for(&self, node: &Host, time: Duration) {
        let since = Instant::now();
        thread::sleep(time);
        self.assert_held_since(node, since);
    }

    /// This node, and no other, has answered every question since then.
    #[track_caller]
    pub fn assert_held_since(&self, node: &Host, since: Instant) {
        self.assert_every_round(since, &format!("{node} alone answers"), |round| round.answerers == [node.mac()]);
    }

    #[track_caller]
    pub fn assert_vacant_for(&self, time: Duration) {
        let since = Instant::now();
        thread::sleep(time);
        self.assert_every_round(since, "nobody answers", |round| round.answerers.is_empty());
    }

    /// P2, since the lab was built.
    #[track_caller]
    pub fn assert_never_two_answerers(&self) {
        self.assert_never_two_answerers_since(self.world.timeline.start());
    }

    #[track_caller]
    pub fn assert_never_two_answerers_since(&self, since: Instant) {
        self.assert_every_round(since, "at most one host answers", |round| round.answerers.len() <= 1);
    }

    /// P9, since the lab was built.
    #[track_caller]
    pub fn assert_frame_budget_kept(&self) {
        for node in self.nodes() {
            let frames = self.busiest_second(&node);
            if frames.len() > FRAME_BUDGET {
                for Frame { at, to, kind, subject, requester, .. } in &frames {
                    self.world.timeline.note_at(
                        *at,
                        node.name(),
                        format!("ARP to {to}: {kind:?} {subject} ({requester})"),
                    );
                }
                panic!("{node} sent {} ARP frames in one second, and may send {FRAME_BUDGET}", frames.len());
            }
        }
    }

    /// P9 has two limits: a daemon does not know what the one before it sent, and a kernel whose replies are lost is
    /// asked again. So this goes between a burst of frames, such as a new holder's, and a restart or a one-way block.
    pub fn let_frame_budgets_refill(&self) {
        thread::sleep(secs(1));
    }

    /// P2 and P9, since the lab was built.
    #[track_caller]
    pub fn assert_promises_kept(&self) {
        self.assert_never_two_answerers();
        self.assert_frame_budget_kept();
    }

    /// The node's ARP frames in the second in which it sent most. Those that serve the client do not count.
    pub fn busiest_second(&self, node: &Host) -> Vec<Frame> {
        self.busiest_second_since(node, self.world.timeline.start())
    }

    pub fn busiest_second_since(&self, node: &Host, since: Instant) -> Vec<Frame> {
        let for_client = |frame: &Frame| frame.to == self.client.mac() || frame.subject == self.client.address();
        let mut frames = self.frames();
        frames.retain(|frame| frame.at >= since && frame.from == node.mac());
        frames.retain(|frame| frame.subject.is_ipv4() && !for_client(frame));
        frames.sort_by_key(|frame| frame.at);
        let seconds = (0..frames.len()).map(|first| {
            let rest = &frames[first..];
            &rest[..rest.partition_point(|frame| frame.at - rest[0].at < secs(1))]
        });
        seconds.max_by_key(|second| second.len()).unwrap_or_default().to_vec()
    }

    /// The node's announcements of this VIP since then.
    pub fn announcements(&self, node: &Host, vip: IpAddr, since: Instant) -> Vec<Frame> {
        let mut frames = self.frames();
        frames.retain(|frame| frame.at >= since && frame.from == node.mac() && frame.announces(vip));
        frames
    }

    /// When the node first announced each address since then.
    pub fn first_announcements(&self, node: &Host, since: Instant) -> BTreeMap<IpAddr, Instant> {
        let mut first = BTreeMap::new();
        for frame in self.frames() {
            if frame.at >= since && frame.from == node.mac() && frame.announces(frame.subject) {
                first.entry(frame.subject).or_insert(frame.at);
            }
        }
        first
    }

    fn is_vacant(&self) -> bool {
        self.vips().iter().all(|vip| self.answerers(*vip).is_empty())
    }

    #[track_caller]
    fn assert_every_round(&self, since: Instant, expected: &str, is_right: impl Fn(&Round) -> bool) {
        // One more round shows that the observer is at work, and lets late answers arrive.
        let until = Instant::now();
        self.answerers(self.vips()[0]);
        let rounds = self.observer.rounds_since(since);
        let is_relevant = |round: &&Round| round.asked <= until && self.vips().contains(&round.vip);
        if let Some(round) = rounds.iter().filter(is_relevant).find(|round| !is_right(round)) {
            let time = (round.asked - self.world.timeline.start()).as_secs_f64();
            panic!("expected that {expected}, but at {time:.3} s {} was answered by {:?}", round.vip, round.answerers);
        }
    }
}
