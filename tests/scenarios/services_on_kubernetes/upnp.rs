//! UPnP, with Debian's miniupnpd on the router. A client outside the router judges which ports are open.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::thread;

use serde_json::{Value, json};

use super::*;
use crate::lab::manual::Page;

/// miniupnpd forwards nothing from a range that is private or kept for documentation.
const EXTERNAL: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 1, 1));
const PORTS: [u16; 4] = [8080, 8081, 8082, 8083];

struct Home {
    cluster: Cluster,
    outside: Host,
    _servers: Vec<TcpServer>,
}

impl Home {
    /// The router resets whatever comes from outside, unless miniupnpd lets it in.
    fn new() -> Self {
        let cluster = Lab::with_nodes(["a", "b"]).vips([VIP, VIP6]).ask_every(millis(100)).cluster_for_services();
        cluster.allow_events();
        let (lab, router) = (&cluster.lab, cluster.lab.router());
        let outside = lab.add_host("outside");
        outside.sysctl("net/ipv6/conf/default/accept_dad", "0");
        lab.cable((router, "wan"), (&outside, "eth0"));
        router.ip(&format!("address add {EXTERNAL}/24 dev wan\naddress add 2001:db8:9::1/64 dev wan nodad"));
        outside.ip("address add 192.0.1.2/24 dev eth0\naddress add 2001:db8:9::2/64 dev eth0 nodad");
        outside.ip("route add 2001:db8::/64 via 2001:db8:9::1");
        let servers = lab.nodes().into_iter().flat_map(|node| PORTS.map(|port| node.answer_dual_stack(port))).collect();
        Self { cluster, outside, _servers: servers }
    }

    /// It starts with no mappings.
    fn start_gateway(&self, secure_mode: &str) -> Process {
        let router = self.cluster.lab.router();
        router.nft(
            "add table inet filter; delete table inet filter; add table inet filter
             add chain inet filter miniupnpd
             add chain inet filter prerouting_miniupnpd
             add chain inet filter postrouting_miniupnpd
             add chain inet filter prerouting { type nat hook prerouting priority dstnat; jump prerouting_miniupnpd; }
             add chain inet filter postrouting { type nat hook postrouting priority srcnat; }
             add chain inet filter through { type filter hook forward priority 0; jump miniupnpd; }
             add rule inet filter through iifname wan meta l4proto tcp ct state new reject with tcp reset",
        );
        let settings = format!("ext_ifname=wan\nlistening_ip=eth0\nenable_natpmp=no\nsecure_mode={secure_mode}\n");
        let file = self.cluster.lab.write("miniupnpd.conf", settings);
        // It logs every step, which would bury the rest of the timeline.
        let script = format!("exec miniupnpd -d -f {file} -P miniupnpd.pid 2>>miniupnpd.log");
        router.spawn(router.command("sh").args(["-c", &script]))
    }

    /// `None` if nothing answers, as when the gateway forwards a port that the node then drops.
    fn is_open(&self, address: IpAddr, port: u16) -> Option<bool> {
        match self.outside.enter(|| TcpStream::connect_timeout(&SocketAddr::new(address, port), secs(1))) {
            Ok(_) => Some(true),
            Err(error) => (error.kind() == ErrorKind::ConnectionRefused).then_some(false),
        }
    }

    #[track_caller]
    fn wait_until_port_is(&self, port: u16, is_open: bool) {
        for address in [EXTERNAL, VIP6] {
            let state = if is_open { "open" } else { "closed" };
            wait_until(&format!("{address} port {port} is {state}"), || self.is_open(address, port) == Some(is_open));
        }
    }

    /// The manual's Service, at the lab's addresses.
    fn add_web(&self, switch: &str) {
        let example: Value = serde_saphyr::from_str(&Page::read("reference/upnp.md").blocks("yaml")[0]).unwrap();
        let mut service = load_balancer("web", &[VIP, VIP6]);
        service["spec"]["ports"] = example["spec"]["ports"].clone();
        service["metadata"]["annotations"][switch] = example["metadata"]["annotations"]["vipd/upnp"].clone();
        self.cluster.insist("POST", SERVICES, &service);
    }

    fn edit_web(&self, patch: Value) {
        self.cluster.lab.note(format!("* web gets {patch}"));
        self.cluster.insist("PATCH", &format!("{SERVICES}/web"), &patch);
    }

    fn annotate(&self, name: &str, value: Option<&str>) {
        self.edit_web(json!({ "metadata": { "annotations": { name: value } } }));
    }

    fn set_ports(&self, ports: &[u16]) {
        let ports = Value::from_iter(ports.iter().map(|port| json!({ "name": format!("p{port}"), "port": port })));
        self.edit_web(json!({ "spec": { "ports": ports } }));
    }

    /// The entry of the gateway's address in the Service's status.
    fn shown(&self) -> Option<Value> {
        let service = self.cluster.insist("GET", &format!("{SERVICES}/web"), &Value::Null);
        service["status"]["loadBalancer"]["ingress"].as_array()?.iter().find(|it| it["ip"] == json!(EXTERNAL)).cloned()
    }
}

#[test]
fn the_gateway_forwards_the_ports_of_a_service_for_as_long_as_it_asks() {
    let home = Home::new();
    let (cluster, lab) = (&home.cluster, &home.cluster.lab);
    let mut quiet = load_balancer("quiet", &[VIP, VIP6]);
    quiet["spec"]["ports"] = json!([{ "port": 8081 }]);
    home.add_web("vipd/upnp");
    cluster.insist("POST", SERVICES, &quiet);
    lab.nodes().iter().for_each(|node| drop(node.start_services("--services-upnp")));
    cluster.wait_for_event("web", "no UPnP gateway answers on eth0");

    lab.note("=== only the Service that asks is forwarded");
    let gateway = home.start_gateway("yes");
    home.wait_until_port_is(8080, true);
    home.wait_until_port_is(8081, false);
    cluster.wait_for_event("web", &format!("forwards TCP port 8080 from {EXTERNAL} to {VIP}"));
    assert_eq!(wait_for("the status shows the gateway", || home.shown())["ipMode"], "Proxy");
    cluster.delete_service("quiet");

    lab.note("=== the ports follow edits, and another host's mapping stays");
    let (client, _server) = (lab.client(), lab.client().answer_dual_stack(8083));
    let mapping = format!("-m eth0 -e console -a {} 8083 8083 TCP", client.address());
    client.run(client.command("upnpc").args(mapping.split(' '))).expect_success();
    home.set_ports(&[8082, 8083]);
    home.wait_until_port_is(8082, true);
    home.wait_until_port_is(8080, false);
    cluster.wait_for_event("web", &format!("already forwards it to {} port 8083", client.address()));
    home.set_ports(&[80, 8080]);
    home.wait_until_port_is(8080, true);
    home.wait_until_port_is(8082, false);
    assert_eq!(home.outside.idle_client(SocketAddr::new(EXTERNAL, 8083)).history()[0].server, "client");
    // miniupnpd opens no pinhole below 1024.
    cluster.wait_for_event("web", "cannot forward TCP port 80: the gateway refused it with error 606");

    lab.note("=== the next holder renews the lease, and restores the ports after the gateway restarts");
    home.set_ports(&[8080]);
    home.annotate("vipd/upnp-lease", Some("10s"));
    let first = wait_for("a node holds the address", || lab.holder_of(VIP));
    let second = lab.nodes_other_than(&first).remove(0);
    first.power_off();
    lab.wait_until_held_by(&second);
    home.wait_until_port_is(8080, true);
    gateway.kill();
    home.start_gateway("yes");
    home.wait_until_port_is(8080, true);
    for _ in 0..12 {
        thread::sleep(secs(1));
        assert!(
            [EXTERNAL, VIP6].iter().all(|address| home.is_open(*address, 8080) != Some(false)),
            "the lease ran out"
        );
    }

    lab.note("=== the ports close when the Service stops asking, and when it goes");
    home.annotate("vipd/upnp-lease", None);
    home.set_ports(&[8082]);
    home.wait_until_port_is(8082, true);
    home.annotate("vipd/upnp", Some("false"));
    home.wait_until_port_is(8082, false);
    wait_until("the status no longer shows the gateway", || home.shown().is_none());
    home.annotate("vipd/upnp", Some("true"));
    home.wait_until_port_is(8082, true);
    cluster.delete_service("web");
    home.wait_until_port_is(8082, false);
    lab.wait_until_vacant();
    assert!(lab.nodes().iter().all(|node| !node.daemon().log().contains(&format!("holding {EXTERNAL}"))));
}

mod beside_kube_vip {
    use super::*;

    fn start(home: &Home, manager: Manager) -> Process {
        let node = home.cluster.lab.node("a");
        let mut command = node.manager_command(manager, None);
        command.env_remove("address").envs([("cp_enable", "false"), ("svc_enable", "true"), ("enable_upnp", "true")]);
        node.start_daemon(command.env("vip_subnet", "32,128"))
    }

    fn add_web(home: &Home) {
        home.add_web("kube-vip.io/forwardUPNP");
        home.cluster.set_endpoints("web", &[&home.cluster.lab.node("a")]);
    }

    fn delete_web(home: &Home) {
        home.cluster.lab.wait_until_held_by(&home.cluster.lab.node("a"));
        home.cluster.delete_service("web");
        home.cluster.lab.wait_until_vacant();
    }

    #[test]
    #[ignore = "needs real kube-vip: set KUBE_VIP_BIN"]
    fn vipd_forwards_in_secure_mode_too_and_closes_what_kube_vip_opened() {
        let home = Home::new();
        let gateway = home.start_gateway("yes");
        add_web(&home);
        let kube_vip = start(&home, Manager::KubeVip);
        kube_vip.wait_for_log("Unable to map port to gateway using PortForward API");
        // If the Service went before this, kube-vip would keep its address for half a minute.
        kube_vip.wait_for_log("synchronised in");
        assert_eq!([EXTERNAL, VIP6].map(|address| home.is_open(address, 8080)), [Some(false); 2]);
        delete_web(&home);

        gateway.kill();
        let gateway = home.start_gateway("no");
        add_web(&home);
        wait_until("kube-vip's mapping works", || home.is_open(EXTERNAL, 8080) == Some(true));
        wait_for("kube-vip shows the gateway", || home.shown());
        assert_eq!(home.is_open(VIP6, 8080), Some(false));
        delete_web(&home);
        assert_eq!(home.is_open(EXTERNAL, 8080), None, "kube-vip leaves its mapping");

        // miniupnpd would not let kube-vip renew that mapping.
        gateway.kill();
        home.start_gateway("no");
        add_web(&home);
        wait_for("kube-vip shows the gateway", || home.shown());
        kube_vip.kill();

        start(&home, Manager::Vipd);
        wait_until("vipd has marked the entry", || home.shown().is_some_and(|entry| entry["ipMode"] == "Proxy"));
        wait_until("the mapping works", || home.is_open(EXTERNAL, 8080) == Some(true));
        home.cluster.delete_service("web");
        home.wait_until_port_is(8080, false);
    }
}
