//! Egress beside kube-proxy and a CNI's masquerading, judged by the source address that a server sees.

mod beside_kube_vip;

use std::net::{Ipv6Addr, TcpListener, TcpStream, UdpSocket};

use super::*;

/// The manual's example asks for these.
const ADDRESSES: [IpAddr; 2] = [ipv4(110), ipv6(110)];
const SERVICE: &str = "/api/v1/namespaces/x/services/mail";
const FLAGS: &str = "--services-egress";
const PORT: u16 = 25;

fn own(host: &Host) -> [IpAddr; 2] {
    [host.address(), host.address6()]
}

/// The source of a new TCP connection, as `server` sees it. The handshake shows that replies get back.
fn source_seen(client: &Host, to: IpAddr, port: u16, server: &Host) -> Option<IpAddr> {
    let listener = server.enter(|| TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))).ok()?;
    let _connection = client.enter(|| TcpStream::connect_timeout(&(to, port).into(), secs(2))).ok()?;
    socket2::SockRef::from(&listener).set_read_timeout(Some(secs(2))).unwrap();
    Some(listener.accept().ok()?.1.ip().to_canonical())
}

#[track_caller]
fn expect_at(server: &Host, to: [IpAddr; 2], port: u16, client: &Host, sources: [IpAddr; 2]) {
    for (to, source) in to.into_iter().zip(sources) {
        let is_so = || source_seen(client, to, port, server) == Some(source);
        wait_until(&format!("{client} reaches {to} on port {port} from {source}"), is_so);
    }
}

#[track_caller]
fn expect_outside(lab: &Lab, client: &Host, sources: [IpAddr; 2]) {
    expect_at(lab.client(), own(lab.client()), PORT, client, sources);
}

/// Datagrams to the outside between two ports, in each family. Conntrack keeps their first source unless it is cleared.
struct Flows([(UdpSocket, UdpSocket); 2]);

impl Flows {
    fn start(lab: &Lab, pod: &Pod) -> Self {
        Self([0, 1].map(|family| {
            let server = lab.client().enter(|| UdpSocket::bind((own(lab.client())[family], 0))).unwrap();
            let client = pod.host.enter(|| UdpSocket::bind((pod.addresses[family], 0))).unwrap();
            client.connect(server.local_addr().unwrap()).unwrap();
            server.set_read_timeout(Some(secs(1))).unwrap();
            (client, server)
        }))
    }

    #[track_caller]
    fn expect(&self, sources: [IpAddr; 2]) {
        for ((client, server), source) in self.0.iter().zip(sources) {
            let is_so = || client.send(b"?").is_ok() && server.recv_from(&mut [0]).is_ok_and(|it| it.1.ip() == source);
            wait_until(&format!("the steady flow comes from {source}"), is_so);
        }
    }
}

/// Two nodes, of which `a` runs kube-proxy and a pod for the Service `x/mail`. `b` has a pod of another application.
struct Story {
    cluster: Cluster,
    mail: Pod,
    peer: Pod,
    /// Those of a Service whose endpoint is `peer`.
    cluster_ips: [IpAddr; 2],
}

impl Story {
    fn new(api_flags: &[&str]) -> Self {
        let cluster = cluster_with(Lab::with_nodes(["a", "b"]).vips(ADDRESSES), api_flags);
        let [a, b] = cluster.lab.each_node();
        cluster.add_pod_network();
        let (mail, peer) = (cluster.start_pod("x/mail-1", "mail", &a), cluster.start_pod("x/peer", "peer", &b));
        let spec = json!({ "ipFamilyPolicy": "RequireDualStack", "ports": [{ "port": PORT }] });
        let service = json!({ "metadata": { "name": "peer" }, "spec": spec });
        let mut service = cluster.insist("POST", "/api/v1/namespaces/x/services", &service);
        let cluster_ips = serde_json::from_value(service["spec"]["clusterIPs"].take()).unwrap();
        cluster.set_pods("x/peer", PORT, &[&peer]);
        cluster.start_kube_proxy(&a, cluster.lab.router().address());
        Self { cluster, mail, peer, cluster_ips }
    }

    fn example() -> Value {
        serde_saphyr::from_str(&manual::Page::read("reference/egress.md").blocks("yaml")[0]).unwrap()
    }

    fn create(&self, service: &Value) {
        self.cluster.insist("POST", "/api/v1/namespaces/x/services", service);
        self.cluster.set_pods("x/mail", PORT, &[&self.mail]);
    }

    fn annotate(&self, annotations: Value) {
        self.cluster.insist("PATCH", SERVICE, &json!({ "metadata": { "annotations": annotations } }));
    }
}

type Step = fn(&Story, &Flows);

#[test]
fn a_pods_connections_leave_from_its_services_address_and_no_others_do() {
    let story = Story::new(&[]);
    let (lab, mail) = (&story.cluster.lab, &story.mail);
    grant_generated_roles(&story.cluster, &["--services", FLAGS]);
    lab.nodes().iter().for_each(|node| drop(node.start_services(FLAGS)));
    let flows = Flows::start(lab, mail);
    flows.expect(own(&mail.node));

    story.create(&Story::example());
    expect_outside(lab, &mail.host, ADDRESSES);
    flows.expect(ADDRESSES);
    let steps: [(&str, Step); 7] = [
        ("inside the cluster", traffic_inside_the_cluster_is_untouched),
        ("a tenant", a_tenant_cannot_name_anothers_pod_or_a_node),
        ("filters", the_filters_follow_the_annotations),
        ("a spare", a_spare_takes_over_with_no_gap),
        ("a frozen daemon, and a killed one", the_rules_end_with_the_daemon),
        ("a second pod", the_address_and_the_rules_follow_the_pods),
        ("a routing table", a_routed_address_is_on_one_node),
    ];
    for (name, step) in steps {
        lab.note(format!("=== {name}"));
        step(&story, &flows);
    }
}

fn traffic_inside_the_cluster_is_untouched(Story { mail, peer, cluster_ips, .. }: &Story, _: &Flows) {
    expect_at(&peer.host, peer.addresses, PORT, &mail.host, mail.addresses);
    expect_at(&peer.host, *cluster_ips, PORT, &mail.host, mail.addresses);
    expect_at(&peer.node, own(&peer.node), PORT, &mail.host, own(&mail.node));
    for address in ADDRESSES {
        wait_until("the Service takes connections", || source_seen(&peer.node, address, PORT, &mail.host).is_some());
    }
}

fn a_tenant_cannot_name_anothers_pod_or_a_node(Story { cluster, mail, .. }: &Story, _: &Flows) {
    let (lab, a, addresses) = (&cluster.lab, &mail.node, [ipv4(111), ipv6(111)]);
    let (victim, tenants) = (cluster.start_pod("x/victim", "web", a), cluster.start_pod("y/own", "web", a));
    cluster.add_pod_object("y/on-host", "web", json!({ "nodeName": a.name(), "hostNetwork": true }), own(a));
    let mut service = load_balancer("web", &addresses);
    service["spec"]["selector"] = json!({ "app": "web" });
    service["metadata"]["annotations"]["kube-vip.io/egress"] = "true".into();
    service["metadata"]["annotations"]["kube-vip.io/active-endpoint"] = json!(victim.addresses[0]);
    let on_host = Pod { host: a.clone(), node: a.clone(), addresses: own(a) };
    cluster.set_pods("y/web", 80, &[&victim, &on_host, mail]);
    cluster.insist("POST", "/api/v1/namespaces/y/services", &service);

    expect_outside(lab, &tenants.host, addresses);
    expect_outside(lab, &victim.host, own(a));
    expect_outside(lab, a, own(a));
    expect_outside(lab, &mail.host, ADDRESSES);
    cluster.insist("DELETE", "/api/v1/namespaces/y/services/web", &Value::Null);
    expect_outside(lab, &tenants.host, own(a));
}

fn the_filters_follow_the_annotations(story @ Story { cluster, mail, .. }: &Story, flows: &Flows) {
    let (lab, router) = (&cluster.lab, cluster.lab.router());
    let denied = format!("{}, {}", router.address(), router.address6());
    story.annotate(json!({ "vipd/egress-ports": "tcp:25", "vipd/egress-denied-networks": denied }));
    flows.expect(own(&mail.node));
    expect_at(router, own(router), PORT, &mail.host, own(&mail.node));
    expect_outside(lab, &mail.host, ADDRESSES);

    story.annotate(json!({ "vipd/egress-ports": "smtp" }));
    expect_outside(lab, &mail.host, own(&mail.node));
    wait_until("the Service has an event", || {
        cluster.insist("GET", "/api/v1/namespaces/x/events", &Value::Null).to_string().contains("egress-ports cannot")
    });
    assert_eq!(lab.holder_of(ADDRESSES[0]).as_ref(), Some(&mail.node));
    story.annotate(json!({ "vipd/egress-ports": null }));
    flows.expect(ADDRESSES);
}

fn a_spare_takes_over_with_no_gap(Story { cluster, mail, .. }: &Story, _: &Flows) {
    let (lab, old) = (&cluster.lab, mail.node.daemon());
    let spare = mail.node.start_services(FLAGS);
    spare.wait_for_log("waits as a spare");
    old.signal(Signal::TERM);
    wait_until("the old daemon has exited", || {
        let source = source_seen(&mail.host, lab.client().address(), PORT, lab.client());
        assert_ne!(source, Some(mail.node.address()));
        !old.is_running()
    });
    spare.wait_for_log("connections now leave from");
    expect_outside(lab, &mail.host, ADDRESSES);
}

fn the_rules_end_with_the_daemon(Story { cluster, mail, .. }: &Story, flows: &Flows) {
    let (lab, a) = (&cluster.lab, &mail.node);
    a.freeze();
    expect_outside(lab, &mail.host, own(a));
    a.kill();
    wait_until("the table is gone", || !a.nft("list tables").contains("vipd-egress"));
    a.start_services(FLAGS);
    expect_outside(lab, &mail.host, ADDRESSES);
    flows.expect(ADDRESSES);
}

fn the_address_and_the_rules_follow_the_pods(Story { cluster, mail, peer, .. }: &Story, flows: &Flows) {
    let (lab, second) = (&cluster.lab, cluster.start_pod("x/mail-2", "mail", &peer.node));
    cluster.set_pods("x/mail", PORT, &[mail, &second]);
    wait_until("b has its rules ready", || second.node.nft("list ruleset").contains("snat ip to"));
    expect_outside(lab, &second.host, own(&second.node));

    assert!(mail.node.terminate().success());
    flows.expect(own(&mail.node));
    expect_outside(lab, &second.host, ADDRESSES);

    mail.node.start_services(FLAGS);
    cluster.set_pods("x/mail", PORT, &[mail]);
    flows.expect(ADDRESSES);
    expect_outside(lab, &second.host, own(&second.node));
    cluster.set_pods("x/mail", PORT, &[mail, &second]);
}

fn a_routed_address_is_on_one_node(Story { cluster, mail, peer, .. }: &Story, flows: &Flows) {
    let lab = &cluster.lab;
    lab.nodes().iter().for_each(|node| assert!(node.terminate().success()));
    flows.expect(own(&mail.node));
    lab.nodes().iter().for_each(|node| drop(node.start_services(&format!("{FLAGS} --route-table=198"))));
    for (address, via) in ADDRESSES.into_iter().zip(own(&mail.node)) {
        lab.client().ip(&format!("route add {address} via {via}"));
    }
    expect_outside(lab, &mail.host, ADDRESSES);
    wait_until("b has its rules ready", || peer.node.nft("list ruleset").contains("snat ip to"));
    let routes = |node: &Host| node.ip("route show table all").contains(&format!("{} dev", ADDRESSES[0]));
    assert_eq!([&mail.node, &peer.node].map(routes), [true, false]);
}
