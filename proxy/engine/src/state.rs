//! The state that all requests share.
//!
//! The control plane publishes each new table and config through [`RouteStore`], and the engine
//! calls back through [`ControlPlane`]. [`Engine`] holds both, with the parts that last as long as
//! the process.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use arc_swap::{ArcSwap, Guard};
use futures::future::BoxFuture;
use tagway_config::{Config, ErrorsFilter, Listener, ServiceMirror, TlsOptions};
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use crate::filters::Filters;
use crate::routing::{Request, Table};
use crate::telemetry::traces::Tracer;
use crate::telemetry::{AccessLog, Count, Counters};
use crate::tls::{ChallengeCert, Tls, UpstreamTls};
use crate::transport::Signal;
use crate::upstream::{Connector, Pool};

/// How long a client with no route waits for sources that have yet to report.
pub(crate) const FIRST_TABLE_TIMEOUT: Duration = Duration::from_secs(2);

/// A config, with the filters and TLS settings that are built from it.
pub struct Settings {
    pub config: Arc<Config>,
    pub filters: Filters,
    pub upstream_tls: Arc<UpstreamTls>,
}

impl Settings {
    pub fn new(config: Arc<Config>) -> Self {
        Self {
            filters: Filters::default().reconfigured(&config),
            upstream_tls: Arc::new(UpstreamTls::new(&config.upstream)),
            config,
        }
    }

    /// Settings for a reloaded config. The parts that did not change keep their state.
    pub fn reconfigured(&self, config: Arc<Config>) -> Self {
        let mut upstream_tls = self.upstream_tls.clone();
        if !upstream_tls.is_made_from(&config.upstream) {
            upstream_tls = Arc::new(upstream_tls.reconfigured(&config.upstream));
        }
        Self {
            filters: self.filters.reconfigured(&config),
            upstream_tls,
            config,
        }
    }
}

/// A routing table and its settings, which are always published together.
#[derive(Clone)]
pub struct Routes {
    /// Increases with each publication.
    pub generation: u64,
    /// Whether every source has reported. Until then, a missing route may only be late.
    pub loaded: bool,
    pub settings: Arc<Settings>,
    pub table: Table,
}

impl Routes {
    /// The name of the TLS options for connections to `host`.
    pub(crate) fn tls_options(&self, listener: &str, host: &str) -> &str {
        if self.settings.config.tls.has_named_options() {
            self.table.tls_options(listener, host)
        } else {
            TlsOptions::DEFAULT_NAME
        }
    }
}

/// Holds the newest routes. Reading them takes no lock.
pub struct RouteStore {
    current: ArcSwap<Routes>,
    generation: watch::Sender<u64>,
}

impl RouteStore {
    pub fn new(first: Routes) -> Self {
        Self {
            generation: watch::Sender::new(first.generation),
            current: ArcSwap::from_pointee(first),
        }
    }

    /// Do not hold the guard across an `await`: it would pin an old table.
    pub fn load(&self) -> Guard<Arc<Routes>> {
        self.current.load()
    }

    pub(crate) fn is_newest(&self, routes: &Routes) -> bool {
        self.current.load().generation == routes.generation
    }

    pub fn store(&self, routes: Routes) {
        let generation = routes.generation;
        self.current.store(Arc::new(routes));
        self.generation.send_replace(generation);
    }

    /// Waits for a generation after `seen`. Returns false if `deadline` comes first.
    pub(crate) async fn wait_for_newer_than(&self, seen: u64, deadline: Instant) -> bool {
        let mut generation = self.generation.subscribe();
        let newer = async { generation.wait_for(|now| *now > seen).await.is_ok() };
        Instant::now() < deadline
            && tokio::time::timeout_at(deadline.into(), newer).await == Ok(true)
    }
}

/// The calls that the engine makes to the rest of the program.
pub trait ControlPlane: Send + Sync {
    /// Reports that an instance refused a connection, which suggests that its source is stale.
    fn connection_refused(&self, service: &str, address: SocketAddr);

    /// Reports a request that had no route or no instance, or that an instance answered with a 404.
    /// The request may have been meant for a service that has left.
    fn found_nothing(&self, _request: &Request<'_>) {}

    /// The instances from which this filter gets its pages. `None` if its service has none.
    fn page_pool(&self, _filter: &ErrorsFilter) -> Option<Pool> {
        None
    }

    /// The instances that get this mirror's copies. `None` if its service has none.
    fn mirror_pool(&self, _mirror: &ServiceMirror) -> Option<Pool> {
        None
    }

    /// The admin listener, for the routes that lead to the dashboard or the metrics.
    fn admin_endpoint(&self) -> Option<Arc<crate::upstream::Endpoint>> {
        None
    }

    /// The response body for an ACME HTTP-01 challenge, if the token is one of tagway's.
    fn acme_key_authorization<'a>(
        &'a self,
        host: &'a str,
        token: &'a str,
    ) -> BoxFuture<'a, Option<String>>;

    /// The certificate for an ACME TLS-ALPN-01 challenge, if tagway has one in progress for the host.
    fn acme_challenge_cert(&self, _host: String) -> BoxFuture<'_, Option<ChallengeCert>> {
        Box::pin(async { None })
    }
}

/// The open WebSockets, which get a close frame before the process exits.
#[derive(Default)]
pub struct WebSockets {
    pub(crate) going_away: Signal,
    pub(crate) open: TaskTracker,
}

impl WebSockets {
    /// How long the peers get to finish a frame and to answer the close frame.
    pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

    /// Closes every WebSocket, and waits until all have ended or their time is up.
    pub async fn close(&self) {
        self.going_away.fire();
        self.open.close();
        let _ = tokio::time::timeout(Self::CLOSE_TIMEOUT, self.open.wait()).await;
    }
}

/// The data plane's shared state. There is one for the process.
pub struct Engine {
    pub routes: Arc<RouteStore>,
    pub control: Box<dyn ControlPlane>,
    pub connector: Connector,
    pub tls: Arc<Tls>,
    /// The listeners, with the addresses that were actually bound.
    pub listeners: Vec<Listener>,
    pub access_log: Option<Arc<AccessLog>>,
    /// `None` while tracing is off.
    pub tracer: Option<Arc<Tracer>>,
    /// Counts the requests that match no route.
    pub unrouted: Counters,
    /// Counts the copies that a `mirror` filter was to send, and did not.
    pub mirrors_dropped: Count,
    /// Set by the stop signal. From then on, each response closes its HTTP/1 connection.
    pub shutting_down: AtomicBool,
    pub websockets: WebSockets,
}

impl Engine {
    pub fn is_shutting_down(&self) -> bool {
        self.shutting_down.load(Ordering::Relaxed)
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        self.routes.load().settings.config.clone()
    }

    /// Looks up the host's TLS-ALPN-01 challenge, if tagway may order a certificate for the host.
    pub(crate) fn tls_challenge(&self, host: String) -> BoxFuture<'_, Option<ChallengeCert>> {
        let config = self.config();
        let mut authorities = config.acme.iter().flat_map(|acme| acme.authorities());
        if !authorities.any(|it| it.allows(&host)) {
            return Box::pin(async { None });
        }
        self.control.acme_challenge_cert(host)
    }
}
