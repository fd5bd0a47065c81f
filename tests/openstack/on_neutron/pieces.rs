//! What `ensure` makes, `check` reports and `remove` undoes.

use std::thread;

use super::*;
use crate::cloud::*;

#[test]
fn remove_undoes_what_ensure_made_once_the_last_node_has_left() {
    let project = Project::new(Lab::with_nodes(["a", "b"]).vips([VIP, VIP6]));
    let ([a, b], member) = (project.each_server(), &project.member);
    project.add_outsider();
    let group = member.create("security_group", json!({ "name": "nodes" }));
    let foreign = json!([{ "ip_address": "10.244.0.0/16", "mac_address": "00:00:5e:00:01:07" }]);
    member.update_port(&a.port, json!({ "security_groups": [group], "allowed_address_pairs": foreign }));
    member.update_port(&b.port, json!({ "security_groups": [group] }));
    member.update_port(&b.port, pairs([format!("{VIP}/32"), VIP6.to_string()]));
    let floating = || member.neutron("GET", "floatingips", Value::Null)["floatingips"].take();
    let udp_rules =
        || member.neutron("GET", "security-group-rules?protocol=udp", Value::Null)["security_group_rules"].take();
    let state = || (member.port(&a.port)["revision_number"].take(), project.port_with(VIP), floating(), udp_rules());
    let vips = format!("--vip {VIP} {VIP6}");
    let all = format!("{vips} --floating-ip public --security-group nodes");

    let before = state();
    let missing = ["a lacks the pair for 192.0.2.100", "no port reserves 2001:db8::64", "no floating IP", "6 pieces"];
    expect(openstack(&a, &format!("check {all}")), 1, &missing);
    expect(
        openstack(&b, &format!("check {vips}")),
        1,
        &["only by the CIDR 192.0.2.100/32", "warning  no security group"],
    );
    let plan = expect(openstack(&a, &format!("ensure --dry-run {all}")), 0, &[]);
    assert_eq!(plan.lines().filter(|line| line.starts_with("would")).count(), 6, "{plan}");
    assert_eq!(state(), before);

    thread::scope(|scope| {
        for server in [&a, &b] {
            scope.spawn(|| expect(openstack(server, &format!("ensure {all}")), 0, &[]));
        }
    });
    assert_eq!(project.pairs_of(&a), ["10.244.0.0/16", "192.0.2.100", "2001:db8::64"]);
    assert_eq!(project.pairs_of(&b), ["192.0.2.100", "192.0.2.100/32", "2001:db8::64"]);
    let (port, port6) = (project.port_with(VIP).unwrap(), project.port_with(VIP6).unwrap());
    assert_ne!(port["id"], port6["id"]);
    assert_eq!(floating().as_array().unwrap().iter().map(|ip| &ip["port_id"]).collect::<Vec<_>>(), [&port["id"]]);
    let rule = &udp_rules()[0];
    assert_eq!((&rule["remote_group_id"], &rule["port_range_max"]), (&json!(group), &json!(7446)));

    // The empty update of the VIP's port changes only its revision.
    let without_revision = |(revision, port, floating, rules): (_, Option<Value>, _, _)| {
        let mut port = port.unwrap();
        port.as_object_mut().unwrap().retain(|key, _| key != "revision_number" && key != "updated_at");
        (revision, port, floating, rules)
    };
    let made = without_revision(state());
    let again = expect(openstack(&a, &format!("ensure {all}")), 0, &[]);
    assert!(again.lines().all(|line| line.starts_with("ok")), "{again}");
    assert_eq!(without_revision(state()), made);

    // A floating IP that has come loose is put back, as clients know its address.
    let loose = format!("floatingips/{}", made.2[0]["id"].as_str().unwrap());
    member.neutron("PUT", &loose, json!({ "floatingip": { "port_id": null } }));
    expect(openstack(&a, &format!("ensure --vip {VIP} --floating-ip public")), 0, &["attached the floating IP"]);
    let made = state();
    assert_eq!((&made.2[0]["port_id"], made.2.get(1)), (&port["id"], None));

    let kept = "kept     port vipd-192.0.2.100, as there is still a pair for 192.0.2.100 on port b";
    expect(openstack(&a, &format!("remove {vips}")), 0, &[kept, "kept     the rule for UDP 7446"]);
    assert_eq!(member.port(&a.port)["allowed_address_pairs"], foreign);
    assert_eq!(member.port(&a.port)["tags"], json!([]));
    assert_eq!((floating(), udp_rules()), (made.2, made.3));

    // The pairs that b had from the start are not vipd's, and keep the rest in use.
    expect(openstack(&b, &format!("remove {vips}")), 0, &["2001:db8::64 on port b, which vipd did not add"]);
    assert_eq!(project.pairs_of(&b), ["192.0.2.100/32", "2001:db8::64"]);
    member.update_port(&b.port, pairs([""; 0]));
    expect(openstack(&a, &format!("ensure --vip {VIP}")), 0, &[]);
    let last = ["would    remove the pair", "would    release", "would    delete port", "would    delete the rule"];
    let before = state();
    expect(openstack(&a, &format!("remove --dry-run {vips}")), 0, &last);
    assert_eq!(state(), before);
    expect(openstack(&a, &format!("remove {vips}")), 0, &[]);
    assert_eq!((project.port_with(VIP), project.port_with(VIP6)), (None, None));
    assert_eq!((floating(), udp_rules()), (json!([]), json!([])));

    // A floating IP and a port that the user made stay, and the first is detached again.
    let own = member.create("floatingip", json!({ "floating_network_id": project.cloud.services.external_network() }));
    member
        .create("port", json!({ "network_id": project.network, "name": "mine", "fixed_ips": [{ "ip_address": VIP }] }));
    let address = floating()[0]["floating_ip_address"].as_str().unwrap().to_owned();
    expect(openstack(&a, &format!("ensure --vip {VIP} --floating-ip {address}")), 0, &["port mine reserves"]);
    assert_eq!(floating()[0]["fixed_ip_address"], json!(VIP));
    let in_use = format!("ensure --network cluster --vip 192.0.2.101 --floating-ip {address}");
    expect(openstack(&a, &in_use), 1, &["leads to another port"]);
    expect(openstack(&a, &format!("remove --vip {VIP}")), 0, &["detached", "port mine, which vipd did not make"]);
    assert_eq!((&floating()[0]["id"], &floating()[0]["port_id"]), (&json!(own), &Value::Null));
}

#[test]
fn the_vips_port_is_not_updated_where_something_else_adds_the_pairs() {
    let project = Project::new(Lab::with_nodes(["a"]));
    let [a] = project.each_server();
    project.allow_vips();
    let revision = || project.port_with(VIP).unwrap()["revision_number"].as_u64().unwrap();
    let before = revision();
    expect(openstack(&a, &format!("ensure --vip {VIP}")), 0, &["has the pair"]);
    assert_eq!(revision(), before);

    project.member.update_port(&a.port, pairs([""; 0]));
    expect(openstack(&a, &format!("ensure --vip {VIP}")), 0, &["added the pair"]);
    assert!(revision() > before);
}

#[test]
fn writers_that_race_for_one_port_lose_no_pair() {
    let project = Project::new(Lab::with_nodes(["a"]));
    let [a] = project.each_server();
    let vips = &ten_addresses()[..4];
    thread::scope(|scope| {
        for vip in vips {
            scope.spawn(|| expect(openstack(&a, &format!("ensure --vip {}", *vip)), 0, &["changed  added the pair"]));
        }
    });
    assert_eq!(project.pairs_of(&a), vips);

    // From a workstation: by a port's name, and by a server's ID, whose other ports are left alone.
    let server = "7c9e6679-7425-40de-944b-e07fc1f90ae7";
    let elsewhere = project.member.create("network", json!({ "name": "storage" }));
    let [first, second] = [&project.network, &elsewhere]
        .map(|network| project.member.create("port", json!({ "network_id": network, "device_id": server })));
    expect(openstack(&a, &format!("ensure --vip {VIP} --port a --server {server}")), 0, &[]);
    assert!(project.pairs_of(&a).contains(&VIP.to_string()));
    assert_eq!(project.member.port(&first)["allowed_address_pairs"][0]["ip_address"], json!(VIP));
    assert_eq!(project.member.port(&second)["allowed_address_pairs"], json!([]));
    expect(openstack(&a, &format!("check --vip {VIP} --port {second}")), 2, &["on no network that has a subnet"]);
    expect(openstack(&a, &format!("check --vip {VIP} --server cp-1")), 2, &["no compute service", "the server's ID"]);

    // Only the last page of this list has the port whose pair must keep the reservation.
    let listed = format!("ports?network_id={}&sort_key=id&sort_dir=desc", project.network);
    let last = project.member.neutron("GET", &listed, Value::Null)["ports"][0]["id"].take();
    expect(openstack(&a, "ensure --vip 192.0.2.101 --network cluster"), 0, &["reserved 192.0.2.101"]);
    project.member.update_port(last.as_str().unwrap(), pairs(["192.0.2.101"]));
    expect(openstack(&a, "remove --vip 192.0.2.101 --network cluster"), 0, &["there is still a pair"]);
}
