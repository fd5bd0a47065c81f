//! Thousands of idle TCP connections from one host.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::Socket;

use super::sockets::tcp_socket;
use super::{Host, TIMEOUT};

/// How many connections a crowd has.
pub const CROWD: usize = 10_000;

/// The server's ends stay in its listener's queue. They are established there, and take no descriptors.
pub struct Crowd {
    waiting: Vec<Socket>,
    _listener: Socket,
    _turn: MutexGuard<'static, ()>,
}

impl Crowd {
    /// `server` must have the target's address. Only one crowd exists at a time, so this may wait for another to end.
    pub fn connect(client: &Host, server: &Host, target: SocketAddr) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let limit = getrlimit(Resource::Nofile).maximum;
        assert!(limit.is_none_or(|limit| limit >= 16_384), "a crowd needs `ulimit -Hn` to be at least 16384");
        setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();

        server.sysctl("net/core/somaxconn", &CROWD.to_string());
        let listener = server.enter(|| tcp_socket(target));
        listener.bind(&target.into()).unwrap();
        listener.listen(CROWD as i32).unwrap();
        let connect = |_| {
            let socket = tcp_socket(target);
            socket.connect_timeout(&target.into(), TIMEOUT).unwrap();
            socket
        };
        let waiting = client.enter(|| (0..CROWD).map(connect).collect());
        client.note(format!("* opened {CROWD} connections to {target}"));
        Self { waiting, _listener: listener, _turn: turn }
    }

    /// Cheap enough to ask every millisecond, as it stops at the first connection that is still open.
    pub fn is_all_reset(&mut self) -> bool {
        while self.waiting.pop_if(|socket| was_reset(socket)).is_some() {}
        self.waiting.is_empty()
    }

    /// How many connections have not been reset.
    pub fn still_waiting(&mut self) -> usize {
        self.waiting.retain(|socket| !was_reset(socket));
        self.waiting.len()
    }
}

/// The kernel tells this only once.
fn was_reset(socket: &Socket) -> bool {
    socket.take_error().unwrap().is_some_and(|error| error.kind() == ErrorKind::ConnectionReset)
}
