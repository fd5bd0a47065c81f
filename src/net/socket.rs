//! What several kinds of socket need.

use std::os::fd::AsFd;
use std::{fs, io, thread};

use rustix::net::sockopt;

/// Only `CAP_NET_ADMIN` over the whole machine may exceed the system's limit. Without it, that limit applies.
pub fn set_receive_buffer(socket: impl AsFd, size: usize) -> io::Result<()> {
    let forced = sockopt::set_socket_recv_buffer_size_force(&socket, size);
    Ok(forced.or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, size))?)
}

pub fn set_send_buffer(socket: impl AsFd, size: usize) -> io::Result<()> {
    let forced = sockopt::set_socket_send_buffer_size_force(&socket, size);
    Ok(forced.or_else(|_| sockopt::set_socket_send_buffer_size(&socket, size))?)
}

/// The abstract Unix sockets in this network namespace whose names `parse` knows, whoever owns them.
pub fn listening<T>(parse: impl Fn(&str) -> Option<T>) -> io::Result<Vec<T>> {
    const LISTENING: &str = "00010000";
    let table = fs::read("/proc/self/net/unix")?;
    let name = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, _, _, LISTENING, _, _, _, name] => parse(name.strip_prefix('@')?),
        _ => None,
    };
    Ok(String::from_utf8_lossy(&table).lines().filter_map(name).collect())
}

/// Closing a packet socket or a tap link blocks for tens of milliseconds, which an event loop must not.
pub fn close_in_background<T: Send + 'static>(sockets: impl IntoIterator<Item = T>) {
    let sockets = Vec::from_iter(sockets);
    if !sockets.is_empty() {
        // If no thread can be started, they are closed here.
        let _ = thread::Builder::new().name("close".into()).spawn(move || drop(sockets));
    }
}
