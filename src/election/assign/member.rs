//! A node's part as a member: it copies the leader's ledger, and brings its hand into line with it.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use super::context::Context;
use super::hand::Hand;
use super::ledger::Book;
use super::reachability::Reachability;
use super::{BATCH, Beacon, Change, Datagram, Fitness, Keeper, MAX_REMARKS, Page, Profile, Remark, Report, Row};
use super::{Session, Version};
use crate::base::{BootTime, Mac};
use crate::election::timing::KERNEL_OUTLIVES_DAEMON;
use crate::election::{Loss, Node, Stamp};

/// How long an address that was dealt may be missing from this node's own list of Services, before it is refused.
const WATCH_MAY_LAG: Duration = Duration::from_secs(1);

/// What is known in one session, and void in the next.
#[derive(Default)]
struct Progress {
    /// The new copy, until it is complete for the first time.
    draft: Option<Book>,
    copied: Version,
    obeyed: Version,
    /// The last page said that there are no more.
    is_current: bool,
    last_page: Option<Stamp>,
    may_take_until: BootTime,
    to_take: BTreeSet<IpAddr>,
    /// Dealt to this node before its own watch has shown them, and until when it waits for that.
    awaited: BTreeMap<IpAddr, BootTime>,
    refused: BTreeSet<IpAddr>,
    remarks: BTreeMap<IpAddr, Remark>,
    report_at: BootTime,
}

#[derive(Default)]
pub struct Member {
    pub hand: Hand,
    pub copy: Book,
    pub reachability: Reachability,
    /// When the copy was last complete.
    pub copied_at: Option<BootTime>,
    pub leader_witness: Option<IpAddr>,
    /// Pages that echo an earlier report may name a witness that the leader has released.
    witness_gone: BootTime,
    session: u32,
    progress: Progress,
    /// Addresses for which the ledger, the hand or the Services have changed.
    changed: BTreeSet<IpAddr>,
    /// Reports ask for a rebalance until the leader echoes one from this time or later.
    rebalance_asked: Option<BootTime>,
}

impl Member {
    pub fn new(seed: u32) -> Self {
        let mut member = Self { session: seed, ..Self::default() };
        member.begin_session();
        member
    }

    pub fn session(&self) -> Session {
        Session(self.session)
    }

    /// Keeps the hand, but gives up the right to take anything that was dealt so far.
    pub fn begin_session(&mut self) {
        self.session = self.session.wrapping_add(1);
        self.progress = Progress { draft: Some(Book::default()), ..Progress::default() };
    }

    pub fn is_settled(&self) -> bool {
        let Progress { is_current, to_take, awaited, remarks, .. } = &self.progress;
        let is_busy =
            self.rebalance_asked.is_some() || !(to_take.is_empty() && awaited.is_empty() && remarks.is_empty());
        *is_current && !is_busy && self.copy.is_settled()
    }

    pub fn reconsider(&mut self, address: IpAddr) {
        self.changed.insert(address);
    }

    pub fn reconsider_hand(&mut self) {
        self.changed.extend(self.hand.addresses());
    }

    pub fn report_now(&mut self) {
        self.progress.report_at = BootTime::default();
    }

    pub fn ask_for_rebalance(&mut self, now: BootTime) {
        self.rebalance_asked = Some(now);
        self.report_now();
    }

    pub fn forget_leader_witness(&mut self, now: BootTime) {
        (self.leader_witness, self.witness_gone) = (None, now);
    }

    /// Returns whether the page is news from this session's leader.
    pub fn read(&mut self, cx: &Context, page: Page) -> bool {
        let (progress, echo) = (&mut self.progress, BootTime::from_nanos(page.echo.0));
        let overtaken = progress.last_page.is_some_and(|last| page.stamp.0 < last.0);
        if page.session.0 != self.session || overtaken || page.after > progress.copied || echo > cx.now() {
            return false;
        }
        (progress.last_page, progress.may_take_until) = (Some(page.stamp), echo + cx.intervals.may_take_for());
        self.leader_witness = page.witness.filter(|_| echo >= self.witness_gone);
        self.rebalance_asked.take_if(|asked| *asked <= echo);
        if page.through > progress.copied {
            (progress.copied, progress.report_at) = (page.through, cx.now());
            page.rows.into_iter().for_each(|row| self.copy_row(cx, row));
        }
        self.progress.is_current = self.progress.copied >= page.latest;
        if self.progress.is_current {
            self.copied_at = Some(echo);
            if let Some(complete) = self.progress.draft.take() {
                self.copy = complete;
                self.reconsider_hand();
            }
        }
        true
    }

    fn copy_row(&mut self, cx: &Context, row: Row) {
        if let Row::Address(address, keeper) = row
            && keeper != self.copy.keepers.get(&address).copied()
        {
            self.reachability.moved(cx.now(), address, keeper);
        }
        let book = self.progress.draft.as_mut().unwrap_or(&mut self.copy);
        if let Row::Address(address, keeper) = row {
            let is_mine = |keeper| matches!(keeper, Some(Keeper::Member(at, _)) if cx.is_me(at));
            let concerns_me = is_mine(keeper) || is_mine(book.keepers.get(&address).copied()) || self.hand.has(address);
            if concerns_me {
                self.changed.insert(address);
                self.progress.refused.remove(&address);
                self.progress.remarks.remove(&address);
            }
        }
        book.write(row);
    }

    /// The kernel would not have it.
    pub fn refuse(&mut self, cx: &mut Context, address: IpAddr) {
        self.progress.refused.insert(address);
        self.let_go(cx, address);
    }

    pub fn let_go(&mut self, cx: &mut Context, address: IpAddr) {
        self.hand.release(cx, vec![address]);
        self.reconsider(address);
        // It may have been the witness.
        self.report_now();
    }

    /// Another host announced `address`. Without the leader's word, a member gives way, unless that host may be deaf.
    pub fn contest(&mut self, cx: &mut Context, rival: Mac, address: IpAddr, in_touch: bool) {
        // A host that answers each announcement with its own is not deaf, whatever it last said.
        let may_be_deaf = cx.reception.may_be_deaf(cx.now(), rival) && !self.hand.is_disputed(cx.now(), address);
        if in_touch || may_be_deaf {
            self.hand.defend(cx.now(), address);
        } else if self.hand.has(address) {
            self.hand.release(cx, vec![address]);
            self.begin_session();
        }
    }

    pub fn drop_all(&mut self, cx: &mut Context, why: Loss) {
        if !self.hand.is_empty() {
            cx.tell(Change::Dropped(self.hand.len(), why));
            self.hand.release(cx, self.hand.addresses().collect());
        }
        self.begin_session();
    }

    /// Releases at once what is no longer this node's, and notes what it is to take.
    pub fn obey(&mut self, cx: &mut Context) {
        if !self.progress.is_current {
            return;
        }
        for (address, _) in self.progress.awaited.extract_if(.., |_, until| cx.timer.due(*until)) {
            self.changed.insert(address);
            self.progress.refused.insert(address);
        }
        let mut lost = Vec::new();
        for address in mem::take(&mut self.changed) {
            if !self.may_keep(cx, address) && self.hand.has(address) {
                lost.push(address);
            }
        }
        let held_twice = lost.iter().any(|address| matches!(self.copy.keepers.get(address), Some(Keeper::Member(..))));
        self.hand.release(cx, lost);
        if held_twice {
            cx.beacon(Beacon::AnnounceAgain);
        }
        if self.progress.remarks.is_empty() && self.progress.obeyed < self.progress.copied {
            self.progress.obeyed = self.progress.copied;
            self.report_now();
        }
    }

    fn may_keep(&mut self, cx: &Context, address: IpAddr) -> bool {
        let (progress, has) = (&mut self.progress, self.hand.has(address));
        progress.to_take.remove(&address);
        progress.awaited.remove(&address);
        progress.remarks.remove(&address);
        let remark = match self.copy.keepers.get(&address) {
            None => return !cx.is_unwanted(address),
            Some(Keeper::Nobody | Keeper::Leaving(_)) => return false,
            Some(Keeper::Member(at, _)) if !cx.is_me(*at) => return false,
            Some(Keeper::Unknown | Keeper::Stranger(_)) if has => Remark::Held,
            Some(Keeper::Unknown | Keeper::Stranger(_)) => return true,
            Some(Keeper::Member(..)) if self.hand.holds(address) => return true,
            Some(Keeper::Member(..)) if progress.refused.contains(&address) => Remark::Refused,
            Some(Keeper::Member(_, dealt_in)) if dealt_in.0 != self.session && !has => Remark::Lacking,
            Some(Keeper::Member(..)) if has || cx.wanted.contains_key(&address) => {
                progress.to_take.insert(address);
                return true;
            }
            Some(Keeper::Member(..)) => {
                progress.awaited.insert(address, cx.now() + WATCH_MAY_LAG);
                return true;
            }
        };
        progress.remarks.insert(address, remark);
        progress.report_at = cx.now();
        true
    }

    /// Long without a leader's word, a member goes by its own list of Services. By then, the leader no longer
    /// relies on its witness.
    pub fn fend_for_itself(&mut self, cx: &mut Context, last_page: BootTime) {
        if self.changed.is_empty() || !cx.timer.due(last_page + KERNEL_OUTLIVES_DAEMON) {
            return;
        }
        let is_lost = |address: &IpAddr| cx.forbids(*address, &cx.settings.name);
        let lost = mem::take(&mut self.changed).into_iter().filter(is_lost).collect();
        self.hand.release(cx, lost);
        self.begin_session();
    }

    /// Takes one batch a turn.
    pub fn take(&mut self, cx: &mut Context) {
        let Progress { is_current, to_take, may_take_until, .. } = &mut self.progress;
        if *is_current && !to_take.is_empty() && cx.now() < *may_take_until {
            let batch = (0..BATCH).map_while(|_| to_take.pop_first()).collect();
            self.hand.take(cx, batch, *may_take_until);
        }
    }

    pub fn report(&mut self, cx: &mut Context, me: Node, leader: IpAddr, fitness: Fitness) {
        let progress = &mut self.progress;
        if !cx.timer.every(&mut progress.report_at, cx.intervals.heartbeat) {
            return;
        }
        let own_remarks = progress.remarks.iter().map(|(address, remark)| (*address, *remark));
        let mut remarks = Vec::from_iter(own_remarks.take(MAX_REMARKS));
        if progress.is_current {
            remarks.extend(self.reachability.remarks(MAX_REMARKS - remarks.len()));
        }
        let report = Report {
            session: Session(self.session),
            stamp: cx.stamp(),
            echo: progress.last_page,
            profile: Profile { mac: me.mac, name: cx.settings.name.clone() },
            fitness,
            copied: progress.copied,
            obeyed: progress.obeyed,
            witness: self.hand.witness(),
            wants_rebalance: self.rebalance_asked.is_some(),
            remarks,
        };
        cx.send(leader, Datagram::Report(report));
    }
}
