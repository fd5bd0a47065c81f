//! Real users' kube-vip configurations for ARP mode, with a pod's mounts and capabilities and kube-vip's role.

use std::fs;

use serde_json::Value;

use crate::commands::group;
use crate::lab::*;

/// How a configuration reaches the API, and the Lease that it asks for.
struct Case {
    name: &'static str,
    has_kubeconfig: bool,
    /// The lab's directory with its service account.
    account: Option<&'static str>,
    api_port: u16,
    holders: [&'static str; 2],
    seconds: u64,
}

#[test]
fn each_configuration_puts_the_vip_on_its_link_and_elects_on_its_lease() {
    let cluster = Lab::with_nodes(["a", "b"]).cluster();
    let lab = &cluster.lab;
    let [a, b] = lab.each_node();
    cluster.start_api(&a);
    cluster.grant(Cluster::kube_vip_rules());
    cluster.write_kubeconfig("with-kubeconfig/kubernetes/admin.conf", "vip", VIP);
    fs::create_dir(lab.path("empty")).unwrap();
    for (account, token) in [("account", "vip-token"), ("useless-account", "unknown-token")] {
        lab.write(&format!("{account}/token"), token);
        lab.write(&format!("{account}/namespace"), "kube-system");
        lab.write(&format!("{account}/ca.crt"), fs::read(lab.path("ca.crt")).unwrap());
    }
    // The one server stands in for minikube's too.
    for hook in ["output", "prerouting"] {
        let rules = "tcp dport 8443 redirect to :6443;";
        a.nft(&format!("table ip minikube {{ chain {hook} {{ type nat hook {hook} priority -100; {rules} }}; }}"));
    }

    let pod = Case { name: "", has_kubeconfig: true, account: None, api_port: 6443, holders: ["a", "b"], seconds: 15 };
    let named = Case { holders: ["node-1", "node-2"], seconds: 5, ..pod };
    for case in [
        Case { name: "k3s-ansible", has_kubeconfig: false, account: Some("account"), ..pod },
        Case { name: "cluster-api-vsphere", ..pod },
        Case { name: "rke2-ansible", account: Some("useless-account"), ..named },
        Case { name: "minikube-ha", api_port: 8443, ..named },
    ] {
        lab.note(format!("* {}", case.name));
        let configuration = Configuration::named(case.name);
        let start = |node: &Host| {
            let etc = if case.has_kubeconfig { "with-kubeconfig" } else { "empty" };
            node.start_daemon(&mut configuration.command(node, etc, case.account));
        };
        let expect_holder = |node: &Host, identity: &str| {
            lab.wait_until_held_by(node);
            assert!(node.ip("address show dev eth0").contains(&format!("inet {VIP}/32")));
            wait_until(&format!("the Lease names {identity}"), || {
                let spec = cluster.try_lease()["spec"].take();
                spec["holderIdentity"] == identity && spec["leaseDurationSeconds"] == case.seconds
            });
        };
        start(&a);
        expect_holder(&a, case.holders[0]);
        Configuration::assert_unprivileged(&a.daemon());
        a.wait_until_ready();
        assert_eq!(group(&a)["store"]["server"], format!("127.0.0.1:{}", case.api_port));

        start(&b);
        b.wait_until_following(&a);
        assert!(!b.has_address(VIP));
        assert!(a.terminate().success());
        expect_holder(&b, case.holders[1]);
        assert!(b.terminate().success());
        cluster.insist("DELETE", LEASE, &Value::Null);
    }
    lab.assert_never_two_answerers();
}
