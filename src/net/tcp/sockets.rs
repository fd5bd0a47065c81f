//! Lists and destroys TCP sockets, through `sock_diag`.

use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;

use crate::net::netlink::{Batch, Netlink};
use crate::wire::Reader;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
/// The size of `inet_diag_sockid`: two ports, two addresses, a link and a cookie.
const ID_LEN: usize = 48;

/// `SYN_SENT` and `SYN_RECV`, in which the other end's address may be forged.
const CONNECTING: u32 = 1 << 2 | 1 << 3;
/// `ESTABLISHED`, and the states in which the other end may still be waiting.
const CONNECTED: u32 = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8 | 1 << 9 | 1 << 11;

#[derive(Clone, Copy)]
pub struct Socket {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub is_connected: bool,
    family: u8,
    id: [u8; ID_LEN],
}

/// Sockets that listen are left out, as a service that listens on a VIP must be there when the VIP returns.
pub fn list(mut each: impl FnMut(Socket)) -> io::Result<()> {
    let netlink = Netlink::sock_diag()?;
    // An IPv6 socket can carry an IPv4 connection.
    for family in [libc::AF_INET as u8, libc::AF_INET6 as u8] {
        let request = request(family, &[0; ID_LEN]);
        netlink
            .dump(SOCK_DIAG_BY_FAMILY, &request, |message| parse(message.payload).into_iter().for_each(&mut each))?;
    }
    Ok(())
}

pub fn destroy(sockets: &[Socket]) -> io::Result<()> {
    let mut batch = Batch::default();
    sockets.iter().for_each(|socket| batch.push_bytes(SOCK_DESTROY, 0, &request(socket.family, &socket.id)));
    // It has closed since, or went with its other end.
    Netlink::sock_diag()?.execute_in_parts(&batch, |_, error| matches!(error, Errno::NOENT | Errno::STALE))
}

/// An `inet_diag_req_v2`.
fn request(family: u8, id: &[u8; ID_LEN]) -> Vec<u8> {
    [&[family, libc::IPPROTO_TCP as u8, 0, 0][..], &(CONNECTING | CONNECTED).to_ne_bytes(), id].concat()
}

/// Reads an `inet_diag_msg`.
fn parse(message: &[u8]) -> Option<Socket> {
    let mut reader = Reader(message);
    let ([family, state, _, _], id) = (reader.array()?, reader.array()?);
    let mut reader = Reader(&id);
    let (local_port, remote_port) = (reader.u16()?, reader.u16()?);
    let mut address = || match i32::from(family) {
        libc::AF_INET => reader.bytes(16)?.first_chunk::<4>().copied().map(IpAddr::from),
        _ => reader.address(),
    };
    let (local, remote) = (SocketAddr::new(address()?, local_port), SocketAddr::new(address()?, remote_port));
    Some(Socket { local, remote, is_connected: CONNECTED.checked_shr(state.into())? & 1 == 1, family, id })
}
