//! The connection to a router.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use socket2::{Protocol, Socket, TcpKeepalive, Type};

use super::explain;
use crate::bgp::error::SessionError;
use crate::bgp::session::LocalAddresses;
use crate::config::BgpPeer;
use crate::net;
use crate::net::sys;

/// Room for some 200,000 IPv6 routes. A router that lets more pile up is not reading.
const MAX_UNSENT: usize = 4 << 20;
/// The longest that a connection goes without a packet.
const IDLE: Duration = Duration::from_secs(30);
/// Enough to empty the kernel's largest receive buffer.
const READS_BEFORE_CLOSING: usize = 512;

pub struct Connection {
    socket: Socket,
    pub router: SocketAddr,
    unsent: Vec<u8>,
}

impl Connection {
    /// Starts to connect. The socket becomes writable when that has ended, either way.
    pub fn dial(peer: &BgpPeer, address: IpAddr, hold_time: Duration) -> io::Result<Self> {
        Self::start(peer, address, hold_time, |_| Ok(()))
    }

    /// The same, but the router's program never sees the connection if it is dropped within 200 ms of being made: the
    /// kernel holds back the handshake's last ACK, and then sends a reset. With graceful restart, a router would take a
    /// second connection from this node as the end of the first.
    pub fn half_open(peer: &BgpPeer, address: IpAddr, hold_time: Duration) -> io::Result<Self> {
        Self::start(peer, address, hold_time, |socket| {
            socket.set_tcp_quickack(false)?;
            socket.set_linger(Some(Duration::ZERO))
        })
    }

    fn start(
        peer: &BgpPeer,
        address: IpAddr,
        hold_time: Duration,
        prepare: fn(&Socket) -> io::Result<()>,
    ) -> io::Result<Self> {
        let router = SocketAddr::new(address, peer.port);
        let socket = super::open(router, Type::STREAM, Protocol::TCP, peer.link.as_deref())?;
        prepare(&socket)?;
        socket.set_tcp_nodelay(true)?;
        // The send hold timer of RFC 9687, kept by the kernel.
        socket.set_tcp_user_timeout(Some(hold_time * 2))?;
        // A router that asks for a hold time of zero is sent nothing else that would show it to be gone.
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(hold_time.min(IDLE)).with_interval(IDLE))?;
        if let Some(password) = &peer.password {
            sys::set_tcp_md5(socket.as_fd(), address, password.expose())
                .map_err(|error| explain("the kernel refused the TCP MD5 password", &error))?;
        }
        if let Some(source) = peer.source {
            let bound = socket.bind(&SocketAddr::new(source, 0).into());
            bound.map_err(|error| explain(&format!("cannot use the source address {source}"), &error))?;
        }
        match socket.connect(&router.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(Self { socket, router, unsent: Vec::new() }),
        }
    }

    /// This node's address, once the connection is made.
    pub fn connected(&self) -> io::Result<Option<IpAddr>> {
        match self.socket.take_error()? {
            Some(error) => Err(error),
            None if self.socket.peer_addr().is_err() => Ok(None),
            None => Ok(self.socket.local_addr()?.as_socket().map(|local| local.ip())),
        }
    }

    /// Returns no bytes if none are waiting.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Result<&'a [u8], SessionError> {
        match (&self.socket).read(buffer) {
            Ok(0) => Err(SessionError::Closed),
            Ok(length) => Ok(&buffer[..length]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(&[]),
            Err(error) => Err(session_error(&error)),
        }
    }

    /// Sends what the kernel will take of anything left over and then `bytes`, and keeps the rest.
    pub fn send(&mut self, bytes: &[u8]) -> Result<(), SessionError> {
        self.unsent.extend_from_slice(bytes);
        if self.has_unsent() {
            match self.socket.send_with_flags(&self.unsent, libc::MSG_NOSIGNAL) {
                Ok(length) => self.unsent = self.unsent.split_off(length),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(session_error(&error)),
            }
        }
        match self.unsent.len() {
            ..=MAX_UNSENT => Ok(()),
            _ => Err(SessionError::Transport("the router does not read what it is sent".into())),
        }
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Tells the router that nothing more will be sent. What it sends can still be read.
    pub fn shut_down(&self) {
        self.socket.shutdown(Shutdown::Write).ok();
    }

    /// Closing with input unread would reset the connection, and the router might never see the NOTIFICATION.
    pub fn close(self, buffer: &mut [u8]) {
        self.shut_down();
        for _ in 0..READS_BEFORE_CLOSING {
            if !matches!(self.receive(buffer), Ok([_, ..])) {
                break;
            }
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub fn session_error(error: &io::Error) -> SessionError {
    match error.kind() {
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => SessionError::Closed,
        ErrorKind::ConnectionRefused => SessionError::Transport("the router refused the connection".into()),
        ErrorKind::HostUnreachable => SessionError::Transport("the router cannot be reached".into()),
        ErrorKind::NetworkUnreachable => SessionError::Transport("this node has no route to the router".into()),
        _ => SessionError::Transport(error.to_string()),
    }
}

/// Finds the node's other addresses on the session's link.
pub fn local(address: IpAddr, link: Option<&str>) -> LocalAddresses {
    let mut local = LocalAddresses { address, link_v4: None, link_v6: None };
    for other in net::lasting_addresses_beside(address, link).unwrap_or_default() {
        match other {
            IpAddr::V4(v4) => local.link_v4 = local.link_v4.or(Some(v4)),
            IpAddr::V6(v6) => local.link_v6 = local.link_v6.or(Some(v6)),
        }
    }
    local
}
