//! The examples of `docs/guides/standalone.md`. The Patroni lab runs the third.

use crate::lab::manual::{Machine, Page, sh};
use crate::lab::*;

const YAML: &str = "/etc/vipd/vipd.yaml";

/// Gives both nodes the example's files, and runs its commands on them.
fn follow<'a>(lab: &'a Lab, example: &Page, service_file: &str) -> [Machine<'a>; 2] {
    lab.each_node().map(|node| {
        let mut machine = Machine::new(lab, &node);
        machine.copy(example, &[service_file, YAML]);
        machine.run(&example.blocks("sh")[0]);
        machine
    })
}

#[test]
fn the_haproxy_pair_serves_when_one_hangs_and_when_one_loses_power() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let mut backends = Machine::new(&lab, lab.router());
    let answer = "http-request return status 200 content-type text/plain lf-string %[src]";
    backends.write("/etc/haproxy/haproxy.cfg", &format!("listen app\n mode http\n bind :8080\n {answer}\n"));
    backends.run("ip address add 192.0.2.21 dev eth0\nip address add 192.0.2.22 dev eth0\nsystemctl restart haproxy");
    let example = Page::read("guides/standalone.md").section("An HAProxy pair");
    let [mut first, mut second] = follow(&lab, &example, "/etc/haproxy/haproxy.cfg");
    let get = |url: String| sh(lab.client(), &format!("curl --silent --noproxy '*' --max-time 2 {url} || true"));
    let wait_until_proxied_by = |machine: &Machine| {
        let node = &machine.host;
        wait_until(&format!("{node} proxies a request"), || {
            get(format!("http://{VIP}/")) == node.address().to_string()
        });
    };
    if lab.settle() == second.host {
        std::mem::swap(&mut first, &mut second);
    }
    wait_until_proxied_by(&first);

    first.unit("haproxy").freeze();
    lab.wait_until_held_by(&second.host);
    wait_until_proxied_by(&second);
    wait_until("the metrics name the holder", || {
        get(format!("http://{}:2112/metrics", second.host.address())).contains("vipd_holder{group=\"web\"} 1")
    });

    first.unit("haproxy").thaw();
    second.host.power_off();
    wait_until_proxied_by(&first);
    lab.assert_never_two_answerers();
}

#[test]
fn anycast_dns_is_routed_to_the_nodes_that_answer() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let example = Page::read("guides/standalone.md").section("Anycast DNS");
    let mut router = Machine::new(&lab, lab.router());
    router.copy(&example, &["/etc/bird/bird.conf"]);
    router.run("systemctl restart bird");
    let [mut a, b] = follow(&lab, &example, "/etc/dnsmasq.d/anycast.conf");
    let wait_until_served_by = |nodes: &[&Host]| {
        wait_until(&format!("the router's next hops are {nodes:?}"), || {
            let route = lab.router().ip("route show 203.0.113.53");
            lab.nodes().iter().all(|node| route.contains(&format!("via {} ", node.address())) == nodes.contains(&node))
        });
        let query = "dig @203.0.113.53 +short +time=1 +tries=1 health.example.test || true";
        wait_until("a query is answered", || sh(lab.router(), query) == "192.0.2.99\n");
    };
    wait_until_served_by(&[&a.host, &b.host]);

    a.run("systemctl stop dnsmasq");
    wait_until_served_by(&[&b.host]);
    a.run("systemctl restart dnsmasq");
    wait_until_served_by(&[&a.host, &b.host]);

    b.host.power_off();
    wait_until_served_by(&[&a.host]);
}

#[test]
fn the_readmes_file_loads() {
    let lab = Lab::with_nodes(["a"]).build();
    let mut machine = Machine::new(&lab, &lab.node("a"));
    machine.copy(&Page::read("../README.md"), &[YAML]);
    assert!(machine.run(&format!("vipd run --config {YAML} --dry-run")).contains("vip: [192.0.2.100]"));
}
