use super::{Installation, Labels, Pool, Pools, Selector, Services};
use crate::base::Family;
use crate::config::tests::{assert_refused, load_with};

fn services(line: &str) -> Result<Services, String> {
    load_with(&format!("--services {line}"), &[]).map(|loaded| loaded.settings.services.unwrap())
}

#[test]
fn services_need_no_vip_and_reserve_any_that_there_is() {
    let loaded = load_with("--services", &[]).unwrap();
    assert_eq!((loaded.settings.groups.len(), loaded.warnings.len()), (0, 0));
    let alone = loaded.settings.services.unwrap();
    assert_eq!(alone.classes, [None, Some("vipd".into())]);
    assert!(alone.writes_status && !alone.on_excluded_nodes);

    let beside = services("--vip 192.0.2.100 --control-plane --services-reserved 192.0.2.9").unwrap();
    assert_eq!(Vec::from_iter(beside.reserved.iter().map(ToString::to_string)), ["192.0.2.9", "192.0.2.100"]);
    assert!(beside.on_excluded_nodes);
}

#[test]
fn only_an_installation_with_its_own_lease_and_services_runs_beside_the_others() {
    for (flags, is_separate) in [
        ("--services-class red", false),
        ("--services-lease x/red", false),
        ("--services-lease x/red --services-class red", true),
        ("--services-lease x/red --services-namespace red", true),
        // These are the settings of `vipd manager` in the namespace `kube-vip`.
        ("--services-lease kube-vip/vipd-services --services-class none,kube-vip.io/kube-vip-class", false),
    ] {
        assert_eq!(services(flags).unwrap().installation != Installation::default(), is_separate, "{flags}");
    }
}

#[test]
fn a_pool_leaves_out_what_a_subnet_keeps_only_if_it_is_a_cidr() {
    for (text, first, size) in [
        ("192.0.2.0/24", "192.0.2.1", 254),
        ("192.0.2.16/28", "192.0.2.16", 16),
        ("192.0.2.240/28", "192.0.2.240", 15),
        ("198.18.0.0/22", "198.18.0.1", 1016),
        ("192.0.2.0/31", "192.0.2.0", 2),
        ("198.18.0.255-198.18.1.0", "198.18.0.255", 2),
        ("192.0.2.7", "192.0.2.7", 1),
        ("2001:db8::/120", "2001:db8::1", 255),
        ("2001:db8::100/120", "2001:db8::100", 256),
    ] {
        let pool = Pool::parse(text).unwrap();
        let (range, family) = (pool.ranges[0], pool.ranges[0].family());
        assert_eq!(pool.addresses(family, None).next().unwrap().to_string(), first);
        let counts = [None, Some(range.first), Some(range.last)].map(|it| pool.addresses(family, it).count() as u64);
        assert_eq!((range.size(), counts), (size, [size; 3]), "{text}");
    }
    assert_eq!(Pool::parse("2001:db8::/32").unwrap().ranges[0].size(), u64::MAX);
}

#[test]
fn the_file_gives_pools_by_namespace_as_the_flag_does() {
    let expected = services("--pool 192.0.2.16/28 team-a=192.0.2.40-192.0.2.49 team-a=2001:db8::/120").unwrap();
    for pools in [
        "\n  - 192.0.2.16/28\n  - team-a: [192.0.2.40-192.0.2.49, '2001:db8::/120']",
        "\n  - 192.0.2.16/28\n  - team-a: 192.0.2.40 - 192.0.2.49, 2001:db8::/120",
        " 192.0.2.16/28, team-a=192.0.2.40-192.0.2.49, team-a=2001:db8::/120",
    ] {
        let file = format!("services: True\npool:{pools}");
        let loaded = load_with("--config DIR/f", &[("f", file.as_bytes())]).unwrap();
        assert_eq!(loaded.settings.services.as_ref(), Some(&expected), "{file}");
        let again = load_with("--config DIR/f", &[("f", loaded.description.as_bytes())]).unwrap();
        assert_eq!(again.settings, loaded.settings);
    }
}

#[test]
fn an_error_names_its_cause() {
    for (line, words) in [
        ("--pool 192.0.2.17/28", "inside 192.0.2.16/28"),
        ("--pool 192.0.2.9-192.0.2.1", "192.0.2.1-192.0.2.9"),
        ("--pool 192.0.2.1-9", "192.0.2.20-192.0.2.29"),
        ("--pool 192.0.2.1-2001:db8::1", "one family"),
        ("--pool 0.0.0.0/32", "unspecified"),
        ("--pool ::ffff:192.0.2.1", "own form"),
        ("--pool Team=192.0.2.1", "lower-case"),
        ("--pool 192.0.2.0/24 a=192.0.2.16/28", "overlap"),
        ("--pool 192.0.2.1 --services-status=false", "forbids writing"),
        ("--announce-rate 0", "from 10"),
        ("--bgp-peer 192.0.2.1:65001", "--bgp-as"),
    ] {
        assert_refused(services(line), words);
    }
    services("--pool a=192.0.2.0/24 b=192.0.2.0/24").unwrap();
}

fn config_map(data: &[(&str, &str)]) -> Result<Pools, String> {
    let data = data.iter().map(|(key, text)| (key.to_string(), text.to_string())).collect();
    Pools::from_config_map(&data).map_err(|error| error.to_string())
}

const NAMED: &str = "\
pools:
  - name: dmz
    addresses: [192.0.2.254 - 192.0.3.1, '2001:db8::/120']
    auto-assign: False
    avoid-buggy-ips: yes
    service-selector: tier in (web, api),!internal
";

#[test]
fn named_pools_are_the_same_in_the_file_and_in_the_config_map_however_it_was_saved() {
    let expected = config_map(&[("vipd.yaml", NAMED)]).unwrap();
    let addresses = Vec::from_iter(expected.list[0].addresses(Family::V4, None).map(|it| it.to_string()));
    assert_eq!(addresses, ["192.0.2.254", "192.0.3.1"]);
    assert_eq!(expected.list[0].ranges[0].size(), 2);
    assert_eq!(config_map(&[("vipd.yaml", &format!("\u{feff}{}", NAMED.replace('\n', " \r\n")))]).unwrap(), expected);

    let loaded = load_with("--services --config DIR/f", &[("f", NAMED.as_bytes())]).unwrap();
    assert_eq!(loaded.settings.services.as_ref().unwrap().pools, expected);
    let again = load_with("--config DIR/f", &[("f", loaded.description.as_bytes())]).unwrap();
    assert_eq!(again.settings, loaded.settings);
}

#[test]
fn a_mistake_in_the_config_map_is_named() {
    let one = "{name: a, addresses: 192.0.2.1}";
    for (text, words) in [
        ("pool: []".to_owned(), "Did you mean `pools`?"),
        ("pools:\n- name: a\n  adresses: 192.0.2.1".into(), "pool \"a\": unknown key \"adresses\" (line 3)"),
        ("pools: [{addresses: 192.0.2.1}]".into(), "name is missing"),
        ("pools: [{name: a}]".into(), "addresses is missing"),
        ("pools: [192.0.2.1]".into(), "Addresses alone go in --pool"),
        ("pools: [{name: a, addresses: 192.0.2.1, node-selector: {rack: a}}]".into(), "as for kubectl"),
        ("pools: [{name: a, addresses: 192.0.2.1, node-selector: }]".into(), "as for kubectl"),
        (format!("pools: [{one}, {one}]"), "two pools are named"),
        (format!("pools: [{one}, {{name: b, addresses: 192.0.2.0/30}}]"), "overlap"),
        ("pools: [{name: a, addresses: 203.0.113.1}]".into(), "in pool \"cidr-global\" and"),
        ("pools: []\n---\npools: []".into(), "second YAML document"),
        ("#".repeat(300 << 10), "200 KiB"),
    ] {
        assert_refused(config_map(&[("vipd.yaml", &text), ("cidr-global", "203.0.113.0/24")]), words);
    }
    for text in ["192.0.2.0/33", "192.0.2.9-192.0.2.1", "::/0", "255.255.255.0/24"] {
        assert_refused(config_map(&[("cidr-global", text)]), "cidr-global cannot be");
    }
}

#[test]
fn the_cloud_providers_pools_may_overlap_and_its_cidr_keys_come_first() {
    let data = [
        ("cidr-global", "192.0.2.4/30,192.0.2.1/30\n"),
        ("range-a", "192.0.2.2-192.0.2.5,192.0.2.4-192.0.2.9"),
        ("skip-end-ips-in-cidr", "true"),
        ("cidr_b", "192.0.2.0/24"),
    ];
    let pools = config_map(&data).unwrap();
    assert_eq!(Vec::from_iter(pools.ranges().map(ToString::to_string)), ["192.0.2.1-192.0.2.6", "192.0.2.2-192.0.2.9"]);
    assert!(pools.list[1].is_manual);
    assert!(pools.warnings[0].contains("cidr_b is ignored") && pools.warnings[1].contains("cidr-global comes first"));
}

#[test]
fn selectors_match_as_in_kubernetes() {
    let labels = Labels::from([("example.com/rack", "a"), ("gpu", "")].map(|(key, text)| (key.into(), text.into())));
    for (text, matches) in [
        ("", true),
        ("example.com/rack = a, gpu", true),
        ("example.com/rack==a,!gpu", false),
        ("example.com/rack in (b, a),gpu=", true),
        ("example.com/rack notin(a)", false),
        ("zone!=x,zone notin (x),! zone", true),
        ("zone=", false),
    ] {
        assert_eq!(Selector::parse(text).unwrap().matches(&labels), matches, "{text}");
    }
    for text in ["rack: a", "a=b,", "=a", "a in b", "a in (b", "a is (b)", "a=b=c", "a=b c=d", "!"] {
        assert!(Selector::parse(text).is_err(), "{text}");
    }
}
