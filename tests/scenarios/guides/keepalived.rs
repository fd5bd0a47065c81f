//! `docs/guides/keepalived.md`, beside a real keepalived.

use std::time::Instant;

use super::without_title;
use crate::lab::manual::{Machine, Page};
use crate::lab::*;

const CONF: &str = "/etc/keepalived/keepalived.conf";
const YAML: &str = "/etc/vipd/vipd.yaml";

#[test]
fn the_switch_over_and_the_way_back_lose_no_datagram_and_outlast_a_reboot() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [mut a, mut b] = lab.each_node().map(|node| Machine::new(&lab, &node));
    let page = Page::read("guides/keepalived.md");
    let commands = |section| page.section(section).blocks("sh");
    for (machine, priority) in [(&mut a, "priority 150"), (&mut b, "priority 100")] {
        machine.write(CONF, &page.file(CONF).replace("priority 150", priority));
        machine.write(YAML, "");
        machine.run(&commands("Translating")[0]);
    }
    assert_eq!(a.run(&format!("cat {YAML}")), without_title(&page.file(YAML)));
    a.run("systemctl enable --now keepalived");
    lab.wait_until_held_by(&a.host);
    b.run("systemctl enable --now keepalived");
    b.unit("keepalived").wait_for_log("Entering BACKUP STATE");

    let client = lab.client().watching_every(VIP, millis(1));
    client.wait_until_served_by(&a.host);
    let since = Instant::now();
    let [on_backup, on_master] = commands("Switching over").try_into().unwrap();
    b.run(&on_backup);
    b.host.wait_for_status(&a.host.mac().to_string());
    a.run(&on_master);
    assert_eq!(lab.settle(), a.host);
    a.unit("vipd").wait_for_log("web is now INSTANCE web MASTER 150");
    client.assert_lost_nothing_since(since);
    lab.assert_held_since(&a.host, since);

    a.host.power_off();
    client.wait_until_served_by(&b.host);
    a.boot();
    assert_eq!(a.running_units(), ["vipd"]);
    lab.wait_until_held_by(&a.host);
    client.wait_until_served_by(&a.host);

    let since = Instant::now();
    let [on_standby, on_holder, on_the_others] = commands("Going back").try_into().unwrap();
    b.run(&on_standby);
    a.run(&on_holder);
    b.run(&on_the_others);
    b.unit("keepalived").wait_for_log("Entering BACKUP STATE");
    client.assert_lost_nothing_since(since);
    lab.assert_held_since(&a.host, since);
    assert!(!a.host.ip("address show dev lo").contains(&VIP.to_string()));

    b.host.power_off();
    b.boot();
    assert_eq!(b.running_units(), ["keepalived"]);
}
