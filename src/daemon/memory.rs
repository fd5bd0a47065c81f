//! What the daemon keeps in memory.
//!
//! A standby may run for months before it first needs the code that takes a VIP. That code is locked in memory, so a
//! failover never waits for a disk. `layout.ld` keeps it apart from the rest, which is read only when it is used.

use tokio::task::spawn_blocking;
use tracing::debug;

use crate::config::Settings;
use crate::net::sys::{self, FailoverCode};

/// Locks the code that these settings' failovers need, and frees the memory that reading the settings took.
/// It works in the background, as it may have to read the disk.
pub fn settle(settings: &Settings) {
    let code = FailoverCode::find();
    let mut needed = vec![code.of_groups.clone(), code.constants.clone()];
    if settings.groups.iter().any(|group| group.store.is_some()) {
        needed.push(code.of_the_api_client.clone());
    }
    let is_routed = settings.groups.iter().any(|group| group.routed.is_some());
    if settings.services.is_some() || is_routed || settings.wireguard.is_some() {
        needed.push(code.of_services_and_routes.clone());
    }
    spawn_blocking(move || {
        for error in needed.iter().filter_map(|addresses| sys::lock_in_memory(addresses).err()) {
            debug!("cannot lock the failover's code in memory: {error}. Raise the limit (ulimit -l) to 8 MiB");
        }
        code.unmap_the_rest();
        sys::release_free_memory();
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A marker that shares its section can be merged with another function, and then too little is locked.
    #[test]
    fn each_marker_has_a_section_to_itself() {
        let attributes = include_str!("../net/sys.rs").split("link_section = \"").skip(1);
        let markers = Vec::from_iter(attributes.filter_map(|rest| rest.split('"').next()));
        let layout = include_str!("../../layout.ld");
        assert_eq!(markers.len(), layout.matches("KEEP(*").count());
        for marker in markers {
            assert!(layout.contains(&format!("{{ KEEP(*({marker})) }}")), "{marker}");
        }
    }

    #[test]
    fn locking_covers_every_page_that_a_range_touches() {
        let locked_kib = || -> usize {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            status.split_once("VmLck:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
        };
        static DATA: [u8; 20 << 10] = [1; _];
        let (start, before) = (DATA.as_ptr().addr(), locked_kib());
        sys::lock_in_memory(&(start + 1..start + DATA.len() - 1)).unwrap();
        assert!(locked_kib() - before >= 20);
    }
}
