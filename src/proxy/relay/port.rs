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
    if address.ip().is_loopback() {
        // The loopback link is never congested, but a host's default of BBR would pace it with a timer for each packet.
        // Every kernel has Reno, and allows it to every user.
        let _ = socket.set_tcp_congestion(b"reno");
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    delay_acks(&socket);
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
    delay_acks(&socket);
    Ok(socket)
}

/// Lets a new connection's first ACKs go with its data, as later ones do. That saves a packet to the client and two to
/// the server, where the client's greeting completes the handshake. If no greeting comes, the ACK goes after 200 ms.
///
/// It must come after `listen`, which clears it, or before `connect`.
pub fn delay_acks(socket: &Socket) {
    let _ = socket.set_tcp_quickack(false);
}

/// Makes closing the socket reset its connection, so that the peer does not mistake a failure for an orderly close.
pub fn reset_on_close(socket: &Socket) {
    let _ = socket.set_linger(Some(Duration::ZERO));
}

#[cfg(test)]
mod in_a_namespace {
    use std::net::TcpStream;

    use super::*;
    use crate::net::sandbox;

    /// Also returns the client, to keep it open. Its FIN would change how the accepted socket sends ACKs.
    fn accept_one(listener: &Socket) -> (Socket, TcpStream) {
        let client = TcpStream::connect(listener.local_addr().unwrap().as_socket().unwrap()).unwrap();
        listener.set_nonblocking(false).unwrap();
        (listener.accept().unwrap().0, client)
    }

    #[test]
    #[ignore = "needs a network namespace: tests/run runs it"]
    fn connections_inherit_their_options_from_either_kind_of_listener() {
        sandbox::enter();
        let own = listen("127.0.0.1:7445".parse().unwrap()).unwrap();
        let adopted = adopt(TcpListener::bind("127.0.0.1:7446").unwrap()).unwrap();
        for (accepted, _client) in [&own, &adopted].map(accept_one) {
            assert!(accepted.tcp_nodelay().unwrap() && accepted.keepalive().unwrap());
            assert!(!accepted.tcp_quickack().unwrap());
        }
    }

    /// A balancer's listener has a loopback address too, but its clients are on other hosts.
    #[test]
    #[ignore = "needs a network namespace: tests/run runs it"]
    fn only_clients_on_the_loopback_link_lose_the_hosts_congestion_control() {
        sandbox::enter();
        let congestion = |listener: io::Result<Socket>| accept_one(&listener.unwrap()).0.tcp_congestion().unwrap();
        let default = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap().tcp_congestion().unwrap();
        assert!(congestion(listen("127.0.0.1:7445".parse().unwrap())).starts_with(b"reno\0"));
        assert_eq!(congestion(listen("0.0.0.0:7446".parse().unwrap())), default);
        assert_eq!(congestion(adopt(TcpListener::bind("127.0.0.1:7447").unwrap())), default);
    }
}
