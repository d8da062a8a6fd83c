//! The calls that the engine makes back into the control plane.
//!
//! The engine's crate knows neither discovery nor ACME. The engine reaches them through the
//! `ControlPlane` trait, which is implemented here.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use futures::future::BoxFuture;
use tagway_config::{ErrorsFilter, ServiceMirror};
use tagway_discovery::Feed;
use tagway_engine::routing::Request;
use tagway_engine::state::ControlPlane;
use tagway_engine::tls::ChallengeCert;
use tagway_engine::upstream::{Endpoint, EndpointKey, Pool};

use crate::certs::acme::Challenges;
use crate::control::SnapshotStore;

/// Passes refused connections to discovery, the CA's challenges to ACME, and requests that
/// found nothing to the list of departed services.
pub struct EngineHooks {
    pub feed: Feed,
    pub challenges: Arc<Challenges>,
    pub snapshots: Arc<SnapshotStore>,
    pub admin: Arc<Endpoint>,
}

/// The admin listener, as an endpoint that the engine can connect to.
pub fn admin_endpoint(mut address: SocketAddr) -> Arc<Endpoint> {
    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    let endpoint = Endpoint::new(EndpointKey {
        source: String::new(),
        datacenter: String::new(),
        node: String::new(),
        host: address.ip().to_string(),
        id: "admin".to_owned(),
        address,
        mesh_service: None,
    });
    endpoint.addresses.set(&[address]);
    Arc::new(endpoint)
}

impl ControlPlane for EngineHooks {
    fn connection_refused(&self, service: &str, address: SocketAddr) {
        self.feed.refused(service, address);
    }

    fn found_nothing(&self, request: &Request<'_>) {
        let table = &self.snapshots.load().table;
        if let Some(departure) = self.snapshots.departures.find(request, table) {
            departure.missed_requests.add(1);
        }
    }

    fn page_pool(&self, filter: &ErrorsFilter) -> Option<Pool> {
        self.snapshots.load().page_pool(filter)
    }

    fn mirror_pool(&self, mirror: &ServiceMirror) -> Option<Pool> {
        let snapshot = self.snapshots.load();
        snapshot.service_pool(&mirror.service, Some(&mirror.traefik_service))
    }

    fn admin_endpoint(&self) -> Option<Arc<Endpoint>> {
        Some(self.admin.clone())
    }

    fn acme_key_authorization<'a>(
        &'a self,
        host: &'a str,
        token: &'a str,
    ) -> BoxFuture<'a, Option<String>> {
        Box::pin(self.challenges.key_authorization(host, token))
    }

    fn acme_challenge_cert(&self, host: String) -> BoxFuture<'_, Option<ChallengeCert>> {
        Box::pin(async move { self.challenges.certificate(&host).await })
    }
}
