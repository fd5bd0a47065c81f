//! The control socket, by which commands and spares reach the daemon that acts for a group.
//!
//! It is the abstract Unix socket `vipd/` and the lead VIP. That name belongs to the network namespace and
//! vanishes with its process, so it is also the lock that lets only one instance act. Messages are lines of JSON.
//! What belongs to no group is reached at `vipd/process/` and a number, and the daemon as a whole at `vipd/daemon/` and a number.

mod client;
mod trust;

use std::net::IpAddr;
use std::time::Duration;
use std::{fmt, io};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

pub use self::client::{Error, ask, daemons, discover, pid_of};
pub(super) use self::client::{connect, socket_names};
pub(super) use self::trust::Peer;
use crate::status::{GroupStatus, ProcessStatus};

/// Raised only by a change that an older daemon would misread. Added fields and commands need none.
const VERSION: u32 = 1;
pub(super) const PREFIX: &str = "vipd/";
/// A reload probes for each added VIP, three a second, and a group may have a thousand.
pub(super) const RELOAD_DEADLINE: Duration = Duration::from_secs(600);

#[derive(Debug, Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    request: T,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    Status,
    /// The whole process's, as `run --dry-run` prints them.
    Settings,
    /// To a node by name or address, or to the best one.
    Move {
        to: Option<String>,
        /// Even if another node will take the VIP back.
        #[serde(default)]
        force: bool,
    },
    Drain {
        /// No group was named, so the drain also covers what is added to the settings later.
        #[serde(default)]
        whole_node: bool,
    },
    Undrain {
        #[serde(default)]
        whole_node: bool,
    },
    Reload,
    /// Whether the daemon has shown that it can serve.
    Ready,
    /// Why it is not ready to replace another daemon on the node.
    Objections,
    /// Spreads the Services' addresses evenly again.
    Rebalance,
    /// Moves a Service's addresses to a node by name or address, or to the best other one.
    MoveService {
        addresses: Vec<IpAddr>,
        to: Option<String>,
    },
    /// From a second instance. The connection stays open for the handover.
    WaitAsSpare {
        release: String,
        vips: Vec<IpAddr>,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Status(Box<GroupStatus>),
    Process(Box<ProcessStatus>),
    Done(String),
    /// The process has nothing that the request applies to.
    Idle,
    Failed(String),
    Reloaded(Reloaded),
    Objections(Vec<String>),
    /// The new settings have this mistake, and nothing was changed.
    Refused(String),
}

/// What a reload did, in sentences.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Reloaded {
    pub changes: Vec<String>,
    pub warnings: Vec<String>,
    /// The parts that could not be applied, though the settings are valid.
    pub failures: Vec<String>,
}

/// Whom a command calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ControlAddress {
    /// The daemon that acts for the group with this lead VIP.
    Group(IpAddr),
    Process(u8),
    /// A daemon as a whole, whatever it runs. It answers only about reloads and its readiness.
    Daemon(u8),
}

impl From<IpAddr> for ControlAddress {
    fn from(lead: IpAddr) -> Self {
        Self::Group(lead)
    }
}

impl fmt::Display for ControlAddress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Group(lead) => lead.fmt(out),
            Self::Process(number) => write!(out, "process/{number}"),
            Self::Daemon(number) => write!(out, "daemon/{number}"),
        }
    }
}

impl ControlAddress {
    fn parse(name: &str) -> Option<Self> {
        let name = name.strip_prefix(PREFIX)?;
        match name.split_once('/') {
            Some(("process", number)) => number.parse().ok().map(Self::Process),
            Some(("daemon", number)) => number.parse().ok().map(Self::Daemon),
            _ => name.parse().ok().map(Self::Group),
        }
    }

    pub fn path(self) -> String {
        format!("\0{PREFIX}{self}")
    }
}

/// `vipd/LEAD` is a group's control socket, and `vipd/LEAD/VIP` marks another of its VIPs.
#[derive(Clone, Copy)]
pub(super) struct SocketName {
    pub lead: IpAddr,
    pub vip: IpAddr,
}

impl From<IpAddr> for SocketName {
    fn from(lead: IpAddr) -> Self {
        Self { lead, vip: lead }
    }
}

impl SocketName {
    fn parse(name: &str) -> Option<Self> {
        let addresses = name.strip_prefix(PREFIX)?;
        let (lead, vip) = addresses.split_once('/').unwrap_or((addresses, addresses));
        Some(Self { lead: lead.parse().ok()?, vip: vip.parse().ok()? })
    }

    fn path(self) -> String {
        let Self { lead, vip } = self;
        if vip == lead { format!("\0{PREFIX}{lead}") } else { format!("\0{PREFIX}{lead}/{vip}") }
    }
}

pub(super) fn bind(name: impl Into<SocketName>) -> io::Result<UnixListener> {
    UnixListener::bind(name.into().path())
}

pub(super) struct Connection(BufReader<UnixStream>);

impl Connection {
    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::with_capacity(1024, stream))
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.0.write_all(&line).await
    }

    pub async fn request(&mut self, request: &Request) -> io::Result<Reply> {
        self.send(&Versioned { version: VERSION, request }).await?;
        // Room for the status of as many Services as there can be.
        self.receive_up_to(64 << 20).await
    }

    pub async fn receive_request(&mut self) -> Request {
        match self.receive().await {
            Ok(Versioned { version: VERSION, request }) => request,
            _ => Request::Unknown,
        }
    }

    /// Receives anything but a reply. The longest is a spare's list of VIPs.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        self.receive_up_to(32 << 10).await
    }

    async fn receive_up_to<T: DeserializeOwned>(&mut self, bytes: u64) -> io::Result<T> {
        let mut line = Vec::new();
        match (&mut self.0).take(bytes).read_until(b'\n', &mut line).await? {
            0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")),
            _ => Ok(serde_json::from_slice(&line)?),
        }
    }

    /// False once the other end has closed it.
    pub fn is_open(&self) -> bool {
        use rustix::net::{RecvFlags, recv};
        let peeked = recv(self.0.get_ref(), &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        matches!(peeked, Ok((1, _)) | Err(rustix::io::Errno::AGAIN))
    }
}
