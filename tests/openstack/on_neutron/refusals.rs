//! What Neutron or vipd refuses, and what the user is told to do about it.

use super::*;
use crate::cloud::*;

#[test]
fn each_refusal_names_its_cause_and_whom_to_ask() {
    let project = Project::new(Lab::with_nodes(["a"]));
    let ([a], member, admin) = (project.each_server(), &project.member, &project.cloud.services.admin);
    let ensure = format!("ensure --vip {VIP}");
    let port = |fields: Value| {
        let mut port = json!({ "network_id": project.network });
        port.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        port
    };

    expect(openstack(&a, "ensure --vip 198.51.100.9 --interface eth0"), 2, &["its subnets: 192.0.2.0/24"]);
    expect(openstack(&a, &format!("{ensure} --interface api")), 2, &["no port has", "the MAC of api"]);
    expect(openstack(&a, &format!("{ensure} --port a&name=b")), 2, &["there is no port \"a&name=b\""]);

    // Another server's address gets no pair, which would let this node take its traffic.
    let server =
        json!({ "device_owner": "compute:nova", "device_id": "db", "fixed_ips": [{ "ip_address": "192.0.2.50" }] });
    member.create("port", port(server));
    expect(openstack(&a, "ensure --vip 192.0.2.50"), 1, &["belongs to compute:nova db"]);
    assert_eq!(project.pairs_of(&a), [""; 0]);

    // Doctor needs no flag to look, but takes a cloud that does not know this node for somebody else's.
    let doctor = |flags: &str| a.vipd(format!("doctor --vip {VIP} --json {flags}").split_whitespace());
    expect(doctor(""), 1, &["\"openstack_pair\"", "\"openstack_port\"", "2 findings"]);
    expect(doctor("--openstack"), 0, &["\"OpenStack\""]);
    expect(doctor("--openstack --openstack-cloud another"), 1, &["\"openstack_api\"", "has no cloud"]);
    // Other projects' holders answer for the VIP on that link.
    expect(doctor("--interface api --ignore no_subnet,vip_in_use"), 0, &["no port has"]);

    // With no pair, a reserved port would draw the VIP's traffic to nowhere.
    member.update_port(&a.port, pairs(ten_addresses()));
    expect(openstack(&a, &ensure), 1, &["has 10 pairs", "raise Neutron's max_allowed_address_pair"]);
    assert_eq!((project.pairs_of(&a), project.port_with(VIP)), (ten_addresses(), None));
    member.update_port(&a.port, pairs([""; 0]));

    member.create("port", port(json!({ "name": "open", "port_security_enabled": false })));
    expect(openstack(&a, &format!("{ensure} --port open")), 0, &["needs no pair", "warning  192.0.2.100 is left"]);
    assert_eq!(project.port_with(VIP), None);

    // No pair shows whether such a node's VIP is in use, so only a command that names no node frees it.
    let network = format!("--vip {VIP} --network {}", project.network);
    expect(openstack(&a, &format!("ensure {network}")), 0, &["changed"]);
    expect(openstack(&a, &format!("remove --vip {VIP} --port open")), 0, &["name only the --network"]);
    assert!(project.port_with(VIP).is_some());
    expect(openstack(&a, &format!("remove {network}")), 0, &["changed"]);
    assert_eq!(project.port_with(VIP), None);

    let quota =
        |ports: i32| admin.neutron("PUT", &format!("quotas/{}", project.id), json!({ "quota": { "port": ports } }));
    quota(3);
    expect(openstack(&a, &ensure), 1, &["added the pair", "409 Conflict", "raise the project's quota of ports"]);
    quota(-1);
    project.cloud.services.external_network();
    expect(openstack(&a, &format!("{ensure} --floating-ip public")), 1, &["Join the VIP's subnet to a router"]);

    // A guest on this project's network may neither set pairs nor choose an address.
    let name = format!("{}-guest", project.name);
    let (guest_id, guest) = project.cloud.services.add_project(&name);
    let sharing = json!({
        "object_type": "network", "object_id": project.network, "action": "access_as_shared", "target_tenant": guest_id,
    });
    member.neutron("POST", "rbac-policies", json!({ "rbac_policy": sharing }));
    let guests_port = guest.create("port", port(json!({ "name": "guest" })));
    let file = project.lab.write("guest.yaml", project.clouds_yaml().replace(&project.name, &name));
    let as_guest = format!("ensure --vip 192.0.2.101 --credentials {file}");
    let command = format!("openstack port set --allowed-address ip-address=192.0.2.101 {guests_port}");
    expect(
        openstack(&a, &format!("{as_guest} --port guest")),
        1,
        &["403 Forbidden", "Ask the cloud's admin", &command],
    );
    expect(openstack(&a, &format!("{as_guest} --network cluster")), 1, &["403 Forbidden", "openstack port create"]);

    // Once the admin has done as asked, the guest has nothing left to do.
    admin.update_port(&guests_port, pairs(["192.0.2.101"]));
    admin.create("port", port(json!({ "project_id": guest_id, "fixed_ips": [{ "ip_address": "192.0.2.101" }] })));
    expect(openstack(&a, &format!("{as_guest} --port guest")), 0, &["has the pair", "reserves 192.0.2.101"]);

    // The network's owner sees the guest's port, but may not update it.
    let warning = "warning  cannot update the port of 192.0.2.101";
    expect(openstack(&a, "ensure --vip 192.0.2.101"), 0, &["added the pair", warning, "ask the port's owner"]);
}
