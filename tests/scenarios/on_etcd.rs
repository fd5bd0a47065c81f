//! Elections in a real three-member etcd.

use std::time::Instant;

use serde_json::Value;

use crate::lab::*;

const ELECTION: &str = "vipd/192.0.2.100";

/// Nodes a, b and c for vipd, and x, y and z for etcd.
fn lab_with_etcd(etcd_flags: &[&str]) -> (Lab, Etcd, [Host; 3], [Host; 3]) {
    let plan = Lab::with_nodes(["a", "b", "c", "x", "y", "z"]);
    let lab = plan.flags(["--lease-duration=8s", "--lease-renew-deadline=6s", "--lease-renew-interval=1s"]).build();
    let [a, b, c, x, y, z] = lab.each_node();
    let members = [x, y, z];
    let etcd = Etcd::start(&members, etcd_flags);
    // A node takes a vacant VIP if etcd is slow to answer.
    members.iter().for_each(|member| etcd.member(member).raise_priority());
    (lab, etcd, [a, b, c], members)
}

fn keys(etcd: &Etcd, member: &Host, election: &str, login: &[&str]) -> Option<Value> {
    let get = [&["get", "--prefix", election, "--sort-by=CREATE", "--write-out=json"], login].concat();
    serde_json::from_str(&etcd.try_ctl(member, &get).stdout).ok()
}

/// The id of the leading key's lease. A successor keeps that key, so the id in its name may be an earlier one.
fn leading_lease(etcd: &Etcd, member: &Host, election: &str, login: &[&str]) -> Option<String> {
    let id = keys(etcd, member, election, login)?["kvs"].as_array()?.iter().find_map(|key| key["lease"].as_i64())?;
    Some(format!("{id:x}"))
}

/// Waits for a renewal after which the node leads, so that a key left from before a fault does not count.
#[track_caller]
fn wait_until_leader(etcd: &Etcd, member: &Host, node: &Host, login: &[&str]) {
    let mut ends_before = None;
    wait_for_within(secs(60), &format!("{node} renews the leading key"), || {
        let (lease, asked) = (leading_lease(etcd, member, ELECTION, login)?, Instant::now());
        let answer = etcd.try_ctl(member, &[&["lease", "timetolive", &lease, "--write-out=json"], login].concat());
        let left = secs(serde_json::from_str::<Value>(&answer.stdout).ok()?["ttl"].as_u64()?);
        let renewed = asked + left >= *ends_before.get_or_insert(Instant::now() + left + secs(1));
        (renewed && etcd.candidates(member, ELECTION, login)?.first()? == node.name()).then_some(())
    });
}

#[test]
fn an_election_at_rest_adds_no_revision_and_outlasts_its_lease() {
    const TIMES: [&str; 3] = ["--lease-duration=4s", "--lease-renew-deadline=3s", "--lease-renew-interval=1s"];
    let lab = Lab::with_nodes(["a", "b", "x"]).build();
    let [a, b, x] = lab.each_node();
    let etcd = Etcd::start(std::slice::from_ref(&x), &[]);
    etcd.member(&x).raise_priority();
    // A routed group has only etcd to tell it that the holder is alive.
    let routed = ipv4(101);
    let file =
        lab.write("vipd.yaml", format!("groups: [vip: {VIP}, {{vip: {routed}, route-table: 198, elect: true}}]"));
    let start = |node: &Host| {
        node.start_daemon(
            node.command(vipd_path()).args(["run", "--config", &file]).args(TIMES).args(etcd.vipd_flags()),
        )
    };
    let leads = |node: &Host| etcd.candidates(&x, &format!("vipd/{routed}"), &[]) == Some(vec![node.to_string()]);
    start(&a);
    wait_until_leader(&etcd, &x, &a, &[]);
    wait_until("a leads the routed group", || leads(&a));
    start(&b);
    b.wait_until_following(&a);

    let revision = || keys(&etcd, &x, ELECTION, &[]).unwrap()["header"]["revision"].as_u64().unwrap();
    let before = revision();
    lab.assert_holder_stays_for(&a, secs(6));
    assert_eq!(revision(), before);
    assert!(!b.has_address(routed));

    a.power_off();
    wait_until("b leads the routed group", || leads(&b) && b.has_address(routed));
    wait_until_leader(&etcd, &x, &b, &[]);
}

#[test]
fn the_election_outlives_killed_and_black_holed_members() {
    let (lab, etcd, nodes, [x, y, z]) = lab_with_etcd(&[]);
    for node in &nodes {
        node.start_with(etcd.vipd_flags()).wait_for_log("the store answers");
    }
    let holder = lab.wait_for_holder();
    wait_until_leader(&etcd, &x, &holder, &[]);
    let since = Instant::now();

    // Whichever member the holder uses, its turn comes.
    for (member, other) in [(&x, &y), (&y, &z), (&z, &x)] {
        etcd.member(member).kill();
        wait_until_leader(&etcd, other, &holder, &[]);
        etcd.start_member(member);
        wait_until_leader(&etcd, member, &holder, &[]);
    }

    // Without a quorum for longer than the key lives, the VIP stays (P4).
    etcd.member(&x).freeze();
    etcd.member(&y).freeze();
    lab.assert_holder_stays_for(&holder, secs(12));
    etcd.member(&x).thaw();
    etcd.member(&y).thaw();
    wait_until_leader(&etcd, &z, &holder, &[]);
    etcd.try_ctl(&z, &["del", "--prefix", ELECTION]).expect_success();
    wait_until_leader(&etcd, &z, &holder, &[]);
    lab.assert_held_since(&holder, since);

    // A watched member vanishes without a reset, and so does the holder.
    for (member, other) in [(&x, &y), (&y, &z), (&z, &x)] {
        let old = lab.wait_for_holder();
        member.cut_off();
        old.power_off();
        let new = lab.wait_for_holder_other_than(&old);
        wait_until_leader(&etcd, other, &new, &[]);
        member.reconnect();
        old.power_on();
        old.start_with(etcd.vipd_flags());
        old.wait_until_following(&new);
        wait_until_leader(&etcd, member, &new, &[]);
    }
    lab.assert_never_two_answerers();
}

#[test]
fn another_programs_candidate_is_respected_in_the_lead_and_left_in_the_queue() {
    let (lab, etcd, [a, b, _], [x, ..]) = lab_with_etcd(&[]);
    // etcdctl elects with the library that kube-vip uses.
    let campaign = |name| x.spawn(etcd.ctl_command(&x).args(["elect", ELECTION, name]));
    let expect = |names: &[&str]| {
        wait_until(&format!("the candidates are {names:?}"), || {
            etcd.candidates(&x, ELECTION, &[]).is_some_and(|all| all == names)
        });
    };
    let first = campaign("first");
    expect(&["first"]);
    a.start_with(etcd.vipd_flags()).wait_for_log("the store answers");
    lab.assert_vacant_for(secs(10));
    first.terminate();
    lab.wait_until_held_by(&a);

    let queued = campaign("queued");
    expect(&["a", "queued"]);
    b.start_with(etcd.vipd_flags());
    b.wait_until_following(&a);
    a.vipd(["move", "b"]).expect_success();
    expect(&["b", "queued"]);
    b.power_off();
    expect(&["a", "queued"]);
    lab.assert_holder_stays_for(&a, secs(10));
    assert!(!queued.log().contains("queued"), "it was elected: {}", queued.log());

    assert!(a.terminate().success());
    queued.wait_for_log("queued");
    lab.assert_never_two_answerers();
}

#[test]
fn a_password_outlasts_its_tokens_and_a_wrong_one_is_explained() {
    let (lab, etcd, [a, b, c], [x, ..]) = lab_with_etcd(&["--auth-token-ttl=2", "--bcrypt-cost=4"]);
    for command in [
        "user add root:root-word",
        "user grant-role root root",
        "user add vipd:hush-hush",
        "role add vipd",
        "role grant-permission vipd --prefix readwrite vipd/",
        "user grant-role vipd vipd",
        "auth enable",
    ] {
        etcd.try_ctl(&x, &command.split(' ').collect::<Vec<_>>()).expect_success();
    }
    let root = ["--user=root:root-word"];
    lab.write("right", "hush-hush\n");
    lab.write("wrong", "hush-rush\n");
    let start = |node: &Host, file: &str| {
        let login = ["--etcd-user=vipd".to_owned(), format!("--etcd-password-file={file}")];
        node.start_with(etcd.vipd_flags().into_iter().chain(login))
    };
    start(&a, "right");
    wait_until_leader(&etcd, &x, &a, &root);
    let standby = start(&b, "right");
    standby.wait_for_log("the store answers");
    let refused = start(&c, "wrong");
    let status = c.wait_for_status("authentication failed");
    assert!(c.terminate().success());

    // A standby only watches, so its token expires unused.
    lab.assert_holder_stays_for(&a, secs(6));
    assert!(a.terminate().success());
    wait_until_leader(&etcd, &x, &b, &root);
    assert!(![status, refused.log(), standby.log()].concat().contains("hush"));
}

#[test]
fn with_the_lease_required_a_holder_cut_off_from_etcd_lets_go_first() {
    let (lab, etcd, nodes, members) = lab_with_etcd(&[]);
    for node in &nodes {
        node.start_with(etcd.vipd_flags().into_iter().chain(["--require=lease".into()]));
    }
    let isolated = lab.wait_for_holder();
    lab.partition([&isolated], &lab.nodes_other_than(&isolated));
    let stopping = lab.wait_for_holder_other_than(&isolated);
    lab.heal();
    isolated.wait_until_following(&stopping);
    assert!(stopping.terminate().success());
    wait_until_leader(&etcd, &members[0], &lab.wait_for_holder_other_than(&stopping), &[]);
    lab.assert_never_two_answerers();
}

#[test]
fn kube_vips_own_etcd_manifest_campaigns_under_its_prefix() {
    const PREFIX: &str = "kube-system-plndr-cp-lock";
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    let etcd = Etcd::start(&lab.nodes(), &[]);
    for (file, mounted) in [("ca.crt", "ca.crt"), ("client.crt", "server.crt"), ("client.key", "server.key")] {
        let contents = std::fs::read(lab.path(&format!("etcd-{file}"))).unwrap();
        lab.write(&format!("etc/kubernetes/pki/etcd/{mounted}"), contents);
    }
    let start = |node: &Host| node.start_daemon(&mut Configuration::named("etcd-election").command(node, "etc", None));
    let expect_holder = |node: &Host, identity: &str| {
        lab.wait_until_held_by(node);
        assert!(node.ip("address show dev eth0").contains(&format!("inet {VIP}/32")));
        wait_until(&format!("{identity} leads, with a lease of 2 s"), || {
            let names = etcd.candidates(node, PREFIX, &[]).unwrap_or_default();
            let lease = leading_lease(&etcd, node, PREFIX, &[]);
            names.first().is_some_and(|name| name == identity)
                && lease.is_some_and(|id| {
                    etcd.try_ctl(node, &["lease", "timetolive", &id]).stdout.contains("granted with TTL(2s)")
                })
        });
    };

    start(&a);
    expect_holder(&a, "node-1");
    Configuration::assert_unprivileged(&a.daemon());
    start(&b);
    b.wait_until_following(&a);
    assert!(a.terminate().success());
    expect_holder(&b, "node-2");
    // By now the lease of a has ended.
    lab.assert_holder_stays_for(&b, secs(3));
    expect_holder(&b, "node-2");
    // The manifest asks for debug logs, and no API server answers the check.
    assert!(!a.daemon().log().contains("failed with error"));
    lab.assert_never_two_answerers();
}

#[test]
fn a_leader_under_the_elections_older_name_is_respected() {
    let (lab, etcd, [a, ..], [x, ..]) = lab_with_etcd(&[]);
    let older = x.spawn(etcd.ctl_command(&x).args(["elect", "older", "veteran"]));
    older.wait_for_log("veteran");
    a.start_with(etcd.vipd_flags().into_iter().chain(["--older-etcd-election=older".into()]));
    a.wait_for_status("older in etcd names veteran");
    lab.assert_vacant_for(secs(5));
    older.terminate();
    lab.wait_until_held_by(&a);
    wait_until_leader(&etcd, &x, &a, &[]);
}

#[test]
fn a_group_that_gains_a_lower_vip_moves_to_that_vips_election_and_keeps_its_holder() {
    let lab = Lab::with_nodes(["a", "b", "x"]).build();
    let [a, b, x] = lab.each_node();
    let etcd = Etcd::start(std::slice::from_ref(&x), &[]);
    let configure = |vips| lab.write("vipd.yaml", format!("vip: [{vips}]\nrequire: lease"));
    let file = configure("192.0.2.100");
    for node in [&a, &b] {
        node.start_daemon(node.command(vipd_path()).args(["run", "--config", &file]).args(etcd.vipd_flags()));
        lab.wait_until_held_by(&a);
    }
    wait_until("a has peer UDP", || a.status()["groups"][0]["nodes"][1]["udp"] == true);
    let since = Instant::now();

    configure("192.0.2.99, 192.0.2.100");
    for node in [&b, &a] {
        node.vipd(["reload"]).expect_success();
    }
    wait_until("a leads the new election", || {
        etcd.candidates(&x, "vipd/192.0.2.99", &[]).is_some_and(|names| names.first().is_some_and(|it| it == "a"))
    });
    b.wait_until_following(&a);
    lab.assert_held_since(&a, since);
}
