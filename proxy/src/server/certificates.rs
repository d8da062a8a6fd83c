//! Starts the parts that supply the engine's TLS with certificates, from files, Vault and ACME.
//!
//! `Server::start` calls this before it opens the sockets, so that the first handshake finds the
//! certificates that already exist.

use std::sync::Arc;

use tagway_config::Dialect;
use tagway_discovery::SharedStore;
use tagway_engine::tls::Tls;
use tokio::task::JoinSet;

use super::control_plane::ControlPlane;
use crate::certs::acme::{AcmeManager, Challenges};
use crate::certs::vault::{VaultContext, VaultManager};
use crate::certs::{
    CertReloader, Inventory, Renewals, report_conflicts, report_expiries, report_uncovered,
};

/// The TLS state, and the ACME parts that the later steps of a start connect.
pub struct Certificates {
    pub tls: Arc<Tls>,
    pub challenges: Arc<Challenges>,
    pub inventory: Arc<Inventory>,
    pub renewals: Arc<Renewals>,
    /// `None` if no listener can terminate TLS. The caller runs the manager once the listeners serve.
    pub acme: Option<AcmeManager>,
}

impl Certificates {
    /// Loads the existing certificates, and adds the tasks that keep them current to `tasks`.
    pub async fn start(control: &ControlPlane, tasks: &mut JoinSet<()>) -> anyhow::Result<Self> {
        let ControlPlane {
            startup, config, ..
        } = control;
        let tls = Arc::<Tls>::default();
        let local = SharedStore::local(startup.state_dir.as_deref(), &startup.secret_prefix);
        let state_folder = local.clone();
        let (secrets, local_copy) = match control.policy.shared_store(&startup.secret_prefix) {
            Some(shared) => (shared, startup.state_dir.is_some().then_some(local)),
            None => (local, None),
        };
        let inventory = Arc::<Inventory>::default();
        let renewals = Renewals::new(secrets.clone(), state_folder.clone(), inventory.clone());
        let renewals = Arc::new(renewals);
        tasks.spawn(renewals.clone().follow());
        if let Some(connect) = control.connect.clone() {
            let (snapshots, problems) =
                (control.snapshots.clone(), control.feed.problem_reporter());
            crate::certs::connect::start(connect, snapshots, inventory.clone(), problems, tasks);
        }
        let challenges = Arc::<Challenges>::default();
        tasks.spawn(
            challenges
                .clone()
                .read_on_demand(secrets.clone(), config.clone()),
        );

        let mut acme = None;
        // A TCP listener ends TLS for some routes, and a reload may bring its first certificate.
        // Traefik's TCP routers do that on any listener.
        let has_traefik = config.borrow().routing.dialects.contains(&Dialect::Traefik);
        if has_traefik || startup.listeners.iter().any(|it| it.tls || it.tcp) {
            let problems = control.feed.problem_reporter();
            let context = VaultContext {
                state_folder,
                snapshots: control.snapshots.clone(),
                tls: tls.clone(),
                inventory: inventory.clone(),
                renewals: renewals.clone(),
                reporter: problems.clone(),
            };
            VaultManager::start(context, config.clone(), tasks).await;
            let reloader = CertReloader::start(
                tls.clone(),
                &config.borrow(),
                problems.clone(),
                inventory.clone(),
            )?;
            tasks.spawn(reloader.run(config.clone()));
            let snapshots = control.snapshots.clone();
            tasks.spawn(report_conflicts(snapshots.clone(), problems.clone()));
            tasks.spawn(report_expiries(
                inventory.clone(),
                snapshots.clone(),
                problems.clone(),
            ));
            tasks.spawn(report_uncovered(
                tls.clone(),
                inventory.clone(),
                snapshots.clone(),
                problems.clone(),
            ));
            acme = Some(
                AcmeManager::start(
                    secrets,
                    local_copy,
                    snapshots,
                    tls.clone(),
                    problems,
                    renewals.clone(),
                )
                .await,
            );
        }
        Ok(Self {
            tls,
            challenges,
            inventory,
            renewals,
            acme,
        })
    }
}
