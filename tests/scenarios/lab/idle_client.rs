//! A TCP client that asks one question and then only listens, as a watch does, and the server that answers it.
//!
//! The client has no keepalive. It waits for ever unless something ends its connection, and then it connects again.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use socket2::Socket;

use super::sockets::{OpenSockets, Registry, tcp_socket};
use super::{Host, TIMEOUT, Timeline, millis, wait_until};

/// The length of a question and of an answer. Each takes the sequence numbers beyond the first window.
const MESSAGE_LEN: usize = 100_000;
/// A client gives up after this many connections and failed attempts.
const MAX_ATTEMPTS: usize = 1000;

/// Answers each question with its host's name, until it is dropped.
pub struct TcpServer {
    _sockets: OpenSockets,
}

pub struct IdleClient {
    host: Host,
    target: SocketAddr,
    history: Arc<Mutex<Vec<Session>>>,
    sockets: OpenSockets,
}

/// One of a client's connections, from its first answer on.
#[derive(Clone, Debug)]
pub struct Session {
    /// The name of the host that answered.
    pub server: String,
    pub served_at: Instant,
    answers: usize,
    end: Option<ErrorKind>,
}

impl Host {
    /// Starts a server. On an IPv6 address it takes no IPv4 connections.
    pub fn answer_on(&self, address: SocketAddr) -> TcpServer {
        self.start_server(address, false)
    }

    /// Starts a server with one IPv6 socket for both families, as Go programs have.
    pub fn answer_dual_stack(&self, port: u16) -> TcpServer {
        self.start_server(([0_u16; 8], port).into(), true)
    }

    fn start_server(&self, address: SocketAddr, dual_stack: bool) -> TcpServer {
        let sockets = OpenSockets::default();
        let (registry, name) = (sockets.registry(), self.name().to_owned());
        let listener = registry.add(self.enter(|| tcp_socket(address))).unwrap();
        if address.is_ipv6() {
            listener.set_only_v6(!dual_stack).unwrap();
        }
        listener.set_reuse_address(true).unwrap();
        listener.bind(&address.into()).unwrap();
        listener.listen(128).unwrap();
        thread::spawn(move || {
            while let Some(connection) = listener.accept().ok().and_then(|(socket, _)| registry.add(socket)) {
                let name = name.clone();
                thread::spawn(move || answer_questions(&connection, &name));
            }
        });
        TcpServer { _sockets: sockets }
    }

    /// Returns once a server has answered the client's first question.
    #[track_caller]
    pub fn idle_client(&self, target: SocketAddr) -> IdleClient {
        let client =
            IdleClient { host: self.clone(), target, history: Arc::default(), sockets: OpenSockets::default() };
        let connector = Connector {
            target,
            history: client.history.clone(),
            registry: client.sockets.registry(),
            timeline: self.world().timeline.clone(),
            label: self.to_string(),
        };
        let host = self.clone();
        thread::spawn(move || host.enter(|| connector.run()));
        wait_until(&format!("{self} is served at {target}"), || !client.history().is_empty());
        client
    }
}

impl IdleClient {
    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn history(&self) -> Vec<Session> {
        self.history.lock().unwrap().clone()
    }

    /// Asks one more question on the open connection, and waits for the answer or the connection's end.
    #[track_caller]
    pub fn ask_again(&self) {
        let history = self.history();
        let (index, answers) = (history.len() - 1, history.last().unwrap().answers);
        ask(&self.sockets.registry().latest()).ok();
        wait_until(&format!("{} is answered again at {}", self.host, self.target), || {
            let session = &self.history()[index];
            session.answers > answers || session.end.is_some()
        });
    }

    /// These hosts have served it in turn, each on one connection. All but the last were reset, and that is open.
    fn was_served_by(&self, servers: &[&Host]) -> bool {
        let history = self.history();
        let (last, earlier) = history.split_last().unwrap();
        let was_reset =
            |it: &Session| matches!(it.end, Some(ErrorKind::ConnectionReset | ErrorKind::ConnectionAborted));
        history.iter().map(|session| session.server.as_str()).eq(servers.iter().map(|server| server.name()))
            && earlier.iter().all(was_reset)
            && last.end.is_none()
    }

    fn describe(&self) -> String {
        let session = |Session { server, end, .. }| match end {
            Some(end) => format!("{server} ({end})"),
            None => format!("{server} (open)"),
        };
        let sessions = Vec::from_iter(self.history().into_iter().map(session));
        format!("{} to {}: {}", self.host, self.target, sessions.join(", then "))
    }
}

/// Waits until these hosts have served each client in turn, with one reset between each and the next, and checks that
/// the last connection works. With one host, the client was never disturbed. A failure lists every client that differs.
#[track_caller]
pub fn assert_served_in_turn<'a>(clients: impl IntoIterator<Item = &'a IdleClient>, servers: &[&Host]) {
    let (clients, start) = (Vec::from_iter(clients), Instant::now());
    assert!(!clients.is_empty(), "there is no client to check");
    while clients.iter().any(|client| client.history().len() < servers.len()) && start.elapsed() < TIMEOUT {
        thread::sleep(millis(20));
    }
    let assert_all = || {
        let wrong = Vec::from_iter(clients.iter().filter(|it| !it.was_served_by(servers)).map(|it| it.describe()));
        let (count, all) = (wrong.len(), clients.len());
        assert!(wrong.is_empty(), "{count} of {all} clients were not served by {servers:?}:\n{}", wrong.join("\n"));
    };
    assert_all();
    clients.iter().for_each(|client| client.ask_again());
    assert_all();
}

impl Host {
    /// One of the numbers under `clients` in `vipd status --json`, summed over the groups and the Services.
    pub fn client_count(&self, name: &str) -> usize {
        let status = self.status();
        let groups = status["groups"].as_array().into_iter().flatten();
        let services = status["processes"].as_array().into_iter().flatten().map(|process| &process["services"]);
        groups.chain(services).filter_map(|election| election["clients"][name].as_u64()).sum::<u64>() as usize
    }

    /// Waits until this node's daemon knows of this many connections to other nodes, which it can then wake.
    /// Any connection counts, so the test must know of all that there are.
    #[track_caller]
    pub fn wait_until_replicated(&self, connections: usize) {
        wait_until(&format!("{self} knows of {connections} connections to other nodes"), || {
            self.client_count("replicated") >= connections
        });
    }
}

/// The client's thread.
struct Connector {
    target: SocketAddr,
    history: Arc<Mutex<Vec<Session>>>,
    registry: Registry,
    timeline: Timeline,
    label: String,
}

impl Connector {
    fn run(&self) {
        for _ in 0..MAX_ATTEMPTS {
            let Some(socket) = self.registry.add(tcp_socket(self.target)) else { return };
            let first_answer =
                socket.connect(&self.target.into()).and_then(|()| ask(&socket)).and_then(|()| hear(&socket));
            match first_answer {
                Ok(server) => self.listen(&socket, server),
                Err(error) => {
                    self.timeline.note(&self.label, format!("cannot reach {}: {error}", self.target));
                    thread::sleep(millis(50));
                }
            }
            self.registry.remove(&socket);
        }
    }

    /// Returns when the connection ends.
    fn listen(&self, socket: &Socket, server: String) {
        self.timeline.note(&self.label, format!("is connected to {} on {server}", self.target));
        self.history.lock().unwrap().push(Session { server, served_at: Instant::now(), answers: 1, end: None });
        loop {
            let answer = hear(socket);
            let mut history = self.history.lock().unwrap();
            let session = history.last_mut().unwrap();
            match answer {
                Ok(_) => session.answers += 1,
                Err(error) => {
                    session.end = Some(error.kind());
                    return self.timeline.note(&self.label, format!("lost {}: {}", self.target, error.kind()));
                }
            }
        }
    }
}

fn ask(mut socket: &Socket) -> io::Result<()> {
    socket.write_all(&vec![0; MESSAGE_LEN])
}

/// Returns the name in the next answer.
fn hear(mut socket: &Socket) -> io::Result<String> {
    let mut answer = vec![0; MESSAGE_LEN];
    socket.read_exact(&mut answer)?;
    // A delayed ACK that reached the next holder would end the connection with no help from vipd.
    socket.set_tcp_quickack(true)?;
    Ok(answer.into_iter().take_while(|byte| *byte != 0).map(char::from).collect())
}

fn answer_questions(mut socket: &Socket, name: &str) -> io::Result<()> {
    let mut message = vec![0; MESSAGE_LEN];
    loop {
        socket.read_exact(&mut message)?;
        message[..name.len()].copy_from_slice(name.as_bytes());
        socket.write_all(&message)?;
    }
}
