//! The boot that CI runs.

use crate::lab::*;
use crate::pair::{Pair, group_settings, plan};
use crate::{links, package};

#[test]
#[ignore = "`tests/run vm` runs it"]
fn the_package_keeps_a_vip_on_a_bond_under_systemd() {
    let lab = plan().build();
    let mut pair = Pair::boot(&lab, Host::start);
    links::add_bond(&pair.vm, "active-backup");
    pair.start_service(&group_settings());
    pair.take_over();
    links::change_active_port(&pair);
    package::reload(&pair);
    pair.unplug_holder();
    lab.assert_never_two_answerers();
}
