//! What `vipd drain` and `vipd undrain` save, for a group and for the Services alike.

use crate::daemon::drains::{Drained, SavedDrains};

/// Saves a drain, and returns a note for the operator if that fails. The drain itself goes on in any case.
pub async fn save(saved: &SavedDrains, what: Drained, whole_node: bool) -> String {
    for drained in [what].into_iter().chain(whole_node.then_some(Drained::Node)) {
        if let Err(why) = saved.add(drained).await {
            return format!(
                "\n  The drain will end when vipd restarts: {why}\n  \
                 To keep it, give vipd a --state-dir that it may write to. A pod needs a hostPath volume there."
            );
        }
    }
    String::new()
}

/// Fails if the drain would return at the next start.
pub async fn forget(saved: &SavedDrains, what: Drained, whole_node: bool) -> Result<(), String> {
    let removed = saved.remove(if whole_node { Drained::Node } else { what }).await;
    removed.map_err(|why| format!("this node stays drained: {why}\n  Let vipd write there, and try again."))
}
