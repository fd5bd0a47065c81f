use std::time::Duration;

use super::*;
use crate::config::Loaded;
use crate::config::tests::{assert_refused, load_with};

fn load(flags: &str) -> Result<Loaded, String> {
    load_with(&format!("--vip=203.0.113.1 {flags}"), &[])
}

fn bgp(flags: &str) -> (Bgp, Attributes) {
    match load(&format!("--bgp-as=65000 {flags}")).unwrap().settings.groups.remove(0).routed.unwrap().announcer {
        Announcer::Bgp(bgp, attributes) => (bgp, attributes),
        Announcer::Table(_) => panic!("{flags} gave a table"),
    }
}

#[test]
fn a_peer_is_written_in_any_of_its_forms() {
    let peers = "192.0.2.1:65001,[2001:db8::1]:1.10,[fe80::1%eth0]:4200000000,unnumbered:eth1:any";
    let (bgp, _) = bgp(&format!("--bgp-peer={peers} --bgp-source=192.0.2.11,2001:db8::11"));
    let read = |peer: &BgpPeer| format!("{peer} {:?} {:?}", peer.remote_as, peer.source);
    let expected = [
        "192.0.2.1 Some(65001) Some(192.0.2.11)",
        "2001:db8::1 Some(65546) Some(2001:db8::11)",
        "fe80::1%eth0 Some(4200000000) None",
        "unnumbered:eth1 None None",
    ];
    assert_eq!(Vec::from_iter(bgp.peers.iter().map(read)), expected);
}

#[test]
fn a_peers_options_override_the_flags_for_it_alone() {
    let special = "192.0.2.2:1+multihop+port=1179+bfd=300ms/200ms/5+source=192.0.2.12+next-hop=2001:db8::12";
    let (bgp, _) = bgp(&format!("--bfd --bgp-peer 192.0.2.1:1 {special} 192.0.2.3:1+bfd=false"));
    let millis = Duration::from_millis;
    assert_eq!(bgp.peers[0].bfd, Some(BfdTimes { transmit: millis(100), receive: millis(100), multiplier: 3 }));
    let expected = BgpPeer {
        port: 1179,
        remote_as: Some(1),
        multihop: true,
        source: "192.0.2.12".parse().ok(),
        next_hop_v6: "2001:db8::12".parse().ok(),
        bfd: Some(BfdTimes { transmit: millis(300), receive: millis(200), multiplier: 5 }),
        ..BgpPeer::at("192.0.2.2".parse().ok(), None)
    };
    assert_eq!(bgp.peers[1], expected);
    assert_eq!((bgp.peers[2].bfd, bgp.peers[2].multihop), (None, false));
}

#[test]
fn communities_are_sorted_by_kind() {
    let (_, attributes) = bgp("--bgp-peer=192.0.2.1:1 --bgp-community=1:2:3,NO_EXPORT,1:2,1:2");
    assert_eq!((attributes.communities, attributes.large_communities), (vec![0x1_0002, 0xffff_ff01], vec![[1, 2, 3]]));
}

#[test]
fn bad_settings_are_refused_with_their_cause_and_never_show_a_password() {
    let cases = [
        ("--bgp-peer=192.0.2.1:1", "--bgp-as is missing"),
        ("--bgp-as=1", "names 0 routers"),
        ("--bgp-as=23456 --bgp-peer=192.0.2.1:1", "only stands in"),
        ("--bgp-as=1 --bgp-peer=192.0.2.1", "Write ADDR:AS"),
        ("--bgp-as=1 --bgp-peer=2001:db8::1:1", "Write ADDR:AS"),
        ("--bgp-as=1 --bgp-peer=192.0.2.1:1:sesame", "--bgp-password-file"),
        ("--bgp-as=1 --bgp-peer=[2001:db8::1]:1:sesame:true", "--bgp-password-file"),
        ("--bgp-as=1 --bgp-peer=unnumbered:eth0:1:sesame", "--bgp-password-file"),
        ("--bgp-as=1 --bgp-peer=192.0.2.1:1+password=sesame", "+password-file=FILE"),
        ("--bgp-as=1 --bgp-peer=192.0.2.1:1:sesame]:false", "--bgp-password-file"),
        ("--bgp-as=1 --bgp-peer=192.0.2.1+password=sesame", "Write ADDR:AS"),
        ("--bgp-as=1 --bgp-peer=[fe80::1]:1", "needs its link"),
        ("--bgp-as=1 --bgp-peer=203.0.113.1:1", "That is the VIP"),
        ("--bgp-as=1 --bgp-peer=192.0.2.1:1,192.0.2.1:2", "named twice"),
        ("--bgp-as=1 --bgp-peer=192.0.2.1:1+source=2001:db8::2", "same kind of address"),
        ("--bgp-as=1 --bgp-peer=192.0.2.1:1 --bgp-source=192.0.2.2,192.0.2.3", "two addresses of one family"),
        ("--bgp-as=1 --bgp-peer=192.0.2.1:1 --bgp-hold-time=2s", "from 3s"),
        ("--bgp-as=1 --bgp-peer=192.0.2.1:1 --bgp-community=65536:1", "up to 65535"),
        ("--bgp-as=1 --bgp-peer=192.0.2.1:1 --route-table=198", "two ways"),
        ("--route-table=255", "local addresses"),
        ("--route-table=198 --elect --peers=192.0.2.1,192.0.2.2,192.0.2.3", "needs a store"),
        ("--route-table=198 --elect --control-plane --require=lease", "is not supported"),
    ];
    for (flags, cause) in cases {
        let error = load(flags).unwrap_err();
        assert!(error.contains(cause) && !error.contains("sesame"), "{flags}: {error}");
    }
}

#[test]
fn settings_that_would_do_nothing_draw_a_warning() {
    let cases = [
        ("--bfd", "--bfd has no effect"),
        ("--bgp-as=1 --bgp-peer=192.0.2.1:1 --bfd --bgp-graceful-restart=9s", "cannot tell a crash"),
        ("--elect", "--elect has no effect"),
        ("--route-table=198 --priority=7", "--priority has no effect"),
        ("--route-table=198 --lease=a/b", "Add --elect"),
        ("--bgp-as=1 --bgp-peer=192.0.2.1:2 --bgp-local-preference=7", "--bgp-local-preference has no effect"),
        ("--bgp-as=1 --bgp-peer=192.0.2.1:1 --bgp-prepend=2", "--bgp-prepend has no effect"),
    ];
    for (flags, warning) in cases {
        assert!(load(flags).unwrap().warnings.concat().contains(warning), "{flags}");
    }
}

#[test]
fn groups_cannot_have_different_sessions() {
    let groups = "groups:\n- {vip: 203.0.113.1, bgp-as: 1}\n- {vip: 203.0.113.2, bgp-as: 2}";
    let file = format!("bgp-peer: 192.0.2.1:1\n{groups}");
    assert_refused(load_with("--config DIR/f", &[("f", file.as_bytes())]), "different BGP sessions");
}
