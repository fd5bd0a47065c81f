//! What to say of the statements that the translation did not use.

use super::statement::Statement;
use crate::config::translation::Remarks;

/// These tune VRRP, or keepalived's own processes, or matter only beside a setting that is reported itself.
/// A `*` stands for any ending.
const NOT_NEEDED: &str = "virtual_router_id router_id lvs_id version vrrp_version native_ipv6 debug mcast_src_ip \
    mcast_dst_ip vrrp_mcast_group* check_unicast_src vrrp_check_unicast_src unicast_ttl unicast_fault_no_peer \
    old_unicast_checksum v3_checksum_as_v2 skip_check_adv_addr vrrp_skip_check_adv_addr down_timer_adverts \
    vrrp_down_timer_adverts lower_prio_no_advert vrrp_lower_prio_no_advert higher_prio_send_advert \
    vrrp_higher_prio_send_advert timer_expired_backup thread_timer_expired log_unknown_vrids accept promote_secondaries \
    garp_master_* garp_lower_prio_* garp_extra_if vrrp_garp_master_* vrrp_garp_lower_prio_* vrrp_garp_extra_if \
    vrrp_min_garp linkbeat_* dynamic_interfaces kernel_rx_buf_size vrrp_rx_bufs_* vrrp_netlink_* vrrp_iptables \
    vrrp_ipsets nftables* use_symlink_paths process_name* vrrp_process_name use_pid_dir \
    child_wait_time max_auto_priority min_auto_priority_delay vrrp_priority vrrp_rt_priority vrrp_no_swap \
    vrrp_rlimit_rt* vrrp_cpu_affinity checker_* include_check reload_* vmac_* notification_email* smtp_server \
    smtp_helo_name smtp_connect_timeout no_email_faults track_file vrrp_track_file";

/// Keywords, and why they are not carried over.
const LOST: [(&str, &str); 10] = [
    ("use_vmac* use_ipvlan", "vipd has no virtual MAC, so the VIP has the holder's own."),
    ("virtual_server* lvs_*", "vipd does not set up IPVS. Keep keepalived for that part alone, or use HAProxy."),
    ("virtual_routes virtual_rules", "Add them in on-holder, and remove them in on-standby, on-fault and on-stop."),
    ("static_* track_group", "Put it in the node's own network settings."),
    ("smtp_alert*", "vipd sends no mail. Send it from a notify hook, or alert on the metrics."),
    ("enable_snmp* enable_traps enable_dbus snmp_socket", "vipd has metrics and `vipd status --json` instead."),
    ("notify_fifo* vrrp_notify_fifo*", "A notify hook gets the same words as its arguments."),
    ("vrrp_strict strict_mode no_accept", "vipd adds no firewall rule, so the holder accepts traffic to the VIP."),
    ("vrrp_garp_interval vrrp_gna_interval garp_group", "announce-rate limits the frames in a second."),
    ("track_bfd bfd_instance", "Write a check whose command tests the same thing."),
];

fn is_among(keyword: &str, list: &str) -> bool {
    list.split(' ').any(|known| known.strip_suffix('*').map_or(keyword == known, |start| keyword.starts_with(start)))
}

pub fn report(root: &Statement, remarks: &mut Remarks) {
    let mut not_needed: Vec<&Statement> = Vec::new();
    for statement in root.unused() {
        let keyword = statement.keyword.as_str();
        let lost = LOST.iter().find(|(keywords, _)| is_among(keyword, keywords)).map(|(_, why)| *why);
        // `smtp_alert false` and `vrrp_garp_interval 0` ask for nothing.
        let is_off = lost.is_some() && statement.is_off();
        // At the top, track_file only defines a file. In an instance, it tracks one.
        if keyword == "track_file" && statement.arguments.is_empty() {
            remarks.lose(&statement.place, keyword, "Write a check whose command reads the file.");
        } else if !is_off && !is_among(keyword, NOT_NEEDED) {
            remarks.lose(&statement.place, keyword, lost.unwrap_or("vipd has no such setting."));
        } else if !not_needed.iter().any(|earlier| earlier.keyword == keyword) {
            not_needed.push(statement);
        }
    }
    if let Some(first) = not_needed.first() {
        let keywords = Vec::from_iter(not_needed.iter().map(|statement| statement.keyword.as_str())).join(", ");
        remarks.note(&first.place, format!("vipd does not need these: {keywords}."));
    }
}
