//! One HTTP or TCP check of an instance.

use reqwest::{Client, Method, RequestBuilder, redirect};
use tagway_config::{Address, Check, Probe};
use tokio::net::TcpStream;

use crate::cause::root_cause;

/// Talks to the instance itself and nothing else, on a new connection each time.
#[derive(Debug, Clone)]
pub struct Prober(Client);

impl Default for Prober {
    fn default() -> Self {
        // reqwest wants a provider even for plain HTTP. An error means that one is installed already.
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
    /// The error says why the check fails.
    pub async fn probe(&self, address: &Address, check: &Check) -> Result<(), String> {
        let outcome = tokio::time::timeout(check.timeout, self.ask(address, &check.probe)).await;
        outcome.unwrap_or_else(|_| Err(format!("no answer in {:?}", check.timeout)))
    }

    /// For an HTTP check that a [`Probe`] cannot express. The caller sets the time limit.
    pub(crate) fn request(&self, method: Method, url: &str) -> RequestBuilder {
        self.0.request(method, url)
    }

    async fn ask(&self, address: &Address, probe: &Probe) -> Result<(), String> {
        match probe {
            Probe::Tcp => match TcpStream::connect((address.host(), address.port())).await {
                Ok(_) => Ok(()),
                Err(error) => Err(error.to_string()),
            },
            Probe::Http(path) => match self.0.get(format!("http://{address}{path}")).send().await {
                Ok(response) if response.status().is_success() => Ok(()),
                Ok(response) => Err(format!("answered {}", response.status())),
                // Without the URL, whose query may hold a secret.
                Err(error) => Err(root_cause(&error.without_url())),
            },
        }
    }
}
