//! Real keepalived beside vipd, as after a switch-over that stopped it and did not disable it.

use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::symlink;

use super::Diagnosis;
use crate::lab::*;

fn keepalived_conf(vip: IpAddr) -> String {
    format!(
        "vrrp_instance web {{\n interface eth0\n virtual_router_id 51\n priority 255\n state MASTER\n \
         virtual_ipaddress {{\n {vip}\n }}\n}}\n"
    )
}

#[test]
fn keepalived_on_a_standby_is_named_there_and_on_the_holder() {
    for vip in [VIP, VIP6] {
        let lab = Lab::with_nodes(["a", "b"]).vips([vip]).build();
        let [a, b] = lab.each_node();
        lab.start_with_holder(&a);
        lab.settle();
        let file = lab.write("keepalived.conf", keepalived_conf(vip));
        let flags = "--dont-fork --log-console --no-syslog --vrrp --pid keepalived.pid --vrrp_pid vrrp.pid --use-file";
        b.spawn(b.pod_command("keepalived", None).args(flags.split(' ')).arg(&file));

        b.daemon().wait_for_log("keepalived runs on this node too");
        a.daemon().wait_for_log(&format!("({}) is the VRRP master for {vip}, in virtual router 51", b.mac()));
        b.doctor("").assert_says(&["other_manager", "keepalived runs beside vipd", &format!("{file} has {vip}")]);
        let on_the_holder = a.doctor("");
        on_the_holder.assert_says(&["vrrp_master", "systemctl disable --now keepalived", "the node b"]);
        for text in [on_the_holder.0.to_string(), a.vipd(["status"]).stdout, a.daemon().log(), b.daemon().log()] {
            assert!(!text.contains("ignore-mac"), "{text}");
        }
    }
}

#[test]
fn an_enabled_unit_is_named_if_its_settings_have_the_vip() {
    let lab = Lab::with_nodes(["a"]).start();
    let a = lab.wait_for_holder();
    let wants = lab.path("etc/systemd/system/multi-user.target.wants");
    for directory in [wants.clone(), lab.path("etc/keepalived"), lab.path("etc/default")] {
        fs::create_dir_all(directory).unwrap();
    }
    for unit in ["keepalived.service", "vip-manager.service"] {
        symlink(format!("/lib/systemd/system/{unit}"), wants.join(unit)).unwrap();
    }
    let doctor = || {
        let script = r#"mount -n --bind etc /etc && exec "$0" doctor "$@""#;
        Diagnosis::of(&a, a.command("unshare").args(["--mount", "sh", "-c", script]).arg(vipd_path()))
    };
    lab.write("etc/keepalived/keepalived.conf", keepalived_conf(VIP));
    lab.write("etc/default/vip-manager.yml", format!("ip: {}\n", ipv4(101)));
    doctor().assert_only("other_manager_enabled", &["keepalived will start at the next boot"]);

    fs::remove_file(wants.join("keepalived.service")).unwrap();
    lab.write("etc/default/vip-manager.yml", format!("ip: {VIP}\n"));
    doctor().assert_only("other_manager_enabled", &["systemctl disable --now vip-manager.service"]);
}
