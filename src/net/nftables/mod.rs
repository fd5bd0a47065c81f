//! nftables over netlink, with no `nft` program.
//!
//! Administrators save the output of `nft list ruleset` and load it again, so every rule must be one that `nft` can
//! print and read back, and must do no harm without its vipd.
//!
//! A commit waits for any other program's, and kube-proxy's can take seconds. So keep these calls, and the dropping
//! of a table, off the threads that must stay prompt.

mod listing;
mod marks;
mod nat;
mod networks;
mod rule;

use std::io;
use std::net::IpAddr;

use rtnetlink::packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL};

pub use self::listing::Fingerprint;
pub use self::nat::SOURCE_NAT_PRIORITY;
pub use self::networks::{MAX_NETWORKS, disjoint};
use self::rule::protocol_family;
pub use self::rule::{Field, Rule};
use super::attributes::Attributes;
use super::netlink::{Batch, Netlink};
use crate::base::Family;

/// The most elements for one transaction, which must fit in an attribute and in the socket's buffer.
pub const MAX_ELEMENTS: usize = 1000;
/// The most elements in a set that packets fill. The kernel's default is too few, as it counts expired ones for a while.
const MAX_FILLED_BY_PACKETS: u32 = 1 << 20;
const TABLE_FLAGS: u16 = 2;

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

#[derive(Clone, Copy)]
pub enum Hook {
    Prerouting = 0,
    Input = 1,
    Output = 3,
    Postrouting = 4,
}

/// Who fills a set.
#[derive(Clone, Copy)]
pub enum Filled {
    ByTransactions,
    /// By [`Rule::refresh`], with elements that expire.
    ByPackets,
    /// By [`Transaction::add_networks`].
    WithNetworks,
}

#[derive(Debug, thiserror::Error)]
#[error("nftables refused: {cause}{}", advice(cause))]
pub struct Refusal {
    #[from]
    cause: io::Error,
}

fn advice(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EPERM) => ". vipd needs CAP_NET_ADMIN",
        Some(libc::ENOENT | libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::EINVAL) => {
            ". It takes the modules nf_tables, nft_ct and nft_fib_inet. Balancing also takes nft_tproxy, NAT takes \
             nft_nat and nft_chain_nat, and both take Linux 5.13 or later"
        }
        _ => "",
    }
}

/// vipd's are of the family `inet`, which sees both IPv4 and IPv6.
pub struct Table {
    family: Option<Family>,
    netlink: Netlink,
    name: String,
    is_owned: bool,
}

impl Table {
    /// A table that is owned by its socket: nobody else can change or flush it, and the kernel removes it when the
    /// process ends (P8). The name has the socket's number, so that each vipd on a node has a table of its own.
    ///
    /// The name ends in a space, which `nft` prints but does not read. So a saved copy names another table, and that
    /// ends with the `nft` that loads it. If it named this one, the kernel would refuse the administrator's whole file.
    pub fn create(purpose: &str) -> Result<Self, Refusal> {
        const OWNED: u32 = 2;
        let netlink = Netlink::netfilter()?;
        let table =
            Self { name: format!("vipd-{purpose}-{} ", netlink.port()?), netlink, is_owned: true, family: None };
        let mut transaction = table.transaction();
        transaction.push(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE | NLM_F_EXCL, |table| table.number(TABLE_FLAGS, OWNED));
        transaction.commit()?;
        Ok(table)
    }

    /// A table that outlasts the process, and that any program can change. It need not exist before
    /// [`Transaction::reset_table`].
    pub fn persistent(purpose: &str) -> Result<Self, Refusal> {
        Ok(Self { name: format!("vipd-{purpose}"), netlink: Netlink::netfilter()?, is_owned: false, family: None })
    }

    /// Another program's table, which need not exist.
    pub fn foreign(family: Family, name: &str) -> Result<Self, Refusal> {
        Ok(Self { name: name.into(), netlink: Netlink::netfilter()?, is_owned: false, family: Some(family) })
    }

    pub fn is_owned(&self) -> bool {
        self.is_owned
    }

    pub fn delete(self) -> Result<(), Refusal> {
        let mut transaction = self.transaction();
        // Deleting a table that does not exist would fail.
        transaction.reset_table();
        transaction.push(libc::NFT_MSG_DELTABLE, 0, |table| table);
        transaction.commit()
    }

    pub fn transaction(&self) -> Transaction<'_> {
        let mut transaction = Transaction { table: self, batch: Batch::default() };
        transaction.mark(libc::NFNL_MSG_BATCH_BEGIN);
        transaction
    }

    /// In every kind of message, the first attribute names the table.
    fn payload(&self, fill: impl FnOnce(Attributes) -> Attributes) -> Vec<u8> {
        let attributes = fill(Attributes::new().text(1, &self.name));
        [&[self.family.map_or(libc::NFPROTO_INET as u8, protocol_family), 0, 0, 0], attributes.as_bytes()].concat()
    }
}

fn message_type(kind: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16
}

/// Changes that take effect together, or not at all.
#[must_use]
pub struct Transaction<'a> {
    table: &'a Table,
    batch: Batch,
}

impl Transaction<'_> {
    /// Makes sure that the table exists and is not dormant, and removes its rules. Its chains and sets stay.
    pub fn reset_table(&mut self) {
        if !self.table.is_owned {
            self.push(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, |table| table.number(TABLE_FLAGS, 0));
        }
        self.push(libc::NFT_MSG_DELRULE, 0, |all| all);
    }

    /// A chain that lets pass whatever its rules do not drop. The lowest priority sees a packet first, and among
    /// equals the newest does.
    pub fn add_chain(&mut self, name: &str, hook: Hook, priority: i32, rules: impl IntoIterator<Item = Rule>) {
        self.add_base_chain(name, "filter", hook, priority);
        self.add_rules(name, rules);
    }

    fn add_base_chain(&mut self, name: &str, kind: &str, hook: Hook, priority: i32) {
        let [chain_name, chain_hook, chain_type] = [3, 4, 7];
        let [hook_number, hook_priority] = [1, 2];
        self.push(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE, |chain| {
            let hook = Attributes::new().number(hook_number, hook as u32).number(hook_priority, priority as u32);
            chain.text(chain_name, name).nested(chain_hook, hook).text(chain_type, kind)
        });
    }

    /// A chain that sees only what [`Rule::go_to`] sends to it.
    pub fn add_regular_chain(&mut self, name: &str, rules: impl IntoIterator<Item = Rule>) {
        const NAME: u16 = 3;
        self.push(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE, |chain| chain.text(NAME, name));
        self.add_rules(name, rules);
    }

    fn add_rules(&mut self, name: &str, rules: impl IntoIterator<Item = Rule>) {
        let [rule_chain, rule_expressions] = [2, 4];
        for rule in rules {
            self.push(libc::NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND, |message| {
                message.text(rule_chain, name).nested(rule_expressions, rule.into_expressions())
            });
        }
    }

    /// Its rules go with it.
    pub fn delete_chain(&mut self, name: &str) {
        const NAME: u16 = 3;
        self.push(libc::NFT_MSG_DELCHAIN, 0, |chain| chain.text(NAME, name));
    }

    /// A set whose elements each have a value for every field of `key`.
    pub fn add_set(&mut self, name: &str, key: &[Field], filled: Filled) {
        let [set_name, set_flags, key_type, key_len, description, set_id] = [2, 3, 4, 5, 9, 10];
        let size = 1;
        let flags = match filled {
            Filled::ByTransactions => 0,
            Filled::WithNetworks => libc::NFT_SET_INTERVAL as u32,
            Filled::ByPackets => (libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL) as u32,
        };
        let len = match key {
            [field] => field.len(),
            _ => key.iter().map(|field| field.len().next_multiple_of(4)).sum(),
        };
        let data_type = key.iter().fold(0, |types, field| types << 6 | field.data_type());
        self.push(libc::NFT_MSG_NEWSET, NLM_F_CREATE, |set| {
            // The kernel insists on an id, but looks for the name first.
            let set = set.text(set_name, name).number(set_id, 0).number(set_flags, flags);
            let set = set.number(key_type, data_type).number(key_len, len);
            match filled {
                Filled::ByTransactions | Filled::WithNetworks => set,
                Filled::ByPackets => set.nested(description, Attributes::new().number(size, MAX_FILLED_BY_PACKETS)),
            }
        });
    }

    /// In a key of several fields, each is padded to four bytes.
    pub fn add_elements(&mut self, set: &str, keys: &[Vec<u8>]) {
        self.elements(libc::NFT_MSG_NEWSETELEM, NLM_F_CREATE, set, keys);
    }

    pub fn delete_elements(&mut self, set: &str, keys: &[Vec<u8>]) {
        self.elements(libc::NFT_MSG_DELSETELEM, 0, set, keys);
    }

    pub fn commit(mut self) -> Result<(), Refusal> {
        self.mark(libc::NFNL_MSG_BATCH_END);
        Ok(self.table.netlink.execute(&self.batch, |_, _| false)?)
    }

    fn elements(&mut self, kind: i32, flags: u16, set: &str, keys: &[Vec<u8>]) {
        let [list_set, list_elements, element_key] = [2, 3, 1];
        let elements = keys.iter().map(|key| Attributes::new().value(element_key, key));
        let elements = elements.fold(Attributes::new(), Attributes::item);
        self.push(kind, flags, |list| list.text(list_set, set).nested(list_elements, elements));
    }

    fn push(&mut self, kind: i32, flags: u16, fill: impl FnOnce(Attributes) -> Attributes) {
        self.batch.push_bytes(message_type(kind), flags, &self.table.payload(fill));
    }

    fn mark(&mut self, kind: i32) {
        self.batch.push_bytes(kind as u16, 0, &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]);
    }
}
