//! An API server behind a proxy that routes by `Host`, and that answers 429 on demand.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use super::*;

const HOST: &str = "api.test:8080";
const RETRY_AFTER: Duration = Duration::from_secs(8);
/// Where `kubectl proxy` listens on the router. It adds TLS and the credential.
const UPSTREAM: &str = "127.0.0.1:8001";

#[derive(Default)]
struct Traffic {
    is_overloaded: bool,
    requests: Vec<Request>,
    open_watches: usize,
    /// Every connection on which a watch was opened.
    watch_sockets: Vec<TcpStream>,
}

#[derive(Clone, Debug)]
struct Request {
    path: String,
    at: Instant,
    was_refused: bool,
}

struct Proxy {
    traffic: Arc<Mutex<Traffic>>,
    _ticker: Ticker,
}

impl Proxy {
    /// Starts it on the router, and writes the kubeconfig `proxied.conf`.
    fn start(lab: &Lab) -> Self {
        let (router, traffic) = (lab.router().clone(), Arc::<Mutex<Traffic>>::default());
        let arguments = ["proxy", "--kubeconfig=vip.conf", "--accept-hosts=.*"];
        router.spawn(router.command(kubernetes_program("kubectl")).args(arguments)).wait_for_log("Starting to serve");
        let listener = router.enter(|| TcpListener::bind((router.address(), 8080))).unwrap();
        listener.set_nonblocking(true).unwrap();

        // Without verification, vipd keeps to the kubeconfig's server.
        let mut kubeconfig: Value = serde_json::from_slice(&fs::read(lab.path("vip.conf")).unwrap()).unwrap();
        kubeconfig["clusters"][0]["cluster"] =
            json!({ "server": format!("http://{HOST}"), "insecure-skip-tls-verify": true });
        lab.write("proxied.conf", kubeconfig.to_string());
        lab.write("hosts", format!("{} api.test\n", router.address()));

        let shared = traffic.clone();
        let accept = move || {
            while let Ok((client, _)) = listener.accept() {
                let Ok(server) = router.enter(|| TcpStream::connect(UPSTREAM)) else { return };
                let traffic = shared.clone();
                thread::spawn(move || relay(&client, &server, &traffic));
            }
        };
        Self { traffic, _ticker: Ticker::start(millis(10), accept) }
    }

    fn requests(&self) -> Vec<Request> {
        self.traffic.lock().unwrap().requests.clone()
    }

    fn open_watches(&self) -> usize {
        self.traffic.lock().unwrap().open_watches
    }

    fn end_watches(&self) {
        self.traffic.lock().unwrap().watch_sockets.drain(..).for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }

    /// Refuses every request from before `work` until one has been refused.
    fn overload<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = self.requests().len();
        self.traffic.lock().unwrap().is_overloaded = true;
        let result = work();
        wait_until("a request is refused", || self.requests()[before..].iter().any(|request| request.was_refused));
        self.traffic.lock().unwrap().is_overloaded = false;
        result
    }

    /// Waits for a time in which vipd makes only its routine requests. It then refuses one, and checks that vipd
    /// waits, keeps its watches and lists nothing.
    #[track_caller]
    fn assert_backs_off(&self, least_watches: usize, is_routine: impl Fn(&Request) -> bool) {
        wait_until("vipd is at rest", || self.requests().iter().rev().take_while(|it| is_routine(it)).count() >= 3);
        let (at_rest, watches) = (self.requests().len(), self.open_watches());
        assert!(watches >= least_watches, "{watches} watches");
        self.overload(|| ());
        let since_refusal = || Vec::from_iter(self.requests().into_iter().skip_while(|request| !request.was_refused));
        wait_until("vipd asks again and again", || since_refusal().len() >= 4);

        let later = self.requests().split_off(at_rest);
        assert!(later.iter().all(is_routine), "something was listed or watched again: {later:#?}");
        assert_eq!(self.open_watches(), watches);
        // A busy machine can only lengthen the wait.
        assert!(since_refusal()[1].at - since_refusal()[0].at >= RETRY_AFTER, "{later:#?}");
    }
}

/// Passes on one connection's requests. vipd waits for each answer, so every request begins a read.
fn relay(mut client: &TcpStream, mut server: &TcpStream, traffic: &Mutex<Traffic>) {
    let (mut buffer, mut watches) = (vec![0; 1 << 16], 0);
    thread::scope(|scope| {
        scope.spawn(move || (io::copy(&mut server, &mut client), client.shutdown(Shutdown::Both)));
        while let Ok(length @ 1..) = client.read(&mut buffer) {
            let text = String::from_utf8_lossy(&buffer[..length]);
            let path = text.lines().next().and_then(|line| line.strip_suffix(" HTTP/1.1")?.split(' ').nth(1));
            let mut traffic = traffic.lock().unwrap();
            let refusal = match path {
                Some(_) if !text.contains(&format!("host: {HOST}\r\n")) => Some("421 Misdirected Request".into()),
                Some(_) if traffic.is_overloaded => {
                    Some(format!("429 Too Many Requests\r\nretry-after: {}", RETRY_AFTER.as_secs()))
                }
                _ => None,
            };
            if let Some(path) = path {
                traffic.requests.push(Request {
                    path: path.into(),
                    at: Instant::now(),
                    was_refused: refusal.is_some(),
                });
                watches = usize::from(refusal.is_none() && path.contains("watch=true"));
                traffic.open_watches += watches;
                traffic.watch_sockets.extend((watches > 0).then(|| client.try_clone().unwrap()));
            }
            drop(traffic);
            let _ = match refusal {
                Some(head) => client.write_all(format!("HTTP/1.1 {head}\r\ncontent-length: 0\r\n\r\n").as_bytes()),
                None => server.write_all(&buffer[..length]),
            };
        }
        let _ = server.shutdown(Shutdown::Both);
    });
    traffic.lock().unwrap().open_watches -= watches;
}

#[test]
fn the_services_wait_for_a_busy_server_and_keep_their_watches() {
    let web = [ipv4(110), ipv4(111)];
    let cluster = cluster(Lab::with_nodes(["a"]).vips(web));
    cluster.grant(kube_vips_rules(true));
    let (lab, a, proxy) = (&cluster.lab, cluster.lab.node("a"), Proxy::start(&cluster.lab));
    let daemon =
        a.start_daemon(a.pod_command(vipd_path(), None).args(["run", "--services", "--kubeconfig=proxied.conf"]));
    LoadBalancer::create(&cluster, "x", "first", 80, asking(web[0])).wait_until_at(&web[..1]);
    wait_until_on(lab, web[0], &a);

    let since = Instant::now();
    proxy.assert_backs_off(6, |request| request.path.ends_with("/services?fieldSelector=metadata.name%3Dkubernetes"));
    assert_stayed(lab, web[0], &a, since);

    // The watch brings a new Service meanwhile, and its status is written when the server is ready.
    let before = proxy.requests().len();
    let second = proxy.overload(|| LoadBalancer::create(&cluster, "x", "second", 80, asking(web[1])));
    second.wait_until_at(&web[1..]);
    wait_until_on(lab, web[1], &a);
    assert!(!proxy.requests()[before..].iter().any(|request| request.path.contains("watch=true")));

    // Watches that cannot be opened again are reported as down, and resume without a list.
    let (before, watches) = (proxy.requests().len(), proxy.open_watches());
    proxy.overload(|| {
        proxy.end_watches();
        daemon.wait_for_log("cannot watch");
    });
    wait_until("the watches resume", || {
        let opened = |request: &&Request| request.path.contains("watch=true") && !request.was_refused;
        proxy.requests()[before..].iter().filter(opened).count() >= watches
    });
    assert!(!proxy.requests()[before..].iter().any(|request| request.path.contains("limit=")));
    assert_stayed(lab, web[0], &a, since);
}

#[test]
fn a_groups_holder_waits_for_a_busy_server_and_keeps_its_watches_and_the_vip() {
    let cluster = cluster(Lab::with_nodes(["a"]));
    cluster.grant(Cluster::kube_vip_rules());
    let (lab, a, proxy) = (&cluster.lab, cluster.lab.node("a"), Proxy::start(&cluster.lab));
    a.start_pod(&["--kubeconfig=proxied.conf", "--lease=kube-system/plndr-cp-lock"]);
    lab.wait_until_held_by(&a);
    cluster.wait_until_lease_names(&a);

    let since = Instant::now();
    proxy.assert_backs_off(3, |request| request.path == LEASE);
    cluster.wait_until_lease_names(&a);
    lab.assert_held_since(&a, since);
}
