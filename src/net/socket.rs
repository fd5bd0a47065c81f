//! What several kinds of socket need.

use std::os::fd::AsFd;
use std::{io, thread};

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

/// Closing a packet socket or a tap link blocks for tens of milliseconds, which an event loop must not.
pub fn close_in_background<T: Send + 'static>(sockets: impl IntoIterator<Item = T>) {
    let sockets = Vec::from_iter(sockets);
    if !sockets.is_empty() {
        // If no thread can be started, they are closed here.
        let _ = thread::Builder::new().name("close".into()).spawn(move || drop(sockets));
    }
}
