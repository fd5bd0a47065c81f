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
}

#[derive(Clone, Debug)]
struct Request {
    path: String,
    at: Instant,
    was_refused: bool,
}

fn start_proxy(router: &Host, traffic: &Arc<Mutex<Traffic>>) -> Ticker {
    let arguments = ["proxy", "--kubeconfig=vip.conf", "--accept-hosts=.*"];
    router.spawn(router.command(kubernetes_program("kubectl")).args(arguments)).wait_for_log("Starting to serve");
    let listener = router.enter(|| TcpListener::bind((router.address(), 8080))).unwrap();
    listener.set_nonblocking(true).unwrap();
    let (router, traffic) = (router.clone(), traffic.clone());
    Ticker::start(millis(10), move || {
        while let Ok((client, _)) = listener.accept() {
            let (Ok(server), traffic) = (router.enter(|| TcpStream::connect(UPSTREAM)), traffic.clone()) else {
                return;
            };
            thread::spawn(move || relay(&client, &server, &traffic));
        }
    })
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
fn a_busy_server_is_left_alone_for_as_long_as_it_asks_and_the_watches_stay_open() {
    let web = [ipv4(110), ipv4(111)];
    let cluster = cluster(Lab::with_nodes(["a"]).vips(web));
    let (lab, a, router) = (&cluster.lab, cluster.lab.node("a"), cluster.lab.router());
    cluster.grant(kube_vips_rules(true));
    let traffic = Arc::<Mutex<Traffic>>::default();
    let _proxy = start_proxy(router, &traffic);
    let requests = || traffic.lock().unwrap().requests.clone();
    let open_watches = || traffic.lock().unwrap().open_watches;

    // Without verification, vipd keeps to the kubeconfig's server.
    let mut kubeconfig: Value = serde_json::from_slice(&fs::read(lab.path("vip.conf")).unwrap()).unwrap();
    kubeconfig["clusters"][0]["cluster"] =
        json!({ "server": format!("http://{HOST}"), "insecure-skip-tls-verify": true });
    lab.write("proxied.conf", kubeconfig.to_string());
    lab.write("hosts", format!("{} api.test\n", router.address()));
    a.start_daemon(a.pod_command(vipd_path(), None).args(["run", "--services", "--kubeconfig=proxied.conf"]));
    LoadBalancer::create(&cluster, "x", "first", 80, asking(web[0])).wait_until_at(&web[..1]);
    wait_until_on(lab, web[0], &a);
    let is_heartbeat = |request: &Request| request.path.contains("/services?fieldSelector=metadata.name%3Dkubernetes");
    wait_until("vipd is at rest", || requests().iter().rev().take(2).all(is_heartbeat));

    let (at_rest, watches, since) = (requests().len(), open_watches(), Instant::now());
    assert!(watches >= 6, "{watches} watches");
    traffic.lock().unwrap().is_overloaded = true;
    wait_until("a request is refused", || requests().iter().any(|request| request.was_refused));
    traffic.lock().unwrap().is_overloaded = false;
    wait_until("vipd asks again and again", || requests()[at_rest..].iter().filter(|it| !it.was_refused).count() >= 3);

    let later = requests().split_off(at_rest);
    assert!(later.iter().all(is_heartbeat), "something was listed or watched again: {later:#?}");
    assert_eq!(open_watches(), watches);
    // A busy machine can only lengthen the wait.
    let refused = later.iter().position(|request| request.was_refused).unwrap();
    assert!(later[refused + 1].at - later[refused].at >= RETRY_AFTER, "{later:#?}");
    assert_stayed(lab, web[0], &a, since);

    // A write that is refused is made when the server is ready for it, from what the watch brought meanwhile.
    traffic.lock().unwrap().is_overloaded = true;
    let second = LoadBalancer::create(&cluster, "x", "second", 80, asking(web[1]));
    wait_until("another request is refused", || requests().iter().filter(|it| it.was_refused).count() >= 2);
    traffic.lock().unwrap().is_overloaded = false;
    second.wait_until_at(&web[1..]);
    wait_until_on(lab, web[1], &a);
    assert!(!requests()[at_rest..].iter().any(|request| request.path.contains("watch=true")));
}
