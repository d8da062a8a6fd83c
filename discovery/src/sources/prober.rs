//! Runs one HTTP or TCP health check against an instance.
//!
//! The registry, the DNS SRV source and the Nomad source's own probes use it. A name with several
//! addresses passes if the first address to accept a connection does.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use reqwest::{Client, Method, RequestBuilder, header, redirect};
use tagway_config::{Address, Check, Probe};
use tokio::net::{TcpStream, lookup_host};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::api::root_cause;

/// The head start that each address of a name has over the next, as RFC 8305 recommends.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// Sends health checks, on a new connection each time, with no proxy and no redirects.
#[derive(Debug, Clone)]
pub struct Prober(Client);

impl Default for Prober {
    fn default() -> Self {
        // reqwest wants a provider even for plain HTTP. An error means that one is installed
        // already.
        #[allow(deprecated, reason = "ring is the provider that Pingora uses")]
        rustls::crypto::ring::default_provider()
            .install_default()
            .ok();
        let client = Client::builder()
            .no_proxy()
            .redirect(redirect::Policy::none())
            .pool_max_idle_per_host(0)
            .tls_certs_only([])
            .user_agent("tagway-check")
            .build();
        Self(client.expect("these settings depend on nothing outside the program"))
    }
}

impl Prober {
    /// Runs `check` once. The error says why it fails.
    pub async fn probe(&self, address: &Address, check: &Check) -> Result<(), String> {
        self.probe_at(address, None, check).await
    }

    /// Like [`Self::probe`]. If the host's `sockets` are given, it is not looked up.
    pub(crate) async fn probe_at(
        &self,
        address: &Address,
        sockets: Option<&[SocketAddr]>,
        check: &Check,
    ) -> Result<(), String> {
        let probe = self.run_check(address, sockets, check);
        let outcome = tokio::time::timeout(check.timeout, probe).await;
        outcome.unwrap_or_else(|_| Err(format!("no answer in {:?}", check.timeout)))
    }

    /// For an HTTP check that a [`Probe`] cannot express. The caller sets the time limit.
    pub(crate) fn request(&self, method: Method, url: &str) -> RequestBuilder {
        self.0.request(method, url)
    }

    async fn run_check(
        &self,
        address: &Address,
        sockets: Option<&[SocketAddr]>,
        check: &Check,
    ) -> Result<(), String> {
        let socket = choose_socket(address, sockets, check.timeout).await;
        let socket = socket.map_err(|error| error.to_string())?;
        let Probe::Http(path) = &check.probe else {
            let connection = TcpStream::connect(socket).await;
            return connection.map(drop).map_err(|error| error.to_string());
        };
        let host = address.to_string();
        let host = host.strip_suffix(":80").unwrap_or(&host);
        let request = self.0.get(format!("http://{socket}{path}"));
        match request.header(header::HOST, host).send().await {
            Ok(response) if response.status().is_success() => Ok(()),
            Ok(response) => Err(format!("answered {}", response.status())),
            // Without the URL, whose query may hold a secret.
            Err(error) => Err(root_cause(&error.without_url())),
        }
    }
}

/// The host's only address, or else the first to accept a connection. An attempt on each address
/// begins within `budget`.
async fn choose_socket(
    address: &Address,
    known: Option<&[SocketAddr]>,
    budget: Duration,
) -> io::Result<SocketAddr> {
    let mut sockets = match known {
        Some(known) => known.to_vec(),
        None => Vec::from_iter(lookup_host((address.host(), address.port())).await?),
    };
    if let [only] = sockets[..] {
        return Ok(only);
    }
    // Requests try IPv4 first too.
    sockets.sort_by_key(SocketAddr::is_ipv6);
    let delay = ATTEMPT_DELAY.min(budget / (sockets.len() as u32 + 1));
    let mut attempts = JoinSet::new();
    for (position, socket) in (0..).zip(sockets) {
        attempts.spawn(async move {
            sleep(delay * position).await;
            TcpStream::connect(socket).await.map(|_| socket)
        });
    }
    let mut first_failure = None;
    while let Some(ended) = attempts.join_next().await {
        match ended? {
            Ok(socket) => return Ok(socket),
            Err(cause) => first_failure = first_failure.or(Some(cause)),
        }
    }
    Err(first_failure.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into()))
}
