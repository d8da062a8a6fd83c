//! Gives the engine tagway's leaf and the mesh's roots, and takes the leaf away when it expires.
//!
//! Certificates that cannot be used never replace those in use. While Consul cannot renew the leaf,
//! a problem says until when it will serve.

use std::sync::Arc;
use std::time::Duration;

use tagway_config::Problem;
use tagway_discovery::{Connect, ConnectCredentials, LeafStatus, ProblemReporter};
use tagway_engine::tls::{self, Certificate, Mesh, MeshCredentials};
use tokio::time::timeout;

use super::LEAF_PROBLEM;
use crate::certs::{CertSource, CertStatus, Inventory, format_unix_time};

/// How long a start waits for a Consul that has neither answered nor failed.
const FIRST_READ_TIMEOUT: Duration = Duration::from_secs(5);
/// The same, if the state folder has a leaf to go on with.
const FIRST_READ_TIMEOUT_IF_SAVED: Duration = Duration::from_secs(1);
/// The expiry is by the wall clock, which may jump, so it is polled.
const EXPIRY_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The task that keeps the engine's credentials for the mesh current.
pub struct LeafKeeper {
    connect: Connect,
    mesh: Arc<Mesh>,
    inventory: Arc<Inventory>,
    problems: ProblemReporter,
    /// The leaf's name in the inventory and in the metrics.
    name: String,
    last_read: Option<ConnectCredentials>,
    /// Why `last_read` cannot be used.
    refusal: Option<String>,
    /// The last leaf that the engine was given. It stays here after its expiry.
    leaf: Option<Arc<Certificate>>,
    has_expired: bool,
}

impl LeafKeeper {
    pub fn new(
        connect: Connect,
        mesh: Arc<Mesh>,
        inventory: Arc<Inventory>,
        problems: ProblemReporter,
    ) -> Self {
        mesh.expect_leaf();
        Self {
            name: format!("connect/{}", connect.name()),
            connect,
            mesh,
            inventory,
            problems,
            last_read: None,
            refusal: None,
            leaf: None,
            has_expired: false,
        }
    }

    pub async fn run(mut self) {
        let mut updates = self.connect.leaf_status();
        let patience = if updates.borrow().credentials().is_some() {
            FIRST_READ_TIMEOUT_IF_SAVED
        } else {
            FIRST_READ_TIMEOUT
        };
        let settled = async { updates.wait_for(LeafStatus::is_settled).await.is_ok() };
        timeout(patience, settled).await.ok();
        self.update(&updates.borrow_and_update());
        if self.leaf.is_none() {
            self.mesh.set(None);
        }
        self.connect.stop_waiting_for_leaf();
        loop {
            if let Ok(Err(_)) = timeout(EXPIRY_POLL_INTERVAL, updates.changed()).await {
                return;
            }
            self.update(&updates.borrow_and_update());
        }
    }

    fn update(&mut self, status: &LeafStatus) {
        let credentials = status.credentials();
        if credentials != self.last_read
            && let Some(credentials) = credentials
        {
            let refusal = self.install(&credentials).err();
            self.refusal = refusal.map(|it| format!("its certificates cannot be used: {it:#}"));
            self.last_read = Some(credentials);
        }
        if let Some(leaf) = &self.leaf
            && !self.has_expired
            && leaf.expires < tls::now()
        {
            self.mesh.set(None);
            self.has_expired = true;
        }
        self.report(status.failure().or(self.refusal.as_deref()));
    }

    fn install(&mut self, read: &ConnectCredentials) -> anyhow::Result<()> {
        let leaf = Certificate::from_pem(&self.name, &read.chain, read.key.reveal())?;
        let leaf = Arc::new(leaf);
        let credentials = MeshCredentials::new(leaf.clone(), &read.roots, &read.intermediates)?;
        self.has_expired = leaf.expires < tls::now();
        self.mesh.set((!self.has_expired).then_some(credentials));
        if self
            .leaf
            .as_ref()
            .is_none_or(|old| old.serial != leaf.serial)
        {
            let (service, expires) = (self.connect.name(), format_unix_time(leaf.expires));
            tracing::info!(service, expires, "loaded a Connect leaf");
        }
        self.leaf = Some(leaf);
        Ok(())
    }

    /// Lists the leaf in the inventory, and its problem if it has one.
    fn report(&self, failure: Option<&str>) {
        let message = self.trouble(failure);
        let problem = message.map(|message| Problem::new(LEAF_PROBLEM, message));
        let mut status = match &self.leaf {
            Some(leaf) => CertStatus::of(CertSource::Connect, leaf),
            None => CertStatus::missing(CertSource::Connect, self.name.clone(), Vec::new()),
        };
        status.last_error = problem.as_ref().map(|it| it.message.clone());
        self.inventory.replace("connect", vec![status]);
        self.problems.set(LEAF_PROBLEM, problem);
    }

    fn trouble(&self, failure: Option<&str>) -> Option<String> {
        let service = self.connect.name();
        let cause = failure.unwrap_or("Consul has not given one");
        let Some(leaf) = &self.leaf else {
            return Some(format!(
                "there is no Connect leaf certificate for {service}, so routes through the mesh answer 503: {cause}"
            ));
        };
        let expiry = format_unix_time(leaf.expires);
        if self.has_expired {
            return Some(format!(
                "the Connect leaf certificate of {service} expired at {expiry}, so routes through the mesh answer 503 until there is a new one: {cause}"
            ));
        }
        failure.map(|cause| {
            format!(
                "the Connect leaf certificate of {service} cannot be renewed, so routes through the mesh serve until it expires at {expiry}: {cause}"
            )
        })
    }
}
