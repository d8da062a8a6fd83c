//! Registers tagway itself with the Consul agent, and keeps it registered.
//!
//! The registration has a TTL check that one task passes each second. If the agent has forgotten
//! it, the task registers again.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tagway_config::Problem;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::client::Client;
use crate::api::ApiError;
use crate::feed::ProblemReporter;

const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
const TTL: &str = "10s";
/// Consul deregisters a killed process after this time, which is the shortest that it allows.
const DEREGISTER_AFTER: &str = "1m";
/// How long a start or a shutdown waits for the agent.
const AGENT_TIMEOUT: Duration = Duration::from_secs(2);

/// This process's registration in Consul. Dropping it stops the renewals, so that the check turns
/// critical.
#[derive(Debug)]
pub struct SelfRegistration {
    leave: oneshot::Sender<()>,
    task: AbortOnDropHandle<()>,
}

struct OwnService {
    client: Arc<Client>,
    problems: ProblemReporter,
    id: String,
    definition: Value,
}

impl SelfRegistration {
    pub(super) async fn start(
        client: Arc<Client>,
        problems: ProblemReporter,
        name: &str,
        address: SocketAddr,
    ) -> Self {
        // During an upgrade two processes share the name and the port.
        let id = format!("{name}-{}-{:016x}", address.port(), fastrand::u64(..));
        let definition = json!({
            "ID": id,
            "Name": name,
            "Address": Some(address.ip()).filter(|ip| !ip.is_unspecified()),
            "Port": address.port(),
            "Check": {
                "CheckID": id,
                "Name": "tagway is running",
                "TTL": TTL,
                "Status": "passing",
                "DeregisterCriticalServiceAfter": DEREGISTER_AFTER,
            },
        });
        let service = OwnService {
            client,
            problems,
            id,
            definition,
        };
        let (leave, leaving) = oneshot::channel();
        let (tried, first_try) = oneshot::channel();
        let task = AbortOnDropHandle::new(tokio::spawn(service.run(tried, leaving)));
        timeout(AGENT_TIMEOUT, first_try).await.ok();
        Self { leave, task }
    }

    /// Removes the registration. Returns within two seconds, whatever the agent does.
    pub async fn deregister(self) {
        drop(self.leave);
        if timeout(AGENT_TIMEOUT, self.task).await.is_err() {
            tracing::warn!("Consul did not confirm tagway's deregistration; its check will expire");
        }
    }
}

impl OwnService {
    /// Registers, renews and deregisters. Requests go one at a time, so that no registration can
    /// overtake the deregistration.
    async fn run(self, tried: oneshot::Sender<()>, mut leaving: oneshot::Receiver<()>) {
        self.report(self.register().await);
        drop(tried);
        while timeout(RENEWAL_INTERVAL, &mut leaving).await.is_err() {
            self.report(self.renew().await);
        }
        let path = ["agent", "service", "deregister", &self.id];
        if let Err(error) = self.client.put(path, &Value::Null).await {
            tracing::warn!("tagway cannot deregister itself: {error}");
        }
    }

    async fn register(&self) -> Result<(), ApiError> {
        let path = ["agent", "service", "register"];
        self.client.put(path, &self.definition).await.map(drop)
    }

    async fn renew(&self) -> Result<(), ApiError> {
        let path = ["agent", "check", "pass", &self.id];
        match self.client.put(path, &Value::Null).await {
            // An agent that has forgotten the check answers 404 or 500, depending on its version.
            Err(ApiError::Status { .. }) => self.register().await,
            outcome => outcome.map(drop),
        }
    }

    fn report(&self, outcome: Result<(), ApiError>) {
        let problem = outcome.err().map(|error| {
            let message = format!("tagway cannot register itself, and keeps trying: {error}");
            Problem::new("self-registration", message)
        });
        self.problems.set("consul/self", problem);
    }
}
