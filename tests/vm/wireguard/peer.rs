//! The far end of the tunnels, and the client behind it.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::both;
use crate::lab::manual::sh;
use crate::lab::*;

pub const ENDPOINT: &str = "203.0.113.1:51820";
pub const ENDPOINT6: &str = "[2001:db8:f::1]:51820";

pub struct Peer {
    host: Host,
    pub client: Host,
    pub public_key: String,
    /// One for each tunnel.
    pub private_keys: Vec<String>,
}

impl Peer {
    /// Each tunnel is given as its addresses. The client can be reached only through the tunnels.
    pub fn start(lab: &Lab, tunnels: &[&str]) -> Self {
        let Site { gateway: host, client } = lab.add_site("far");
        let [address, address6] = lab.addresses_behind(&host);
        host.ip("address add 203.0.113.1/32 dev eth0\naddress add 2001:db8:f::1/128 dev eth0 nodad");
        lab.router().ip(&format!("route add 203.0.113.1 via {address}\nroute add 2001:db8:f::1 via {address6}"));
        host.nft(
            "add table inet lab; add chain inet lab bypass { type filter hook forward priority 0; iifname eth0 drop; }",
        );
        host.nft("add chain inet lab heard { type filter hook input priority 0; }");
        for node in both(lab) {
            host.nft(&format!(
                "add counter inet lab from-{node}
                 add rule inet lab heard udp dport 51820 ip saddr {} counter name from-{node}
                 add rule inet lab heard udp dport 51820 ip6 saddr {} counter name from-{node}",
                node.address(),
                node.address6()
            ));
        }

        let new_key = || host.run(host.command("wg").arg("genkey")).expect_success().trim().to_owned();
        let public = |key: &str| {
            lab.write("key", key);
            sh(&host, "wg pubkey <key").trim().to_owned()
        };
        let (own_key, private_keys) = (new_key(), Vec::from_iter(tunnels.iter().map(|_| new_key())));
        let peers = tunnels.iter().zip(&private_keys);
        let peers =
            peers.map(|(addresses, key)| format!("[Peer]\nPublicKey={}\nAllowedIPs={addresses}\n", public(key)));
        lab.write(
            "peer.conf",
            format!("[Interface]\nPrivateKey={own_key}\nListenPort=51820\n{}", String::from_iter(peers)),
        );
        // Its control socket is in /run, which the lab's hosts share with the real machine.
        let script = "mount -t tmpfs run /run; wireguard-go --foreground wg0 &
             for _ in $(seq 600); do wg setconf wg0 peer.conf 2>/dev/null && echo configured && break; sleep 0.1; done; wait";
        host.spawn(host.command("unshare").args(["--mount", "sh", "-ec", script])).wait_for_log("configured");
        host.ip("link set wg0 up");
        tunnels
            .iter()
            .flat_map(|it| it.split(','))
            .for_each(|address| _ = host.ip(&format!("route add {address} dev wg0")));
        Self { public_key: public(&own_key), host, client, private_keys }
    }

    /// How many WireGuard packets have come from the node.
    pub fn packets_from(&self, node: &Host) -> u64 {
        let counter = self.host.nft(&format!("list counter inet lab from-{node}"));
        counter.split_whitespace().skip_while(|word| *word != "packets").nth(1).unwrap().parse().unwrap()
    }

    /// Makes the client open one connection after another.
    pub fn probe(&self, address: IpAddr, port: u16) -> Probe {
        let (target, answers) = (SocketAddr::new(address, port), Arc::<Mutex<Vec<Instant>>>::default());
        let (client, recorded) = (self.client.clone(), answers.clone());
        let ticker = Ticker::start(millis(200), move || {
            let outcome = client.enter(|| TcpStream::connect_timeout(&target, millis(250)));
            if outcome.is_ok()
                || port == CLOSED_PORT && outcome.is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused)
            {
                recorded.lock().unwrap().push(Instant::now());
            }
        });
        Probe { target, answers, _ticker: ticker }
    }
}

/// At this port a refusal counts as an answer. It costs the emulated machine no process.
pub const CLOSED_PORT: u16 = 9;

pub struct Probe {
    pub target: SocketAddr,
    answers: Arc<Mutex<Vec<Instant>>>,
    _ticker: Ticker,
}

impl Probe {
    #[track_caller]
    pub fn wait_until_answered(&self) {
        let now = Instant::now();
        wait_until(&format!("the client is answered at {}", self.target), || self.answers_since(now).len() >= 3);
    }

    fn answers_since(&self, since: Instant) -> Vec<Instant> {
        self.answers.lock().unwrap().iter().copied().filter(|at| *at > since).collect()
    }

    /// The longest time without an answer, and the sum of those that lasted more than a second.
    pub fn outages_since(&self, since: Instant) -> (Duration, Duration) {
        let times = [vec![since], self.answers_since(since), vec![Instant::now()]].concat();
        let gaps = || times.windows(2).map(|pair| pair[1] - pair[0]);
        (gaps().max().unwrap(), gaps().filter(|gap| *gap > secs(1)).sum())
    }
}
