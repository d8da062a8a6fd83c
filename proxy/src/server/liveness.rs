//! Checks that the data plane and the reconciler still make progress.
//!
//! systemd's watchdog is pinged only after a check has passed, so a process that is stuck gets
//! restarted.

use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

/// Handles to the two parts that a check pings.
pub struct Liveness {
    pub data_plane: Handle,
    pub reconciler: mpsc::Sender<oneshot::Sender<()>>,
}

impl Liveness {
    /// Waits until the data plane has run a task and the reconciler has answered a ping. The call
    /// hangs while either is stuck, and returns false if either has ended.
    pub async fn check(&self) -> bool {
        let (pong, pong_received) = oneshot::channel();
        self.data_plane.spawn(async {}).await.is_ok()
            && self.reconciler.send(pong).await.is_ok()
            && pong_received.await.is_ok()
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::time::Duration;

    use tokio::runtime::Builder;
    use tokio::time::timeout;

    use super::*;

    const A_WHILE: Duration = Duration::from_millis(50);

    #[tokio::test]
    async fn a_check_waits_for_a_stuck_data_plane_and_a_stuck_reconciler() {
        let data_plane = Builder::new_multi_thread()
            .worker_threads(1)
            .build()
            .unwrap();
        let (release, released) = std::sync::mpsc::channel::<()>();
        let (stuck, is_stuck) = oneshot::channel();
        data_plane.spawn(async move {
            stuck.send(()).unwrap();
            released.recv().ok();
        });
        is_stuck.await.unwrap();
        let (reconciler, mut pings) = mpsc::channel(1);
        let liveness = Liveness {
            data_plane: data_plane.handle().clone(),
            reconciler,
        };

        let mut check = pin!(liveness.check());
        assert!(timeout(A_WHILE, &mut check).await.is_err());
        assert!(pings.is_empty());
        drop(release);
        let answer = tokio::select! {
            _ = &mut check => panic!("the reconciler has not answered"),
            answer = pings.recv() => answer.unwrap(),
        };
        assert!(timeout(A_WHILE, &mut check).await.is_err());
        answer.send(()).unwrap();
        assert!(check.await);
        data_plane.shutdown_background();
    }
}
