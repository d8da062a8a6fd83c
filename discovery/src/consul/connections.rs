//! The sockets at Consul, and how the budget for them is divided.
//!
//! Consul locks out a whole host that holds too many, and counts an abandoned blocking query until
//! its wait ends. So a watch keeps its place until Consul answers it, except after an outage.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{ClientBuilder, redirect};

use super::settings::{ConsulError, ConsulSettings, refuse};

/// Consul allows 250, but a proxy in front of it may allow only the 100 that RFC 9113 recommends.
const STREAMS_PER_CONNECTION: usize = 100;
/// The catalog, KV and the health checks.
const SHARED_WATCHES: usize = 3;
const FEWEST_CONNECTIONS: usize = 8;

#[derive(Debug, Clone, Copy)]
pub(super) struct Budget {
    /// How many requests that do not block may run at once.
    pub fetches: usize,
    watch_connections: usize,
}

impl Budget {
    fn new(max_connections: usize) -> Result<Self, ConsulError> {
        if max_connections < FEWEST_CONNECTIONS {
            return refuse(format!(
                "tagway needs at least {FEWEST_CONNECTIONS} connections to Consul, not {max_connections}"
            ));
        }
        let fetches = (max_connections / 8).min(6);
        // A fetch may dial just as the last one's socket returns to the pool, so it counts twice.
        // One more is left for a socket that is still closing.
        let watch_connections = max_connections - SHARED_WATCHES - 2 * fetches - 1;
        Ok(Self {
            fetches,
            watch_connections,
        })
    }

    /// How many services can have a watch of their own.
    pub fn watches(self, multiplexed: bool) -> usize {
        match multiplexed {
            true => (self.watch_connections).saturating_mul(STREAMS_PER_CONNECTION),
            false => self.watch_connections,
        }
    }
}

pub(super) struct Connections {
    pub budget: Budget,
    /// Keeps sockets between requests, and negotiates the HTTP version.
    pooled: Mutex<reqwest::Client>,
    /// Closes each socket with its answer, so that an ended watch holds none.
    pub single_use: reqwest::Client,
    /// One HTTP/2 connection each. Every clone of an `Arc` stands for a stream.
    multiplexed: Mutex<Vec<Arc<reqwest::Client>>>,
}

impl Connections {
    pub fn new(settings: &ConsulSettings) -> Result<Self, ConsulError> {
        let budget = Budget::new(settings.max_connections)?;
        let build = |idle| {
            (builder(settings).pool_max_idle_per_host(idle).build()).or_else(|error| {
                let cause = crate::cause::root_cause(&error);
                refuse(format!("cannot set up TLS for Consul: {cause}"))
            })
        };
        Ok(Self {
            budget,
            pooled: Mutex::new(build(budget.fetches)?),
            single_use: build(0)?,
            multiplexed: Mutex::default(),
        })
    }

    pub fn pooled(&self) -> reqwest::Client {
        self.pooled.lock().clone()
    }

    /// Gives up the kept connections, whose far end may have gone without a word.
    pub fn renew(&self, settings: &ConsulSettings) {
        self.multiplexed.lock().clear();
        let pooled = builder(settings).pool_max_idle_per_host(self.budget.fetches);
        if let Ok(pooled) = pooled.build() {
            *self.pooled.lock() = pooled;
        }
    }

    /// An HTTP/2 connection with room for one more stream, which is taken until the `Arc` drops.
    pub fn stream(&self, settings: &ConsulSettings) -> reqwest::Result<Arc<reqwest::Client>> {
        let mut connections = self.multiplexed.lock();
        let has_room = |client: &&Arc<_>| Arc::strong_count(client) <= STREAMS_PER_CONNECTION;
        if let Some(client) = connections.iter().find(has_room) {
            return Ok(client.clone());
        }
        // Without prior knowledge, every request that finds no connection dials its own.
        let client = Arc::new(builder(settings).http2_prior_knowledge().build()?);
        connections.push(client.clone());
        Ok(client)
    }
}

fn builder(settings: &ConsulSettings) -> ClientBuilder {
    let tls = &settings.tls;
    let mut builder = reqwest::Client::builder()
        .user_agent(concat!("tagway/", env!("CARGO_PKG_VERSION")))
        .no_proxy()
        .redirect(redirect::Policy::none())
        .connect_timeout(Duration::from_secs(3))
        .http2_keep_alive_interval(Duration::from_secs(5))
        .http2_keep_alive_timeout(Duration::from_secs(10))
        .tls_danger_accept_invalid_certs(tls.skip_verify);
    // Plain HTTP must work on a host that has no system roots.
    if !tls.roots.is_empty() || settings.url.scheme() == "http" {
        builder = builder.tls_certs_only(tls.roots.clone());
    }
    if let Some(identity) = &tls.identity {
        builder = builder.identity(identity.clone());
    }
    if let (Some(_), Some(host)) = (&tls.server_name, settings.url.host_str()) {
        builder = builder.dns_resolver(DialInstead(host.to_owned()));
    }
    if let Some(path) = &settings.unix_socket {
        builder = builder.unix_socket(path.clone());
    }
    builder
}

/// Dials Consul's real host while the URL carries the name that its certificate must have.
struct DialInstead(String);

impl Resolve for DialInstead {
    fn resolve(&self, _: Name) -> Resolving {
        let host = format!("{}:0", self.0);
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host(host).await?) as Addrs) })
    }
}
