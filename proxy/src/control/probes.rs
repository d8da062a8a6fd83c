//! Active health checks, for instances tagged `tagway.check`.
//!
//! The reconciler keeps one task running for each such endpoint. When a task's result changes, it
//! stores that in the endpoint and asks the reconciler to compile the service again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tagway_config::{Action, Check, Forwarding, HealthCheck, Probe, Protocol, RouteSpec};
use tagway_engine::upstream::{self, Endpoint, GRPC_HEALTH};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{Service, SnapshotStore};

/// A healthy instance is taken out after this many failures in a row, since one may be chance.
const UNHEALTHY_THRESHOLD: u32 = 2;
/// A failing instance is probed at least this often, so that a new one serves soon after it can.
const UNHEALTHY_INTERVAL: Duration = Duration::from_millis(500);

/// A probe's task, which stops when this is dropped.
struct RunningProbe {
    spec: ProbeSpec,
    _task: AbortOnDropHandle<()>,
}

/// How to probe one endpoint. The task is restarted if this changes.
#[derive(Clone, PartialEq)]
struct ProbeSpec {
    check: Check,
    /// The settings of the route whose protocol the probe speaks, or the default for plain HTTP/1.
    forwarding: Forwarding,
    /// Set if the check is that of a Traefik service.
    options: Option<Arc<HealthCheck>>,
}

impl ProbeSpec {
    /// Picks the route whose protocol suits the check. TLS counts first, since one port may take
    /// both gRPC and other requests, but hardly both TLS and plain ones.
    fn new<'r>(check: &Check, routes: impl Iterator<Item = &'r RouteSpec>) -> Self {
        let is_grpc_check = matches!(&check.probe, Probe::Http(path) if path == GRPC_HEALTH);
        let route = routes
            .filter(|route| route.action == Action::Forward)
            .map(|route| &route.forwarding)
            .min_by_key(|route| {
                (
                    !route.protocol.is_tls(),
                    route.protocol.is_grpc() != is_grpc_check,
                )
            })
            .filter(|route| route.protocol.is_tls() || route.protocol.is_http2());
        Self {
            check: check.clone(),
            forwarding: route.cloned().unwrap_or_default(),
            options: None,
        }
    }

    fn of_traefik(options: &Arc<HealthCheck>) -> Self {
        Self {
            check: options.check.clone(),
            forwarding: options.forwarding.clone(),
            options: Some(options.clone()),
        }
    }

    async fn probe(&self, endpoint: &Endpoint, snapshots: &SnapshotStore) -> Result<(), String> {
        let (check, forwarding) = (&self.check, &self.forwarding);
        let settings = snapshots.load().settings.clone();
        let (config, tls) = (&settings.config, &settings.upstream_tls);
        let probe = upstream::probe(
            endpoint,
            check,
            self.options.as_deref(),
            forwarding,
            config,
            tls,
        );
        match timeout(check.timeout, Box::pin(probe)).await {
            Ok(outcome) => outcome.map_err(|cause| cause.to_string()),
            Err(_) => Err(format!("no answer in {:?}", check.timeout)),
        }
    }
}

/// The running probes of all services.
pub struct Probes {
    /// Each probe takes its upstream settings from the newest snapshot.
    snapshots: Arc<SnapshotStore>,
    /// By service, and then by the endpoint's incarnation.
    running: HashMap<Arc<str>, HashMap<u64, RunningProbe>>,
    /// Gets the name of a service when the result for one of its instances changes.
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

    /// Starts and stops probes to match the service's instances. `None` stops them all.
    pub fn sync(&mut self, name: &Arc<str>, service: Option<&Service>) {
        let mut before = self.running.remove(name).unwrap_or_default();
        let config = self.snapshots.load().config.clone();
        for (instance, endpoint) in service.into_iter().flat_map(Service::endpoints) {
            let Some(check) = instance.check() else {
                continue;
            };
            let configured = config.routing.routes.get(&**name).into_iter().flatten();
            let tagged = instance.routes.iter().map(AsRef::as_ref);
            let mut spec = match instance.traefik_check() {
                Some(options) => ProbeSpec::of_traefik(options),
                None => {
                    let configured = configured.map(|route| &route.spec);
                    let configured = configured.filter(|spec| instance.can_carry(spec));
                    ProbeSpec::new(check, tagged.chain(configured))
                }
            };
            if spec.forwarding.protocol == Protocol::Http {
                spec.forwarding.protocol = instance.tags.protocol.unwrap_or_default();
            }
            let unchanged = before
                .remove(&endpoint.incarnation)
                .filter(|running| running.spec == spec);
            let probe = unchanged.unwrap_or_else(|| {
                let task = probe_loop(
                    self.snapshots.clone(),
                    spec.clone(),
                    endpoint.clone(),
                    name.clone(),
                    self.changed.clone(),
                );
                RunningProbe {
                    spec,
                    _task: AbortOnDropHandle::new(tokio::spawn(task)),
                }
            });
            self.running
                .entry(name.clone())
                .or_default()
                .insert(endpoint.incarnation, probe);
        }
    }
}

async fn probe_loop(
    snapshots: Arc<SnapshotStore>,
    spec: ProbeSpec,
    endpoint: Arc<Endpoint>,
    service: Arc<str>,
    changed: mpsc::UnboundedSender<Arc<str>>,
) {
    let check = &spec.check;
    let mut failures = 0u32;
    loop {
        let result = spec.probe(&endpoint, &snapshots).await;
        failures = if result.is_ok() {
            0
        } else {
            failures.saturating_add(1)
        };
        if let Err(cause) = &result {
            endpoint.check_failure.lock().clone_from(cause);
        }
        let before = *endpoint.passes_check.lock();
        let passes = failures == 0 || (before == Some(true) && failures < UNHEALTHY_THRESHOLD);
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
            let own = spec.options.as_ref().and_then(|it| it.unhealthy_interval);
            own.unwrap_or(check.interval.min(UNHEALTHY_INTERVAL))
        };
        // Jitter keeps a pool's probes, and those of several replicas, out of step.
        tokio::time::sleep(pause.mul_f64(0.9 + fastrand::f64() / 5.0)).await;
    }
}
