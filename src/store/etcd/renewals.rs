//! Counts the renewals of the leading key's etcd lease.
//!
//! A renewal changes no key, so no watch reports it. It shows only in the lease's remaining time, which etcd rounds
//! down to whole seconds.

use std::time::Duration;

use tokio::time::Instant;

/// etcd's answer to the question of how long a lease has left.
#[derive(Clone, Copy)]
pub struct Sample {
    pub lease: i64,
    pub asked: Instant,
    pub answered: Instant,
    pub seconds_left: u32,
}

#[derive(Default)]
pub struct Renewals {
    pub count: u64,
    /// The lease that was sampled last.
    lease: i64,
    /// Unless it is renewed, that lease ends before this.
    ends_before: Option<Instant>,
}

impl Renewals {
    /// Returns whether the sample proves a renewal since the earlier ones.
    pub fn observe(&mut self, sample: Sample) -> bool {
        let left = Duration::from_secs(sample.seconds_left.into());
        let (earliest, latest) = (sample.asked + left, sample.answered + left + Duration::from_secs(1));
        let known = self.ends_before.filter(|_| self.lease == sample.lease);
        // etcd also answers 0 for a lease that has ended, until it revokes that.
        let is_renewed = !left.is_zero() && known.is_some_and(|known| earliest >= known);
        self.lease = sample.lease;
        self.ends_before = Some(known.filter(|_| !is_renewed).map_or(latest, |known| known.min(latest)));
        self.count += u64::from(is_renewed);
        is_renewed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times at which samples every 503 ms show a renewal of a 15 s lease, whose holder stops after a minute.
    fn seen_at(renew_every: u64, first_sample: u64) -> Vec<u64> {
        let (start, mut renewals) = (Instant::now(), Renewals::default());
        let shows_renewal = |now: &u64| {
            let ends = (*now).min(60_000) / renew_every * renew_every + 15_000;
            let [asked, answered] = [now - 1, now + 2].map(|millis| start + Duration::from_millis(millis));
            renewals.observe(Sample {
                lease: 7,
                asked,
                answered,
                seconds_left: (ends.saturating_sub(now + 1) / 1000) as u32,
            })
        };
        (first_sample..76_000).step_by(503).filter(shows_renewal).collect()
    }

    #[test]
    fn a_live_holder_never_seems_to_miss_a_renewal_and_a_dead_one_never_seems_to_renew() {
        for renew_every in [1000, 2000, 2003, 5000] {
            for first_sample in (1..2000).step_by(37) {
                let seen = seen_at(renew_every, first_sample);
                assert!(seen.windows(2).all(|pair| pair[1] - pair[0] < renew_every + 1000), "{seen:?}");
                assert!((59_000 - renew_every..61_100).contains(seen.last().unwrap()), "{seen:?}");
            }
        }
    }
}
