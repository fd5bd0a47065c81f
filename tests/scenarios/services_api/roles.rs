//! Roles that are narrower than kube-vip's published one, and under which it still serves Services.

use super::*;

const WEB: [IpAddr; 2] = [ipv4(110), ipv6(110)];

#[test]
fn any_role_under_which_kube_vip_serves_services_is_enough() {
    let cluster = cluster(Lab::with_nodes(["a"]).vips(WEB));
    let (lab, a) = (&cluster.lab, cluster.lab.node("a"));
    cluster.add_node_object(&a);
    let mut dual = json!({ "spec": { "ipFamilyPolicy": "RequireDualStack" } });
    dual["metadata"]["annotations"]["kube-vip.io/loadbalancerIPs"] = format!("{},{}", WEB[0], WEB[1]).into();
    LoadBalancer::create(&cluster, "x", "web", 80, dual).serve_on(&a);

    let core = |resources: &[&str]| json!({ "apiGroups": [""], "resources": resources, "verbs": ["get", "list", "watch", "update"] });
    let (services, endpoints) = (core(&["services", "services/status"]), core(&["endpoints"]));
    let for_an_election = Cluster::lease_rule(&["get", "create", "update"]);
    let cases = [
        (json!([services, endpoints, for_an_election]), "--kube-vip-services-lease=kube-system/plndr-svcs-lock"),
        (json!([services, for_an_election]), "--kube-vip-service-election=all"),
    ];
    for (rules, flag) in cases {
        cluster.grant(rules);
        a.start_services(&format!("--services-need-endpoints {flag}"));
        WEB.into_iter().for_each(|address| wait_until_on(lab, address, &a));
        assert!(a.terminate().success());
        WEB.into_iter().for_each(|address| wait_until_gone(lab, address));
    }

    // With routes, kube-vip elects nobody.
    cluster.grant(json!([services, endpoints]));
    a.start_services("--route-table=198");
    LoadBalancer::create(&cluster, "x", "new", 80, asking(ipv4(111))).wait_until_at(&[ipv4(111)]);
    wait_until("a has the route", || a.ip("route show table all").contains("192.0.2.111 dev"));
    assert!(a.terminate().success());

    // With no Lease, nothing says whether another node has this address's subnet.
    LoadBalancer::create(&cluster, "x", "far", 80, asking([203, 0, 113, 50].into()));
    a.start_services("");
    wait_until("doctor names the missing right", || a.vipd(["doctor", "--json"]).stdout.contains("subnets_unknown"));
}
