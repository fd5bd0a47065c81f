//! The release's records in etcd.

use super::assert_pinned;
use crate::lab::*;

#[test]
fn the_records_in_etcd_have_the_same_form() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    let etcd = Etcd::start(std::slice::from_ref(lab.router()), &[]);
    let records = || {
        let value = |key: &[&str]| etcd.try_ctl(lab.router(), &[&["get", "--print-value-only"], key].concat()).stdout;
        let (candidate, mark) = (value(&["--prefix", "vipd/192.0.2.100/"]), value(&["vipd/192.0.2.100.vipd"]));
        let mut lines = super::values("mark", &serde_json::from_str(&mark).unwrap_or_default());
        lines.insert(format!("candidates = {:?}", Vec::from_iter(candidate.lines())));
        lines
    };
    a.start_with(etcd.vipd_flags());
    wait_until("a is elected", || a.status()["groups"][0]["store"]["names_this_node"] == true);
    assert_pinned("etcd-held", records);
    assert!(a.terminate().success());
    assert_pinned("etcd-released", records);
}
