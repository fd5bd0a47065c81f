//! The Debian package under real systemd.

use std::time::Instant;

use crate::lab::*;
use crate::pair::Pair;

pub fn reload(pair: &Pair) {
    pair.step("reload");
    let (process, since) = (pair.unit("MainPID"), Instant::now());
    pair.vm.sh("echo 'priority: 120' >>/etc/vipd/vipd.yaml; systemctl reload vipd");
    wait_until("the new priority applies", || pair.election(&pair.vm.host)["nodes"][0]["priority"] == 120);
    pair.assert_stayed_since(since);
    assert_eq!(pair.unit("MainPID"), process);
}
