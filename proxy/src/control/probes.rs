//! Active checks, for instances tagged `tagway.check`.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tagway_config::{Action, Check, Forwarding, Probe, RouteSpec};
use tagway_engine::upstream::{self, Endpoint, GRPC_HEALTH};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{Service, SnapshotStore};

/// One lost probe is no reason to take an instance out.
const FAILURES_TO_FAIL: u32 = 2;
/// A failing instance is probed at least this often, so that a new one serves soon after it can.
const WHILE_FAILING: Duration = Duration::from_millis(500);

/// By endpoint incarnation.
type Running = HashMap<u64, (Plan, AbortOnDropHandle<()>)>;

#[derive(Clone, PartialEq)]
struct Plan {
    check: Check,
    /// Of the route whose protocol the probe speaks. The default, if that is plain HTTP/1.
    forwarding: Forwarding,
}

impl Plan {
    /// One port may take both gRPC and other requests, but hardly both TLS and plain ones.
    fn new<'r>(check: &Check, routes: impl Iterator<Item = &'r RouteSpec>) -> Self {
        let is_call = matches!(&check.probe, Probe::Http(path) if path == GRPC_HEALTH);
        let route = routes
            .filter(|route| route.action == Action::Forward)
            .map(|route| &route.forwarding)
            .min_by_key(|route| {
                (
                    !route.protocol.is_tls(),
                    route.protocol.is_grpc() != is_call,
                )
            })
            .filter(|route| route.protocol.is_tls() || route.protocol.is_http2());
        Self {
            check: check.clone(),
            forwarding: route.cloned().unwrap_or_default(),
        }
    }

    async fn probe(&self, endpoint: &Endpoint, snapshots: &SnapshotStore) -> Result<(), String> {
        let Self { check, forwarding } = self;
        let settings = snapshots.load().settings.clone();
        let (config, tls) = (&settings.config, &settings.upstream_tls);
        let probe = upstream::probe(endpoint, check, forwarding, config, tls);
        match timeout(check.timeout, Box::pin(probe)).await {
            Ok(outcome) => outcome.map_err(|cause| cause.to_string()),
            Err(_) => Err(format!("no answer in {:?}", check.timeout)),
        }
    }
}

pub struct Probes {
    /// For the newest config.
    snapshots: Arc<SnapshotStore>,
    running: HashMap<Arc<str>, Running>,
    /// Names the service of an instance whose verdict has changed.
    changed: mpsc::UnboundedSender<Arc<str>>,
}

impl Probes {
    pub fn new(changed: mpsc::UnboundedSender<Arc<str>>, snapshots: Arc<SnapshotStore>) -> Self {
        Self {
            snapshots,
            running: HashMap::new(),
            changed,
        }
    }

    /// Starts and stops probes to match the service as it now is.
    pub fn follow(&mut self, name: &Arc<str>, service: Option<&Service>) {
        let mut before = self.running.remove(name).unwrap_or_default();
        let config = self.snapshots.load().config.clone();
        for (member, endpoint) in service.into_iter().flat_map(Service::endpoints) {
            let Some(check) = member.check() else {
                continue;
            };
            let configured = config.routing.routes.get(&**name).into_iter().flatten();
            let tagged = member.routes.iter().map(AsRef::as_ref);
            let plan = Plan::new(check, tagged.chain(configured.map(|route| &route.spec)));
            let unchanged = before
                .remove(&endpoint.incarnation)
                .filter(|(old, _)| *old == plan);
            let probe = unchanged.unwrap_or_else(|| {
                let task = run(
                    self.snapshots.clone(),
                    plan.clone(),
                    endpoint.clone(),
                    name.clone(),
                    self.changed.clone(),
                );
                (plan, AbortOnDropHandle::new(tokio::spawn(task)))
            });
            self.running
                .entry(name.clone())
                .or_default()
                .insert(endpoint.incarnation, probe);
        }
    }
}

async fn run(
    snapshots: Arc<SnapshotStore>,
    plan: Plan,
    endpoint: Arc<Endpoint>,
    service: Arc<str>,
    changed: mpsc::UnboundedSender<Arc<str>>,
) {
    let check = &plan.check;
    let mut failures = 0u32;
    loop {
        let result = plan.probe(&endpoint, &snapshots).await;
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
