//! Services whose address is a DNS name.

use super::*;

impl Cluster {
    /// No addresses stand for a lookup that fails.
    fn resolve(&mut self, name: &str, addresses: &str) {
        let addresses = Vec::from_iter(addresses.split_whitespace().map(ip));
        let answer = if addresses.is_empty() { Err("timed out".to_owned()) } else { Ok(addresses) };
        for question in self.cache.questions(true).iter().filter(|question| &*question.1 == name) {
            self.cache.set_answer(question, answer.clone());
        }
        self.settle();
    }
}

#[test]
fn a_service_follows_its_name_and_keeps_its_address_while_dns_is_down() {
    for more in ["", "POOL=192.0.2.1-192.0.2.9", "ROUTE_TABLE=198"] {
        let mut cluster = Cluster::new(more);
        assert_eq!(cluster.create("x/a", asking("Web.Example.com")), "", "{more}");
        for (answer, shown) in [
            ("", "NameNotResolved"),
            ("2001:db8::1 127.0.0.1", "NameNotResolved"),
            ("192.0.2.5 2001:db8::1 192.0.2.4", "192.0.2.4"),
            ("192.0.2.3 192.0.2.4", "192.0.2.4"),
            ("", "192.0.2.4"),
            ("192.0.2.6", "192.0.2.6"),
            ("0.0.0.0", "192.0.2.6 NameNotResolved"),
            ("192.0.2.7", "192.0.2.7"),
        ] {
            cluster.resolve("web.example.com", answer);
            assert_eq!(cluster.shows("x/a"), shown, "{more} {answer}");
        }

        assert!(cluster.cache.questions(false).is_empty());
        cluster.settle();
        assert_eq!([cluster.shows("x/a"), cluster.wanted()], ["192.0.2.7"; 2], "it no longer leads");
        cluster.resolve("web.example.com", "");
        assert_eq!([cluster.shows("x/a"), cluster.wanted()], ["192.0.2.7 NameNotResolved", "192.0.2.7"]);
        cluster.delete("x/a");
        assert!(cluster.cache.questions(true).is_empty());
    }
}

#[test]
fn a_name_gives_no_address_that_a_service_could_not_ask_for() {
    let mut cluster = Cluster::new("POOL=192.0.2.1-192.0.2.9");
    cluster.own(Owner::Node, "192.0.2.9");
    cluster.apply("other/b", asking("192.0.2.1"));
    cluster.apply("x/a", asking("web.example.com"));
    for (answer, shown) in [("192.0.2.9", "AddressInUse"), ("192.0.2.1", "AddressInUse"), ("203.0.113.1", "BadRequest")]
    {
        cluster.resolve("web.example.com", answer);
        assert_eq!([cluster.shows("x/a"), cluster.wanted()], [shown, "192.0.2.1"], "{answer}");
    }
}

#[test]
fn a_name_gives_an_address_in_each_of_the_services_families() {
    for (policy, with_one) in [("PreferDualStack", "192.0.2.1"), ("RequireDualStack", "NameNotResolved")] {
        let mut cluster = Cluster::new("");
        cluster.write("x/a", json!({ "spec": { "ipFamilies": ["IPv6", "IPv4"], "ipFamilyPolicy": policy } }));
        cluster.apply("x/a", annotated("kube-vip.io/loadbalancerIPs", "web"));
        cluster.resolve("web", "192.0.2.1");
        assert_eq!(cluster.shows("x/a"), with_one);
        cluster.resolve("web", "192.0.2.1 2001:db8::1");
        assert_eq!(cluster.shows("x/a"), "2001:db8::1 192.0.2.1");
    }
}

#[test]
fn with_no_status_a_node_goes_by_its_own_answer() {
    let mut cluster = Cluster::new("SERVICES_STATUS=false");
    cluster.write("x/a", asking("web.example.com"));
    let question = cluster.cache.questions(true).pop_first().unwrap();
    cluster.cache.set_answer(&question, Ok(vec![ip("192.0.2.1")]));
    assert!(matches!(cluster.cache.updates()[..], [_, Update::Wanted(address, _)] if address == ip("192.0.2.1")));
}
