use super::{Pool, Services};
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
