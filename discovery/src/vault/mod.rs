//! A client for Vault, which supplies certificates.
//!
//! `connection.rs` sends requests and `session.rs` keeps the token alive. `kv.rs` and `pki.rs` speak
//! to the two secrets engines. No error quotes a response's data, which may hold a key.

mod connection;
mod kv;
mod pki;
mod session;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use reqwest::StatusCode;
use serde_json::Value;
use tagway_config::VaultAccess;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

pub use self::connection::VaultError;
use self::connection::{Call, Connection};
use self::session::Session;
use crate::api::{Environment, SettingError};

/// Short enough to renew a token that lives for a few seconds.
const TOKEN_CHECK_INTERVAL: Duration = Duration::from_millis(250);
const SEAL_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// A certificate chain and its private key, as Vault gave them. They may not be valid PEM.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct VaultPair {
    pub chain: String,
    pub key: String,
}

/// A connection to Vault, with its token.
pub struct Vault {
    connection: Connection,
    session: Mutex<Session>,
    is_down: AtomicBool,
}

impl Vault {
    /// Reads the `VAULT_*` variables, where `access` does not take their place. It sends nothing.
    pub fn new(access: &VaultAccess) -> Result<Self, SettingError> {
        let variable = |name: &str| {
            let key = match name {
                "VAULT_ADDR" => access.address.clone(),
                "VAULT_NAMESPACE" => access.namespace.clone(),
                "VAULT_CACERT" => access.ca.clone(),
                _ => None,
            };
            key.or_else(|| std::env::var(name).ok())
        };
        let variables = Environment(&variable);
        let (session, credentials) = Session::new(access.auth.as_ref(), &variables)?;
        Ok(Self {
            connection: Connection::new(access.follow_redirects, credentials, &variables)?,
            session: Mutex::new(session),
            is_down: AtomicBool::new(false),
        })
    }

    /// Keeps the token alive and checks that Vault is open, for ever. After each check, `report` is
    /// told what is wrong, if anything.
    pub async fn monitor(&self, mut report: impl FnMut(Option<String>)) {
        let mut next_seal_check = Instant::now();
        let mut outage = None;
        loop {
            if Instant::now() >= next_seal_check {
                outage = self.find_outage().await;
                self.is_down.store(outage.is_some(), Ordering::Relaxed);
                next_seal_check = Instant::now() + SEAL_CHECK_INTERVAL;
            }
            if outage.is_some() {
                report(outage.clone());
            } else {
                let mut session = self.session.lock().await;
                session.update(&self.connection).await;
                report(session.problem());
            }
            sleep(TOKEN_CHECK_INTERVAL).await;
        }
    }

    /// Whether [`Self::monitor`] last found Vault sealed or unreachable.
    pub fn is_down(&self) -> bool {
        self.is_down.load(Ordering::Relaxed)
    }

    async fn find_outage(&self) -> Option<String> {
        const EFFECT: &str = "so tagway keeps the certificates that it has, and gets no new ones";
        let call = Call::get("sys/seal-status").in_root_namespace();
        match self.connection.send(&call, None).await {
            Ok(status) if status["sealed"] == true => {
                let address = self.connection.address();
                Some(format!("Vault at {address} is sealed, {EFFECT}"))
            }
            Err(cause) if cause.is_outage() => {
                Some(format!("Vault is unreachable, {EFFECT}: {cause}"))
            }
            // A proxy in front of Vault may hide this path.
            Ok(_) | Err(_) => None,
        }
    }

    /// Sends a request with the token.
    async fn send(&self, call: &Call) -> Result<Value, VaultError> {
        let token = self.session.lock().await.token(&self.connection).await?;
        let result = self.connection.send(call, token.as_ref()).await;
        if matches!(&result, Err(error) if error.has_status(StatusCode::FORBIDDEN)) {
            self.session.lock().await.note_denial();
        }
        result
    }
}
