//! Work that takes a thread for long, which runs off the async workers so that streams and `/health` keep flowing.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::error::{ApiError, ApiResult};

/// A larger body counts as large.
const SMALL_BODY_BYTES: usize = 32 << 10;
const SMALL_AT_ONCE: usize = 8;
const LARGE_AT_ONCE: usize = 2;

pub(crate) async fn off_workers<T: Send + 'static>(
    work: impl FnOnce() -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)?
}

/// Parsing, templating and tokenizing take many times a body's size in memory, so requests take turns at them. Small
/// ones have a lane of their own, and never wait for a large one.
pub(crate) struct Lanes {
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
}

impl Lanes {
    pub fn new() -> Self {
        Self { small: Semaphore::new(SMALL_AT_ONCE).into(), large: Semaphore::new(LARGE_AT_ONCE).into() }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        body_bytes: usize,
        work: impl FnOnce() -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let lane = if body_bytes <= SMALL_BODY_BYTES { &self.small } else { &self.large };
        let turn = lane.clone().acquire_owned().await.map_err(ApiError::internal)?;
        off_workers(move || {
            // The work goes on if its client leaves, and so must its turn.
            let _turn = turn;
            work()
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn large_work_keeps_its_turn_when_its_client_leaves_and_small_work_passes_it() {
        let (lanes, mut releases) = (Lanes::new(), Vec::new());
        for _ in 0..LARGE_AT_ONCE {
            let (release, released) = mpsc::channel::<()>();
            releases.push(release);
            let abandoned = lanes.run(SMALL_BODY_BYTES + 1, move || released.recv().map_err(ApiError::internal));
            assert!(abandoned.now_or_never().is_none());
        }
        assert_eq!(lanes.large.available_permits(), 0);
        assert_eq!(lanes.run(SMALL_BODY_BYTES, || Ok(1)).await.unwrap(), 1);
        releases.pop();
        assert_eq!(lanes.run(usize::MAX, || Ok(2)).await.unwrap(), 2);
    }
}
