//! A client of the Kubernetes API that makes one new TLS connection after another, and notes each that fails.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::{Host, TIMEOUT, Ticker, wait_until};

const PAUSE: Duration = Duration::from_millis(40);
const RETRIES: usize = 10;

pub type ApiConnection = StreamOwned<ClientConnection, TcpStream>;

#[derive(Clone)]
pub struct ApiClient {
    host: Host,
    address: SocketAddr,
    config: Arc<ClientConfig>,
}

impl ApiClient {
    /// It expects the name `kubernetes` from a server that `authority` has signed for.
    pub fn new(host: &Host, address: SocketAddr, authority: &Path) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(authority).unwrap()).unwrap();
        #[expect(deprecated, reason = "ring, the only provider built in, has no post-quantum key exchange")]
        let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
        Self { host: host.clone(), address, config: Arc::new(config) }
    }

    /// Succeeds once an API server has proved who it is.
    pub fn connect(&self) -> io::Result<ApiConnection> {
        let mut socket = self.host.enter(|| TcpStream::connect_timeout(&self.address, TIMEOUT))?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_nodelay(true)?;
        let mut tls = ClientConnection::new(self.config.clone(), "kubernetes".try_into().unwrap()).unwrap();
        match tls.complete_io(&mut socket) {
            Err(error) if tls.is_handshaking() => Err(error),
            _ => Ok(StreamOwned::new(tls, socket)),
        }
    }

    /// Makes a request, and leaves the connection open.
    pub fn request(connection: &mut ApiConnection) -> io::Result<()> {
        connection.write_all(b"GET /version HTTP/1.1\r\nHost: kubernetes\r\n\r\n")?;
        let mut answer = Vec::new();
        while !answer.trim_ascii_end().ends_with(b"}") {
            let mut part = [0; 4096];
            match connection.read(&mut part)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => answer.extend(&part[..count]),
            }
        }
        match answer.starts_with(b"HTTP/1.1 200") {
            true => Ok(()),
            false => Err(io::Error::other(String::from_utf8_lossy(&answer))),
        }
    }

    /// Every connection must reach a server. A request that is dropped there is made again, as often as client-go
    /// would: a server that is stopping can still finish a handshake. One that is answered badly is made once more.
    fn call(&self) -> io::Result<()> {
        let allowed = |error: &io::Error| if error.kind() == io::ErrorKind::Other { 1 } else { RETRIES };
        let mut retries = 0;
        loop {
            let unreached = |error| io::Error::other(format!("no server was reached: {error}"));
            match Self::request(&mut self.connect().map_err(unreached)?) {
                Err(error) if retries < allowed(&error) => {
                    self.host.note(format!("a request to {} is made again: {error}", self.address));
                    retries += 1;
                    thread::sleep(PAUSE);
                }
                outcome => return outcome,
            }
        }
    }

    pub fn keep_calling(&self) -> ApiCalls {
        let (api_client, outcomes) = (self.clone(), Arc::<Mutex<Vec<_>>>::default());
        let record = outcomes.clone();
        let ticker = Ticker::start(PAUSE, move || {
            let outcome = api_client.call();
            if let Err(error) = &outcome {
                api_client.host.note(format!("a call to {} failed: {error}", api_client.address));
            }
            record.lock().unwrap().push(outcome);
        });
        ApiCalls { host: self.host.clone(), outcomes, _ticker: ticker }
    }
}

pub struct ApiCalls {
    host: Host,
    outcomes: Arc<Mutex<Vec<io::Result<()>>>>,
    _ticker: Ticker,
}

impl ApiCalls {
    /// Waits for a few more calls first, and returns how many there have been.
    #[track_caller]
    pub fn assert_none_failed(&self) -> usize {
        let count = || self.outcomes.lock().unwrap().len();
        let enough = count() + 5;
        wait_until(&format!("{} has made more calls", self.host), || count() >= enough);
        let failures: Vec<_> =
            self.outcomes.lock().unwrap().iter().filter_map(|it| Some(it.as_ref().err()?.to_string())).collect();
        assert!(failures.is_empty(), "{} of {} calls from {} failed: {failures:?}", failures.len(), count(), self.host);
        count()
    }
}
