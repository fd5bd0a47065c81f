//! One group with many VIPs. Time here is simulated, so these may check how long things take.

use std::num::NonZeroU32;

use crate::fault::Fault;
use crate::groups::Groups;
use crate::world::{MS, SECOND, Setup};

fn with_vips(vips: u16, seed: u64) -> Setup {
    Setup { vips, gateway: seed % 2 == 1, ..Setup::of(2 + seed as usize % 2) }
}

/// The simulator checks P9 at all times for up to four VIPs.
#[test]
fn every_vip_is_announced_as_soon_as_the_group_moves() {
    for vips in [2, 3, 4, 5, 32, 100] {
        for seed in 0..10 {
            for (fault, within) in [(Fault::Stop(0), 10 * MS), (Fault::PowerOff(0), 350 * MS)] {
                let mut groups = Groups::settled(&with_vips(vips, seed), 1, seed, &[]);
                groups.inject(fault);
                groups.assert_announced_within(1, within);
                groups.assert_holder_after(1, 3 * SECOND);
                assert!(groups.check_frames_at_rest(20 * SECOND));
                groups.assert_holder_after(1, 0);
            }
        }
    }
}

#[test]
fn the_largest_group_starts_within_a_second() {
    let mut groups = Groups::started(&with_vips(1000, 0), 1, 0, &[]);
    groups.assert_announced_within(0, SECOND);
}

#[test]
fn the_announce_rate_paces_a_takeover() {
    for (rate, seed) in [10, 50].into_iter().flat_map(|rate| (0..6).map(move |seed| (rate, seed))) {
        let setup = Setup { rate: NonZeroU32::new(rate), ..with_vips(32, seed) };
        let mut groups = Groups::settled(&setup, 1, seed, &[]);
        groups.assert_holder_after(0, 30 * SECOND);
        groups.inject(Fault::PowerOff(0));
        let activity = groups.record(2 * SECOND + 80 * SECOND / u64::from(rate)).remove(0);
        assert!((0..32).all(|vip| activity.announced.iter().any(|it| it.0 == vip)));
        let frames = Vec::from_iter(activity.frames.iter().filter(|frame| frame.host == 1).map(|frame| frame.at));
        // The election's own frames never wait, and a switch that inspects ARP allows 15.
        let crowded = frames.windows(rate as usize + 5).find(|run| run[run.len() - 1] - run[0] < SECOND);
        assert_eq!(crowded, None, "rate {rate}, seed {seed}");
    }
}
