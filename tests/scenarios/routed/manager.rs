//! `vipd manager`, with real users' BGP and routing-table configurations for kube-vip.

use serde_json::Value;

use super::router::Bird;
use super::*;

/// The lab has no API server here, so the check is turned off. The configurations' VIP is the lab's usual one.
fn start_as(node: &Host, name: &str) -> Process {
    let all: Vec<Value> = serde_json::from_str(include_str!("../../data/kube-vip.json")).unwrap();
    let configuration = all.iter().find(|configuration| configuration["name"] == name).unwrap();
    let arguments = configuration["args"].as_array().unwrap().iter().filter_map(Value::as_str);
    let variables =
        configuration["env"].as_object().unwrap().iter().map(|(name, value)| (name, value.as_str().unwrap()));
    let mut command = node.pod_command(vipd_path(), None);
    command.arg("manager").args(arguments).envs(variables).env("VIPD_CHECK", "none");
    node.start_daemon(&mut command)
}

#[test]
fn cluster_apis_template_announces_the_address_that_it_had_put_on_lo() {
    let lab = Lab::with_nodes(["a"]).build();
    let (a, router) = (lab.node("a"), router_for_all(&lab, &Bird, false));
    a.ip(&format!("address add {VIP}/32 dev lo"));
    start_as(&a, "cluster-api-equinix-bgp");
    assert_eq!(router.wait_for_path(VIP).as_path, [65000]);

    for line in [
        r#"kube_vip_manager_bgp_session_info{peer="192.0.2.1:179",state="SESSION_STATE_ESTABLISHED"} 1"#,
        r#"vipd_bgp_session_up{group="192.0.2.100",peer="192.0.2.1"} 1"#,
        r#"vipd_bgp_announced{group="192.0.2.100",peer="192.0.2.1"} 1"#,
    ] {
        crate::monitoring::wait_for_metric(&a, line);
    }
    assert!(a.terminate().success());
    assert!(!a.has_address(VIP));
    router.wait_for_announcers(&lab, []);
}

#[test]
fn the_helm_values_announce_to_the_one_of_two_internal_peers_that_is_up() {
    let lab = Lab::with_nodes(["a"]).build();
    let a = lab.node("a");
    let config = Bird::config(&[Neighbour { asn: 65005, ..Neighbour::at(a.address()) }]).replace("65001", "65005");
    Bird::run(&lab, lab.router(), &config);
    start_as(&a, "homelab-helm-bgp");
    a.wait_for_status("to 1 of 2 routers");
    wait_until("the router has the route", || Bird.paths(lab.router(), VIP).len() == 1);
}

#[test]
fn openshifts_manifest_puts_a_route_in_its_table_on_every_node() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    for node in lab.nodes() {
        start_as(&node, "openshift-table").wait_for_log("holding");
        assert!(node.has_address(VIP) && node.ip("route show table 198 proto 248").contains(&VIP.to_string()));
    }
}
