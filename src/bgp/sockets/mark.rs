//! Shows the other vipd processes on a node which routers this one is connected to, so that one whose session is
//! refused can say why.
//!
//! A mark is an abstract Unix socket of which only the name matters. Any user can take such a name, so it only ever
//! adds to a message.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use crate::net::socket::listening;

/// The kernel's limit for an abstract name.
const MAX_NAME: usize = 107;

fn prefix(router: &str) -> String {
    format!("vipd/bgp/{router}/")
}

/// The mark lasts until it is dropped. `serves` says what this process is for.
pub fn set(router: &str, serves: &str) -> Option<UnixListener> {
    let name = Vec::from_iter(prefix(router).bytes().chain(serves.bytes()).take(MAX_NAME));
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()
}

/// What another process that is connected to the router is for.
pub fn find(router: &str) -> Option<String> {
    let prefix = prefix(router);
    let serves = |name: &str| Some(name.strip_prefix(&prefix)?.escape_debug().to_string());
    listening(serves).ok()?.pop()
}
