//! The calling end of the control socket.

use std::io;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::trust::Peer;
use super::{Connection, ControlAddress, PREFIX, RELOAD_DEADLINE, Reply, Request, SocketName};
use crate::net::socket::listening;

const RETRY_AFTER: Duration = Duration::from_millis(20);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot talk to the vipd for {0}: {1}")]
    Io(ControlAddress, io::Error),
    #[error(
        "the control socket for {0} belongs to user {1}, whose process cannot be verified as a vipd\n  \
         See which it is: ss -xlp | grep @{PREFIX}"
    )]
    Untrusted(ControlAddress, u32),
    #[error("the vipd for {0} does not answer\n  Its process may be stopped or starved. See its log.")]
    Silent(ControlAddress),
}

impl Error {
    /// The daemon has too many callers: it hung up, or its queue is full.
    fn is_busy(&self) -> bool {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
        matches!(self, Self::Io(_, cause) if matches!(cause.kind(), BrokenPipe | ConnectionReset | UnexpectedEof | WouldBlock))
    }
}

/// Every socket that is named like a group's.
pub(in crate::daemon) fn socket_names() -> io::Result<Vec<SocketName>> {
    listening(SocketName::parse)
}

/// The groups and processes that have a control socket in this network namespace.
pub fn discover() -> io::Result<Vec<ControlAddress>> {
    control_sockets(|socket| !matches!(socket, ControlAddress::Daemon(_)))
}

/// The daemons in this network namespace, spares included.
pub fn daemons() -> io::Result<Vec<ControlAddress>> {
    control_sockets(|socket| matches!(socket, ControlAddress::Daemon(_)))
}

fn control_sockets(is_wanted: fn(&ControlAddress) -> bool) -> io::Result<Vec<ControlAddress>> {
    let mut sockets = listening(ControlAddress::parse)?;
    sockets.retain(is_wanted);
    sockets.sort();
    sockets.dedup();
    Ok(sockets)
}

pub(in crate::daemon) async fn connect(name: impl Into<SocketName>) -> Result<Connection, Error> {
    let name = name.into();
    open(name.path(), name.lead.into()).await
}

async fn open(path: String, socket: ControlAddress) -> Result<Connection, Error> {
    let stream = UnixStream::connect(path).await.map_err(|error| Error::Io(socket, error))?;
    match Peer::of(&stream).map_err(|error| Error::Io(socket, error))? {
        peer if peer.may_be_a_daemon() => Ok(Connection::new(stream)),
        peer => Err(Error::Untrusted(socket, peer.user)),
    }
}

/// `None` for a daemon that this PID namespace cannot see.
pub async fn pid_of(socket: ControlAddress) -> Result<Option<u32>, Error> {
    let Connection(stream) = open(socket.path(), socket).await?;
    Peer::of(stream.get_ref()).map(|peer| peer.pid).map_err(|error| Error::Io(socket, error))
}

pub async fn ask(socket: impl Into<ControlAddress>, request: &Request) -> Result<Reply, Error> {
    let socket = socket.into();
    let patience = match request {
        Request::Status => Duration::from_secs(5),
        Request::Reload => RELOAD_DEADLINE,
        _ => Duration::from_secs(20),
    };
    let exchange = async {
        loop {
            let reply = async {
                open(socket.path(), socket).await?.request(request).await.map_err(|why| Error::Io(socket, why))
            };
            match reply.await {
                // Only a call that changes nothing is safe to repeat.
                Err(error) if error.is_busy() && matches!(request, Request::Status) => sleep(RETRY_AFTER).await,
                reply => return reply,
            }
        }
    };
    timeout(patience, exchange).await.unwrap_or(Err(Error::Silent(socket)))
}
