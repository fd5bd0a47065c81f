//! The first example of `docs/guides/openstack.md`, run as it is printed.

use super::openstack;
use crate::cloud::*;
use crate::lab::manual::{Machine, Page};
use crate::lab::*;

#[test]
fn the_guides_vip_serves_a_client_across_a_power_loss() {
    let project = Project::new(Lab::with_nodes(["a", "b"]));
    let [a, b] = project.each_server();
    let example = Page::read("guides/openstack.md").section("A VIP between servers");
    for server in [&a, &b] {
        let mut machine = Machine::new(&project.lab, server);
        machine.copy(&example, &["/etc/vipd/vipd.yaml"]);
        for line in example.blocks("sh")[0].lines() {
            match line.strip_prefix("vipd openstack ") {
                Some(words) => openstack(server, &machine.with_own_files(words)),
                None => machine.run(line),
            };
        }
    }
    let judge = project.judge();
    judge.assert_served_by(&a);
    a.power_off();
    judge.assert_served_by(&b);
}
