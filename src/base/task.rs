//! A background task that ends with its owner.

use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

/// A task that is cancelled when this is dropped. It logs in the span of the code that started it.
pub struct Task(AbortOnDropHandle<()>);

impl Task {
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(AbortOnDropHandle::new(tokio::spawn(work.in_current_span())))
    }

    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    /// Returns once the task has dropped what it owns, such as a socket that another process waits for.
    pub async fn end(self) {
        self.0.abort();
        let _ = self.0.await;
    }
}
