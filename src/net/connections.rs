//! Destroys this node's TCP connections that use a VIP which has left it. They could only hang.

use std::io;
use std::net::IpAddr;

use super::netlink::{Batch, Netlink};
use crate::wire::Reader;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
/// The size of `inet_diag_sockid`: two ports, two addresses, a link and a cookie.
const ID_LEN: usize = 48;
/// Established, connecting and closing. A service that listens on the VIP must be there when the VIP returns.
const STATES: u32 = 1 << 1 | 1 << 2 | 1 << 3 | 1 << 4 | 1 << 5 | 1 << 8 | 1 << 9 | 1 << 11;

/// Returns how many were destroyed. It walks every TCP socket, so keep it off the election's thread.
///
/// Only sockets whose own address is a VIP go. A connection from this node to its own VIP has that at both ends,
/// and one that was made to the next holder has not.
pub fn reset_connections(vips: &[IpAddr]) -> io::Result<usize> {
    let netlink = Netlink::sock_diag()?;
    let mut destroyed = 0;
    // An IPv6 socket can carry an IPv4 connection.
    for family in [libc::AF_INET as u8, libc::AF_INET6 as u8] {
        let mut found = Vec::new();
        netlink.dump(SOCK_DIAG_BY_FAMILY, &request(family, &[0; ID_LEN]), |message| {
            let id = message.payload.get(4..).and_then(<[u8]>::first_chunk::<ID_LEN>);
            found.extend(id.filter(|id| local_address(family, id).is_some_and(|local| vips.contains(&local))).copied());
        })?;
        for id in found {
            let mut batch = Batch::default();
            batch.push_bytes(SOCK_DESTROY, 0, &request(family, &id));
            match netlink.execute(&batch, |_, _| false) {
                Ok(()) => destroyed += 1,
                // It has closed since, or went with its other end.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE)) => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(destroyed)
}

/// An `inet_diag_req_v2`.
fn request(family: u8, id: &[u8; ID_LEN]) -> Vec<u8> {
    [&[family, libc::IPPROTO_TCP as u8, 0, 0][..], &STATES.to_ne_bytes(), id].concat()
}

fn local_address(family: u8, id: &[u8; ID_LEN]) -> Option<IpAddr> {
    let mut reader = Reader(&id[4..]);
    if family == libc::AF_INET as u8 { reader.array::<4>().map(IpAddr::from) } else { reader.address() }
}
