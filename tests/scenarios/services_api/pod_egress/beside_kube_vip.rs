//! The same manifests under real kube-vip and under vipd.

use std::thread;

use super::*;
use crate::lab::Manager::{KubeVip, Vipd};

fn start(node: &Host, manager: Manager) {
    let mut command = node.manager_command(manager, None);
    command.env_remove("address").envs([("cp_enable", "false"), ("svc_enable", "true"), ("svc_election", "true")]);
    command.envs([("vip_subnet", "32,128"), ("KUBERNETES_SERVICE_HOST", "198.51.100.1")]);
    node.start_daemon(command.envs([("vip_leaseduration", "5"), ("vip_renewdeadline", "3"), ("vip_retryperiod", "1")]));
}

/// One letter for each destination: whether it sees the `A`ddress, the `n`ode or the `p`od.
fn sources(Story { cluster, mail, peer, cluster_ips }: &Story) -> String {
    let (outside, router) = (cluster.lab.client(), cluster.lab.router());
    let letter = |(to, port, server): (IpAddr, u16, &Host)| match source_seen(&mail.host, to, port, server) {
        Some(source) if ADDRESSES.contains(&source) => 'A',
        Some(source) if own(&mail.node).contains(&source) => 'n',
        Some(source) if mail.addresses.contains(&source) => 'p',
        _ => '-',
    };
    let destinations = [
        (outside.address(), PORT, outside),
        (outside.address6(), PORT, outside),
        (outside.address(), PORT + 1, outside),
        (router.address(), PORT, router),
        (peer.node.address(), PORT, &peer.node),
        (peer.addresses[0], PORT, &peer.host),
        (cluster_ips[0], PORT, &peer.host),
    ];
    destinations.map(letter).iter().collect()
}

fn manifest(name: &str, text: &str) -> Value {
    let mut service = Story::example();
    let addresses = format!("{},{}", ADDRESSES[0], ADDRESSES[1]);
    service["metadata"]["annotations"] = json!({ "kube-vip.io/loadbalancerIPs": addresses, "kube-vip.io/egress": "true", format!("kube-vip.io/{name}"): text });
    service["spec"]["externalTrafficPolicy"] = "Local".into();
    service
}

#[test]
#[ignore = "needs real kube-vip: set KUBE_VIP_BIN"]
fn servers_see_the_same_sources_but_for_the_differences_in_the_manual() {
    let story = Story::new(&["--watch-cache=false"]);
    let (cluster, a) = (&story.cluster, &story.mail.node);
    let mut rules = kube_vips_rules(true).as_array().unwrap().clone();
    rules.push(
        json!({ "apiGroups": ["", "networking.k8s.io"], "resources": ["pods", "servicecidrs"], "verbs": ["list"] }),
    );
    cluster.grant(rules.into());

    // The destinations: an outside server by IPv4, by IPv6 and on another port, the router, a Node, a pod, a cluster IP.
    let cases = [
        ("egress-internal", "true", ["AnAAAAA", "AAAAnpp"]),
        ("egress-ipv6", "true", ["nAnnnpp", "nAnnnpp"]),
        ("egress-destination-ports", "tcp:25", ["AnnAAAA", "AAnAnpp"]),
        ("egress-allowed-networks", "192.0.2.2/32", ["AnAnnpp", "AnAnnpp"]),
        ("egress-denied-networks", "192.0.2.1/32", ["AnAnAAA", "AAAnnpp"]),
        ("egress-detect-api-server", "true", ["AnAAAAA", "AAAAnpp"]),
        ("egress-no-internal-traffic", "true", ["AnAAAAA", "AAAAnpp"]),
    ];
    let seen = cases.map(|(name, text, _)| {
        story.create(&manifest(name, text));
        start(a, KubeVip);
        wait_until("kube-vip translates", || sources(&story).contains('A'));
        thread::sleep(secs(1));
        let under_kube_vip = sources(&story);
        a.kill();

        start(a, Vipd);
        a.daemon().wait_for_log("connections now leave from");
        wait_until("kube-vip's rules are gone", || !a.nft("list ruleset").contains("kube_vip_snat"));
        thread::sleep(secs(3));
        let under_vipd = sources(&story);
        assert!(a.terminate().success());
        cluster.insist("DELETE", SERVICE, &Value::Null);
        (name, text, [under_kube_vip, under_vipd])
    });
    assert_eq!(seen, cases.map(|(name, text, expected)| (name, text, expected.map(String::from))));
}
