//! kube-vip's `vip_ddns` under both programs. With `--nocapture` this prints what a client sees.

use std::time::Instant;

use super::addresses;
use crate::lab::Manager::{KubeVip, Vipd};
use crate::lab::*;

#[test]
#[ignore = "needs real kube-vip: set KUBE_VIP_BIN"]
fn a_user_who_changes_only_the_image_keeps_the_address_and_the_name() {
    let cluster = Lab::with_nodes(["a", "b"]).cluster();
    let (lab, [a, b]) = (&cluster.lab, cluster.lab.each_node());
    lab.write("hosts", "127.0.0.1 kubernetes\n");
    cluster.write_kubeconfig("vip.conf", "vip", VIP);
    for node in [&a, &b] {
        cluster.start_api(node);
        cluster.add_node_object(node);
    }
    cluster.grant(Cluster::kube_vip_rules());
    let mut server = DhcpServer::dnsmasq(lab);
    let run = |node: &Host, manager| {
        let mut command = node.manager_command(manager, None);
        command.envs([
            ("kubernetes_addr", "https://kubernetes:6443"),
            ("address", "api.lab.test"),
            ("vip_ddns", "true"),
        ]);
        node.start_daemon(&mut command).wait_for_log(if manager == Vipd { "the store answers" } else { "leader" });
    };

    run(&a, KubeVip);
    let vip = wait_for_within(secs(90), "kube-vip has a lease", || addresses(&server).pop());
    lab.observer().watch_only(&[vip]);
    let client = lab.client().watching_every(vip, millis(2));
    let step = |name: &str, successor: &Host, fault: &dyn Fn()| {
        let since = Instant::now();
        fault();
        wait_for_within(secs(90), name, || lab.holder_of(vip).filter(|holder| holder == successor));
        client.wait_until_served_by(successor);
        println!("{name:50} outage {:9.3?}", client.outage_since(since).length);
    };
    let reboot = |node: &Host, manager| {
        node.power_on();
        cluster.start_api(node);
        run(node, manager);
    };
    step("kube-vip starts", &a, &|| run(&b, KubeVip));
    step("kube-vip's holder loses power", &b, &|| a.power_off());
    reboot(&a, Vipd);
    step("kube-vip's holder stops, and vipd takes over", &a, &|| _ = b.terminate());
    run(&b, Vipd);
    wait_until("the server has one lease, under the name", || {
        addresses(&server) == [vip] && server.resolve(lab.client(), "api.lab.test") == [vip]
    });
    wait_until("the nodes hear each other", || a.hears(&b, "standby") && b.hears(&a, "holder"));
    server.stop();
    step("vipd's holder loses power, with the server down", &b, &|| a.power_off());
}
