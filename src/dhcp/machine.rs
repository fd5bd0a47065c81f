//! One client's state machine, for either family. It does no I/O and reads no clock.
//!
//! Call [`Machine::poll_transmit`] from [`Machine::due`] on, [`Machine::handle_timeout`] when the binding expires, and
//! [`Machine::handle_answer`] with each answer.

use std::net::IpAddr;
use std::time::Duration;

use super::lease::Binding;
use crate::base::{Backoff, BootTime};
use crate::wire::dhcp::{Answer, Grant, Kind, Message};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(32);
const SHORTEST_RETRY: Duration = Duration::from_secs(1);
/// How long to wait for an offer of the wanted address after one of another.
const COLLECT_OFFERS: Duration = Duration::from_millis(500);
const VERIFY_AFTER: Duration = Duration::from_secs(1);
/// RFC 2131, 3.1.
const PAUSE_AFTER_DECLINE: Duration = Duration::from_secs(10);
/// A shorter lease would keep the address coming and going.
const MIN_SECONDS: u32 = 10;
/// A step that answers the server goes before those of other clients, which only wait for a timer.
const AT_ONCE: BootTime = BootTime::from_nanos(0);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Offer {
    server: Vec<u8>,
    address: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Step {
    Discovering,
    /// A better offer may replace this one until the request is sent.
    Requesting(Offer),
    /// A server can offer two nodes that start together two addresses, and keep only the one that is requested last. So a
    /// new address is used only after it has been renewed once.
    Verifying(Binding),
    /// It waits for the time to renew, and then renews.
    Bound(Binding, OnRefusal),
    Declining(Offer),
    Releasing(Offer),
    Released,
}

/// What to do when a renewal is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum OnRefusal {
    /// The server may only have lost its record. After a discovery it would find the address in use, and offer another.
    Request,
    /// The request is the next message.
    RequestNow,
    GiveUp,
}

/// The messages of one kind that have been sent in this step.
struct Transaction {
    id: u32,
    kind: Kind,
    first_sent: BootTime,
    last_sent: BootTime,
}

pub struct Machine {
    step: Step,
    wanted: Option<IpAddr>,
    due: BootTime,
    transaction: Option<Transaction>,
    /// How many messages of this step have been sent.
    tries: u32,
    retries: Backoff,
    /// Slows down the discoveries if each ends in a refusal.
    restarts: Backoff,
    pub problem: Option<String>,
}

impl Machine {
    pub fn new(wanted: Option<IpAddr>, binding: Option<Binding>, due: BootTime) -> Self {
        Self {
            step: binding.map_or(Step::Discovering, |binding| Step::Bound(binding, OnRefusal::Request)),
            wanted,
            due,
            transaction: None,
            tries: 0,
            retries: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
            restarts: Backoff::new(COLLECT_OFFERS, LONGEST_RETRY),
            problem: None,
        }
    }

    /// The lease in force.
    pub fn binding(&self) -> Option<&Binding> {
        if let Step::Bound(binding, _) = &self.step { Some(binding) } else { None }
    }

    /// When it next has something to send.
    pub fn due(&self) -> BootTime {
        self.due
    }

    pub fn awaits_answer(&self) -> bool {
        self.transaction.is_some()
    }

    /// Whether a message of this step has gone unanswered.
    pub fn is_retrying(&self) -> bool {
        self.tries > 1
    }

    pub fn is_released(&self) -> bool {
        self.step == Step::Released
    }

    fn enter(&mut self, step: Step, due: BootTime) {
        (self.step, self.due, self.transaction, self.tries) = (step, due, None, 0);
        self.retries.reset();
    }

    fn bind(&mut self, binding: Binding) {
        (self.wanted, self.problem) = (Some(binding.address), None);
        self.restarts.reset();
        let renews = binding.renews;
        self.enter(Step::Bound(binding, OnRefusal::Request), renews);
    }

    fn start_over(&mut self, problem: String, now: BootTime) {
        self.problem = Some(problem);
        let pause = self.restarts.next_pause();
        self.enter(Step::Discovering, now + pause);
    }

    pub fn handle_timeout(&mut self, now: BootTime) {
        if let Some(binding) = self.binding().filter(|binding| now >= binding.expires) {
            self.start_over(format!("the lease of {} has expired, as no DHCP server renewed it", binding.address), now);
        }
    }

    pub fn poll_transmit(&mut self, now: BootTime) -> Option<Message> {
        if now < self.due {
            return None;
        }
        let (kind, offer, longest_wait) = match self.step.clone() {
            Step::Discovering => (Kind::Discover, None, LONGEST_RETRY),
            // By now, another node may have been given another address, which a late request would replace.
            Step::Requesting(_) if self.tries > 0 => {
                self.start_over("the DHCP server made an offer, but did not answer the request for it".into(), now);
                return None;
            }
            Step::Requesting(offer) => (Kind::Request, Some(offer), LONGEST_RETRY),
            Step::Verifying(binding) if self.tries > 0 => {
                self.bind(binding);
                return None;
            }
            Step::Verifying(binding) => (Kind::Renew, Some(offer_of(&binding)), VERIFY_AFTER),
            Step::Bound(binding, on_refusal) => {
                // A server that has lost its record may ignore a renewal.
                let kind = match on_refusal == OnRefusal::RequestNow || self.tries % 3 == 2 {
                    true => Kind::Request,
                    false if binding.is_rebinding(now) => Kind::Rebind,
                    false => Kind::Renew,
                };
                (kind, Some(offer_of(&binding)), (binding.expires - now) / 2)
            }
            Step::Declining(offer) => (Kind::Decline, Some(offer), LONGEST_RETRY),
            Step::Releasing(offer) => (Kind::Release, Some(offer), LONGEST_RETRY),
            Step::Released => return None,
        };
        let (id, first_sent) = match self.transaction.take().filter(|transaction| transaction.kind == kind) {
            Some(transaction) => (transaction.id, transaction.first_sent),
            None => (fastrand::u32(..1 << 24), now),
        };
        self.transaction = Some(Transaction { id, kind, first_sent, last_sent: now });
        self.tries = self.tries.saturating_add(1);
        self.due = now + self.retries.next_pause().min(longest_wait).max(SHORTEST_RETRY);
        match kind {
            Kind::Decline => self.enter(Step::Discovering, now + PAUSE_AFTER_DECLINE),
            Kind::Release => self.enter(Step::Released, now),
            _ if self.tries > 2 => _ = self.problem.get_or_insert_with(|| "no DHCP server answers".into()),
            _ => {}
        }
        let (address, server) = offer.map_or((self.wanted, Vec::new()), |offer| (Some(offer.address), offer.server));
        Some(Message { kind, transaction: id, elapsed: now - first_sent, address, server })
    }

    /// `admit` says why the node must not have an address.
    pub fn handle_answer(&mut self, answer: &Answer, admit: impl Fn(IpAddr) -> Result<(), String>, now: BootTime) {
        let Some(transaction) = &self.transaction else { return };
        let (kind, asked) = (transaction.kind, transaction.last_sent);
        if answer.transaction != transaction.id || answer.is_offer != (kind == Kind::Discover) {
            return;
        }
        let wanted = answer.grants.iter().find(|grant| Some(grant.address) == self.wanted);
        let Some(&grant) = wanted.or(answer.grants.first()) else { return self.handle_refusal(answer, kind, now) };
        if let Err(why) = self.check(grant, answer, admit) {
            self.problem = Some(format!("a DHCP server gives {}, which {why}", grant.address));
        } else if answer.is_offer {
            self.handle_offer(Offer { server: answer.server.clone(), address: grant.address }, now);
        } else {
            let binding = Binding::granted(grant, answer.server.clone(), asked);
            match self.wanted.replace(grant.address) == Some(grant.address) {
                true => self.bind(binding),
                false => self.enter(Step::Verifying(binding), now + VERIFY_AFTER),
            }
        }
    }

    fn check(&self, grant: Grant, answer: &Answer, admit: impl Fn(IpAddr) -> Result<(), String>) -> Result<(), String> {
        match grant.address {
            _ if grant.seconds < MIN_SECONDS => {
                Err(format!("is leased for {} s, and vipd needs at least {MIN_SECONDS} s", grant.seconds))
            }
            // The node's own addresses may be gone for a moment, which must not end a lease.
            address if self.binding().is_some_and(|binding| binding.address == address) => Ok(()),
            address if answer.hosts.contains(&address) => Err("is the server's own address or a router's".into()),
            address => admit(address),
        }
    }

    /// Among several servers, all nodes choose the same.
    fn handle_offer(&mut self, offer: Offer, now: BootTime) {
        match &self.step {
            _ if Some(offer.address) == self.wanted => self.enter(Step::Requesting(offer), AT_ONCE),
            Step::Requesting(best) if best.server <= offer.server => {}
            Step::Requesting(_) => self.step = Step::Requesting(offer),
            _ => (self.step, self.due, self.tries) = (Step::Requesting(offer), now + COLLECT_OFFERS, 0),
        }
    }

    fn handle_refusal(&mut self, answer: &Answer, kind: Kind, now: BootTime) {
        let refused = match self.step.clone() {
            Step::Discovering => return self.problem = Some("the DHCP server has no address to give".into()),
            Step::Requesting(offer) if kind == Kind::Request && offer.server == answer.server => offer.address,
            Step::Verifying(binding) if binding.server == answer.server => binding.address,
            Step::Bound(binding, on_refusal) if binding.server == answer.server || kind == Kind::Rebind => {
                if on_refusal == OnRefusal::Request && kind != Kind::Request {
                    return self.enter(Step::Bound(binding, OnRefusal::RequestNow), AT_ONCE);
                }
                binding.address
            }
            _ => return,
        };
        self.start_over(format!("the DHCP server has refused {refused}"), now);
    }

    /// Whether the server has made an offer that is still to be requested. That goes before other clients' messages.
    pub fn is_urgent(&self) -> bool {
        self.tries == 0 && matches!(self.step, Step::Requesting(_) | Step::Verifying(_))
    }

    /// Sends the next message now. If a renewal is refused then, the server has chosen another node's address.
    pub fn confirm(&mut self) {
        match self.step.clone() {
            Step::Bound(binding, _) => self.enter(Step::Bound(binding, OnRefusal::GiveUp), AT_ONCE),
            _ => self.retry_now(),
        }
    }

    /// Repeats an unanswered discovery or renewal without waiting for its time.
    pub fn retry_now(&mut self) {
        if self.awaits_answer() && matches!(self.step, Step::Discovering | Step::Bound(..)) {
            self.due = AT_ONCE;
        }
    }

    pub fn decline(&mut self) {
        if let Some(offer) = self.binding().map(offer_of) {
            self.problem = Some(format!("{} was declined, as another host answers for it", offer.address));
            self.wanted = None;
            self.enter(Step::Declining(offer), AT_ONCE);
        }
    }

    pub fn release(&mut self) {
        let step = match &self.step {
            Step::Bound(binding, _) | Step::Verifying(binding) => Step::Releasing(offer_of(binding)),
            _ => Step::Released,
        };
        self.enter(step, AT_ONCE);
    }
}

fn offer_of(binding: &Binding) -> Offer {
    Offer { server: binding.server.clone(), address: binding.address }
}
