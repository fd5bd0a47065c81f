//! Follows key files that change by themselves, as a mounted Secret does, a little later on each node.
//!
//! | Time since the change | Signs with | Accepts |
//! |---|---|---|
//! | Less than the delay | The old key, or the new one for a peer that signs with that | Both |
//! | Less than twice the delay | The new key | Both |
//! | More | The new key | The new key |

use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::base::Task;
use crate::config::{KeyRotation, Secret, Settings, read};
use crate::driver::Shared;

const READ_AT_LEAST_EVERY: Duration = Duration::from_secs(2);
/// The files may change again during a rotation, and a forged datagram is checked with every key.
const MAX_OLD_KEYS: usize = 3;

/// `None` without `--key-rotation-delay`.
pub fn follow(settings: &Settings, shared: &Shared) -> Option<Task> {
    Some(Task::spawn(run(settings.key_rotation.clone()?, settings.keys.clone(), shared.clone())))
}

async fn run(KeyRotation { files, delay }: KeyRotation, keys: Vec<Secret>, shared: Shared) {
    let mut rotation = Rotation { old: Vec::new(), new: keys, changed: Instant::now(), delay };
    let mut is_unreadable = false;
    loop {
        sleep(READ_AT_LEAST_EVERY.min(delay / 10)).await;
        let files = files.clone();
        let reading = spawn_blocking(move || files.iter().map(|file| read::key(file)).collect::<Result<Vec<_>, _>>());
        let Ok(read) = reading.await else { return };
        let was_unreadable = std::mem::replace(&mut is_unreadable, read.is_err());
        match read {
            Ok(keys) if keys != rotation.new => {
                info!("the key has changed: accepting the new one now, and signing with it in {}s", delay.as_secs());
                rotation.change(keys, Instant::now());
            }
            Err(why) if !was_unreadable => warn!("keeping the present key, though a restart would fail: {why}"),
            _ => {}
        }
        if !rotation.old.is_empty() {
            let keys = rotation.keys(Instant::now());
            shared.set_keys_with_next(&keys, rotation.new.first());
            if rotation.changed.elapsed() >= 2 * delay && keys == rotation.new {
                info!("the old key is no longer accepted");
                rotation.old.clear();
            }
        }
    }
}

struct Rotation {
    /// The keys that were in use when the files changed, and those that are in the files.
    old: Vec<Secret>,
    new: Vec<Secret>,
    changed: Instant,
    delay: Duration,
}

impl Rotation {
    fn change(&mut self, new: Vec<Secret>, now: Instant) {
        self.old = self.keys(now);
        self.old.truncate(MAX_OLD_KEYS);
        (self.new, self.changed) = (new, now);
    }

    /// The first signs.
    fn keys(&self, now: Instant) -> Vec<Secret> {
        let (first, then) = match now - self.changed {
            passed if passed < self.delay => (&self.old, &self.new),
            passed if passed < 2 * self.delay => (&self.new, &self.old),
            _ => return self.new.clone(),
        };
        first.iter().chain(then.iter().filter(|key| !first.contains(key))).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_accepted_before_it_signs_and_a_second_change_keeps_the_one_that_signs() {
        let keys = |letters: &str| Vec::from_iter(letters.bytes().map(|letter| Secret::new([letter])));
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut rotation = Rotation { old: Vec::new(), new: keys("a"), changed: start, delay: Duration::from_secs(10) };
        assert_eq!(rotation.keys(at(1)), keys("a"));
        rotation.change(keys("b"), at(5));
        assert_eq!([14, 15, 24, 25].map(|seconds| rotation.keys(at(seconds))), ["ab", "ba", "ba", "b"].map(keys));
        rotation.change(keys("c"), at(10));
        assert_eq!([19, 20, 30].map(|seconds| rotation.keys(at(seconds))), ["abc", "cab", "c"].map(keys));
    }
}
