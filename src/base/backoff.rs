//! Pauses between retries.

use std::time::Duration;

/// Pauses that double with each failure, up to a limit.
pub struct Backoff {
    first: Duration,
    longest: Duration,
    last: Duration,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, last: Duration::ZERO }
    }

    pub fn next_pause(&mut self) -> Duration {
        self.last = (2 * self.last).max(self.first).min(self.longest);
        jitter(self.last)
    }

    pub fn reset(&mut self) {
        self.last = Duration::ZERO;
    }
}

/// Shortens a pause at random by up to a quarter, so that nodes which failed together do not retry together.
pub fn jitter(pause: Duration) -> Duration {
    pause.mul_f64(1.0 - fastrand::f64() / 4.0)
}

#[test]
fn pauses_double_up_to_the_limit_and_differ_between_nodes() {
    let pauses = || {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        [(); 5].map(|()| backoff.next_pause().as_secs_f64())
    };
    assert!(pauses().iter().zip([1.0, 2.0, 4.0, 5.0, 5.0]).all(|(pause, most)| (0.75 * most..=most).contains(pause)));
    assert_ne!(pauses(), pauses());
}
