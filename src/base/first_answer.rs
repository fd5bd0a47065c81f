//! Asks several servers, without waiting long for any one.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::sleep;

/// Starts the attempts in order, each as soon as the one before has failed or has had its head start. Returns the
/// first success with its index and cancels the rest, or else returns every error in order.
pub async fn first_answer<T, E>(
    attempts: Vec<impl Future<Output = Result<T, E>>>,
    head_start: Duration,
) -> Result<(usize, T), Vec<E>> {
    let mut waiting = attempts.into_iter().enumerate();
    let (mut running, mut errors) = (FuturesUnordered::new(), BTreeMap::new());
    loop {
        if let Some((index, attempt)) = waiting.next() {
            running.push(async move { (index, attempt.await) });
        }
        tokio::select! {
            biased;
            ended = running.next() => match ended {
                Some((index, Ok(answer))) => return Ok((index, answer)),
                Some((index, Err(error))) => _ = errors.insert(index, error),
                None => return Err(errors.into_values().collect()),
            },
            () = sleep(head_start), if waiting.len() > 0 => {}
        }
    }
}
