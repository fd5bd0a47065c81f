//! The listening sockets, and the options of their connections.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, TcpKeepalive, Type};

const BACKLOG: i32 = 4096;

/// Ends an idle connection within a minute of its peer's disappearance.
pub const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10)).with_retries(3);

pub fn tcp_socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

/// Accepted sockets inherit the options.
pub fn listen(address: SocketAddr) -> io::Result<Socket> {
    let socket = tcp_socket(address)?;
    socket.set_tcp_keepalive(&KEEPALIVE)?;
    socket.set_reuse_address(true)?;
    // During a rollout the new instance listens beside the old. The kernel allows that only to the same user.
    socket.set_reuse_port(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    // The port's other listener may have had it to itself since an earlier rollout.
    let _ = steer(&socket, Steering::Shared);
    Ok(socket)
}

/// Who gets the new connections while two instances listen on one port. The kernel numbers the listeners from the
/// oldest, and shares the connections if none has the number.
#[derive(Clone, Copy)]
pub enum Steering {
    Shared = -1,
    ToNewer = 1,
}

/// The setting belongs to the port, and so outlasts the listener that made it.
pub fn steer(listener: &Socket, steering: Steering) -> io::Result<()> {
    let mut answer = libc::sock_filter { code: (libc::BPF_RET | libc::BPF_K) as u16, jt: 0, jf: 0, k: steering as u32 };
    Ok(setsockopt(listener, sockopt::AttachReusePortCbpf, &libc::sock_fprog { len: 1, filter: &raw mut answer })?)
}

/// Gives a listener that was made elsewhere the options that its connections need.
pub fn adopt(listener: TcpListener) -> io::Result<Socket> {
    let socket = Socket::from(listener);
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&KEEPALIVE)?;
    Ok(socket)
}

/// Makes closing the socket reset its connection, so that the peer does not mistake a failure for an orderly close.
pub fn reset_on_close(socket: &Socket) {
    let _ = socket.set_linger(Some(Duration::ZERO));
}
