//! The registry's HTTP and TCP checks.

use reqwest::{Client, redirect};
use tagway_config::{Address, Check, Probe};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::EntryHandle;
use crate::cause::root_cause;

/// A client that talks to the instance itself and nothing else, on a new connection each time.
pub(super) fn client() -> Client {
    // reqwest wants a provider even for plain HTTP. An error means that one is installed already.
    #[allow(deprecated, reason = "ring is the provider that Pingora uses")]
    rustls::crypto::ring::default_provider()
        .install_default()
        .ok();
    Client::builder()
        .no_proxy()
        .redirect(redirect::Policy::none())
        .pool_max_idle_per_host(0)
        .tls_certs_only([])
        .user_agent("tagway-check")
        .build()
        .expect("these settings depend on nothing outside the program")
}

/// Probes at once and then at each interval, until dropped.
#[derive(Debug)]
pub(super) struct RunningCheck {
    pub check: Check,
    passing: watch::Receiver<Option<bool>>,
    _task: AbortOnDropHandle<()>,
}

impl RunningCheck {
    pub fn start(
        client: &Client,
        address: &Address,
        check: &Check,
        passing: Option<bool>,
        entry: EntryHandle,
    ) -> Self {
        let (results, passing) = watch::channel(passing);
        let task = run(
            client.clone(),
            address.clone(),
            check.clone(),
            results,
            entry,
        );
        Self {
            check: check.clone(),
            passing,
            _task: AbortOnDropHandle::new(tokio::spawn(task)),
        }
    }

    /// `None` until the first probe has answered.
    pub fn passing(&self) -> Option<bool> {
        *self.passing.borrow()
    }

    /// Also ends if the check is dropped.
    pub fn first_result(&self) -> impl Future<Output = ()> + use<> {
        let mut passing = self.passing.clone();
        async move { drop(passing.wait_for(Option::is_some).await) }
    }
}

async fn run(
    client: Client,
    address: Address,
    check: Check,
    results: watch::Sender<Option<bool>>,
    entry: EntryHandle,
) {
    let (service, instance) = &entry.key;
    let mut ticks = interval(check.interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let outcome = timeout(check.timeout, probe(&client, &address, &check.probe)).await;
        let outcome = outcome.unwrap_or_else(|_| Err(format!("no answer in {:?}", check.timeout)));
        let passing = Some(outcome.is_ok());
        if results.send_replace(passing) != passing {
            match outcome {
                Ok(()) => tracing::info!(service, instance, "a check passes"),
                Err(cause) => tracing::warn!(service, instance, cause, "a check fails"),
            }
            entry.health_changed();
        }
    }
}

async fn probe(client: &Client, address: &Address, probe: &Probe) -> Result<(), String> {
    match probe {
        Probe::Tcp => match TcpStream::connect((address.host(), address.port())).await {
            Ok(_) => Ok(()),
            Err(error) => Err(error.to_string()),
        },
        Probe::Http(path) => match client.get(format!("http://{address}{path}")).send().await {
            Ok(response) if response.status().is_success() => Ok(()),
            Ok(response) => Err(format!("answered {}", response.status())),
            // Without the URL, whose query may hold a secret.
            Err(error) => Err(root_cause(&error.without_url())),
        },
    }
}
