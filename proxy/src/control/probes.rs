//! Active checks, for instances tagged `tagway.check`.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tagway_config::{Address, Check};
use tagway_discovery::Prober;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::Service;
use crate::upstream::Endpoint;

/// One lost probe is no reason to take an instance out.
const FAILURES_TO_FAIL: u32 = 2;
/// A failing instance is probed at least this often, so that a new one serves soon after it can.
const WHILE_FAILING: Duration = Duration::from_millis(500);

/// By endpoint incarnation.
type Running = HashMap<u64, (Check, AbortOnDropHandle<()>)>;

pub struct Probes {
    prober: Prober,
    running: HashMap<Arc<str>, Running>,
    /// Names the service of an instance whose verdict has changed.
    changed: mpsc::UnboundedSender<Arc<str>>,
}

impl Probes {
    pub fn new(changed: mpsc::UnboundedSender<Arc<str>>) -> Self {
        Self {
            prober: Prober::default(),
            running: HashMap::new(),
            changed,
        }
    }

    /// Starts and stops probes to match the service as it now is.
    pub fn follow(&mut self, name: &Arc<str>, service: Option<&Service>) {
        let mut before = self.running.remove(name).unwrap_or_default();
        for (member, endpoint) in service.into_iter().flat_map(Service::endpoints) {
            let Some(check) = &member.tags.check else {
                continue;
            };
            let unchanged = before
                .remove(&endpoint.incarnation)
                .filter(|(old, _)| old == check);
            let probe = unchanged.unwrap_or_else(|| {
                let task = run(
                    self.prober.clone(),
                    check.clone(),
                    endpoint.clone(),
                    name.clone(),
                    self.changed.clone(),
                );
                (check.clone(), AbortOnDropHandle::new(tokio::spawn(task)))
            });
            self.running
                .entry(name.clone())
                .or_default()
                .insert(endpoint.incarnation, probe);
        }
    }
}

async fn run(
    prober: Prober,
    check: Check,
    endpoint: Arc<Endpoint>,
    service: Arc<str>,
    changed: mpsc::UnboundedSender<Arc<str>>,
) {
    let socket = endpoint.key.address;
    let address = Address::new(&socket.ip().to_string(), socket.port());
    let mut failures = 0u32;
    loop {
        let result = prober.probe(&address, &check).await;
        failures = if result.is_ok() {
            0
        } else {
            failures.saturating_add(1)
        };
        let before = *endpoint.passes_check.lock();
        let passes = failures == 0 || (before == Some(true) && failures < FAILURES_TO_FAIL);
        if before != Some(passes) {
            *endpoint.passes_check.lock() = Some(passes);
            if let Err(cause) = result {
                tracing::warn!(
                    service = &*service,
                    instance = endpoint.key.id,
                    cause,
                    "tagway.check fails"
                );
            }
            // The reconciler outlives its probes.
            let _ = changed.send(service.clone());
        }
        let pause = if failures == 0 {
            check.interval
        } else {
            check.interval.min(WHILE_FAILING)
        };
        // Jitter keeps a pool's probes, and those of several replicas, out of step.
        tokio::time::sleep(pause.mul_f64(0.9 + fastrand::f64() / 5.0)).await;
    }
}
