//! One tagway process: all of its control plane, put together as `server` does, with no sockets.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::body::Body;
use axum::extract::ConnectInfo;
use futures::future::BoxFuture;
use http::StatusCode;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tagway_config::{Config, Overrides};
use tagway_discovery::{ConsulSettings, Feed, NomadSettings, SharedStore, Usage};
use tagway_engine::listener::ConnectionLimiter;
use tagway_engine::state::{ControlPlane, Engine};
use tagway_engine::upstream::Connector;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::invariants::Observer;
use super::link::Link;
use super::traffic;
use super::world::{Server, World};
use crate::admin::{self, Admin};
use crate::audit::AuditTrail;
use crate::certs::{Inventory, Renewals};
use crate::clock;
use crate::control::Reconciler;
use crate::history::History;
use crate::replicas::{FolderUse, Replicas};
use crate::rollout::Rollouts;
use crate::server::{Sources, install_default_crypto_provider};

const MAX_CLIENTS: usize = 100;

pub struct Replica {
    pub admin: Arc<Admin>,
    /// A clean stop cancels it.
    pub stop_leading: CancellationToken,
    pub observer: Mutex<Observer>,
    runtime: Handle,
    /// Built at the first write, since that takes longer than all the rest of a start.
    router: OnceLock<Router>,
    _sources: Sources,
    _config: watch::Sender<Arc<Config>>,
}

struct Hooks(Feed);

impl Replica {
    /// Spawns its tasks on the current runtime.
    pub fn start(world: &Arc<World>, host: usize) -> Arc<Self> {
        install_default_crypto_provider();
        let machine = &world.hosts[host];
        let mut flags = Overrides::default();
        flags.state_dir = Some(machine.state_dir.clone());
        let config = Config::parse("", &world.setup.config(), &flags).unwrap();
        let variables = |name: &str| {
            matches!(name, "CONSUL_HTTP_TOKEN" | "NOMAD_TOKEN").then(|| machine.name.clone())
        };
        let link = |server| Arc::new(Link::new(world.clone(), host, server));
        let (feed, usage) = (Feed::default(), Usage::default());
        let sources = Sources::start_with(
            &config,
            &feed,
            &usage,
            |_| ConsulSettings::for_model(link(Server::Consul), &variables),
            |_| NomadSettings::for_model(link(Server::Nomad), &variables),
        );
        let sources = sources.unwrap();
        let config = watch::Sender::new(Arc::new(config));
        let reconciler = Reconciler::new(config.subscribe(), usage);
        let snapshots = reconciler.snapshots.clone();
        let audit = AuditTrail::in_store(None, machine.name.clone(), feed.problem_reporter());
        let audit = Arc::new(audit);
        let rollouts = Arc::new(Rollouts::new(
            snapshots.clone(),
            sources.policy.clone(),
            sources.nomad.clone(),
            audit.clone(),
            feed.problem_reporter(),
            reconciler.refresh.clone(),
        ));
        let stop_leading = CancellationToken::new();
        tokio::spawn(reconciler.run(feed.clone()));
        tokio::spawn(rollouts.clone().run(stop_leading.clone()));
        let engine = Engine {
            routes: snapshots.routes.clone(),
            control: Box::new(Hooks(feed.clone())),
            connector: Connector::new(MAX_CLIENTS),
            tls: Arc::default(),
            listeners: Vec::new(),
            access_log: None,
            tracer: None,
            unrouted: Default::default(),
            mirrors_dropped: Default::default(),
            shutting_down: Default::default(),
            websockets: Default::default(),
        };
        let engine = Arc::new(engine);
        // The record is never written, since routing does not depend on it.
        let replicas = Replicas::new(
            String::new(),
            FolderUse::Shared,
            sources.policy.clone(),
            snapshots.clone(),
            feed.clone(),
            engine.clone(),
        );
        let (nowhere, inventory) = (SharedStore::local(None, ""), Arc::<Inventory>::default());
        let renewals = Renewals::new(nowhere.clone(), nowhere, inventory.clone());
        let admin = Admin {
            address: loopback(),
            started: clock::now(),
            history: Arc::new(History::new(
                snapshots.clone(),
                None,
                feed.problem_reporter(),
            )),
            snapshots,
            feed,
            registry: sources.registry.clone(),
            policy: sources.policy.clone(),
            replicas: Arc::new(replicas),
            engine,
            limiter: Arc::new(ConnectionLimiter::new(MAX_CLIENTS)),
            flows: Arc::new(tagway_engine::udp::Flows::new(0)),
            events: Default::default(),
            monitor: Arc::default(),
            rollouts,
            audit,
            inventory,
            renewals: Arc::new(renewals),
        };
        let replica = Arc::new(Self {
            admin: Arc::new(admin),
            stop_leading,
            observer: Mutex::new(Observer::new(host, world.now())),
            runtime: Handle::current(),
            router: OnceLock::new(),
            _sources: sources,
            _config: config,
        });
        tokio::spawn(traffic::run(world.clone(), replica.clone()));
        replica
    }

    /// Calls the admin API from any runtime. `None` if the replica ends before it answers.
    pub async fn call(&self, request: http::request::Builder, body: String) -> Option<StatusCode> {
        let request = request
            .header(http::header::HOST, "localhost")
            .extension(ConnectInfo(loopback()))
            .body(Body::from(body))
            .unwrap();
        let router = self
            .router
            .get_or_init(|| admin::router(self.admin.clone()));
        let api = TowerToHyperService::new(router.clone());
        let answered = self.runtime.spawn(api.call(request)).await.ok()?;
        answered.ok().map(|response| response.status())
    }
}

impl ControlPlane for Hooks {
    fn connection_refused(&self, service: &str, address: SocketAddr) {
        self.0.refused(service, address);
    }

    fn acme_key_authorization<'a>(
        &'a self,
        _: &'a str,
        _: &'a str,
    ) -> BoxFuture<'a, Option<String>> {
        Box::pin(async { None })
    }
}

/// Only a label: nothing listens or connects.
fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], 1).into()
}
