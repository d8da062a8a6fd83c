//! Keeps a usable token for Vault.
//!
//! The operator gives a token, a wrapped token or a JWT. The session unwraps it or logs in, renews
//! the result when half its lifetime is left, and starts over when the operator's file changes.

use std::path::PathBuf;
use std::time::Duration;

use reqwest::StatusCode;
use reqwest::header::HeaderValue;
use serde_json::{Value, json};
use tagway_config::VaultAuth;
use tokio::time::Instant;

use super::connection::{Call, Connection, VaultError};
use crate::api::backoff::retry_delay;
use crate::api::{Credentials, Environment, Product, SettingError};

/// However many requests are denied, the token is looked up only this often.
const LOOKUP_INTERVAL: Duration = Duration::from_secs(3);
/// Orders may be days apart, and a revoked token must be noticed before the next one.
const REVOCATION_CHECK_INTERVAL: Duration = Duration::from_secs(10);
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_millis(500);
/// A token is about to expire with a third of its lifetime left, but no earlier than this.
const MAX_NOTICE: Duration = Duration::from_secs(7 * 24 * 3600);
/// A refusal lasts longer than an outage, and each one is a line in Vault's audit log.
const REFUSAL_DELAY_FACTOR: u32 = 4;

/// The token, and what is known of it.
pub(super) struct Session {
    /// Where the operator's secret comes from, as messages name it.
    origin: String,
    login: Option<Login>,
    /// The operator's secret as it was last read.
    given: Option<HeaderValue>,
    /// The token that requests carry.
    token: Option<HeaderValue>,
    /// `None` until the token has been looked up, and for one that never expires.
    lease: Option<Lease>,
    needs_lookup: bool,
    last_lookup: Option<Instant>,
    /// Why the last attempt to obtain, look up or renew the token failed.
    error: Option<VaultError>,
    failures: u32,
    next_attempt: Instant,
}

/// A login by the JWT auth method.
struct Login {
    path: String,
    role: String,
}

/// The life of a token that expires.
#[derive(Clone, Copy)]
struct Lease {
    /// The time that the token was created with, which each renewal asks for.
    lifetime: Duration,
    expires: Instant,
    /// `None` if the token is not renewable.
    renews: Option<Instant>,
}

impl Lease {
    fn new(lifetime: Duration, left: Duration, is_renewable: bool) -> Self {
        let now = Instant::now();
        Self {
            lifetime,
            expires: now + left,
            renews: is_renewable.then(|| now + left.saturating_sub(lifetime / 2)),
        }
    }

    fn is_ending(&self) -> bool {
        Instant::now() + MAX_NOTICE.min(self.lifetime / 3) >= self.expires
    }
}

impl Session {
    /// Returns the session, and the credentials that read the operator's secret.
    pub fn new(
        auth: Option<&VaultAuth>,
        variables: &Environment,
    ) -> Result<(Self, Credentials), SettingError> {
        let mut login = None;
        let (variable, file) = match auth {
            Some(VaultAuth::TokenFile(file)) => (None, Some(file.clone())),
            Some(VaultAuth::TokenVariable(name)) => (Some(name.as_str()), None),
            Some(VaultAuth::Jwt { mount, role, file }) => {
                let (path, role) = (format!("auth/{mount}/login"), role.clone());
                login = Some(Login { path, role });
                (None, Some(file.clone()))
            }
            _ => (Some("VAULT_TOKEN"), default_token_file(variables)),
        };
        let origin = match &file {
            Some(file) => file.display().to_string(),
            None => variable.unwrap_or_default().to_owned(),
        };
        let token = variable.and_then(|name| variables.text(name));
        let credentials = Credentials::new(Product::Vault, token, file, variables)?;
        let session = Self {
            origin,
            login,
            given: None,
            token: None,
            lease: None,
            needs_lookup: true,
            last_lookup: None,
            error: None,
            failures: 0,
            next_attempt: Instant::now(),
        };
        Ok((session, credentials))
    }

    /// The token for a request. There is none if the operator gave none, which suits a Vault Proxy
    /// that adds its own.
    pub async fn token(&mut self, vault: &Connection) -> Result<Option<HeaderValue>, VaultError> {
        self.update(vault).await;
        match &self.error {
            Some(error) if self.token.is_none() && self.given.is_some() => Err(error.clone()),
            _ => Ok(self.token.clone()),
        }
    }

    /// Notes a 403, after which only a lookup tells a revoked token from a missing right.
    pub fn note_denial(&mut self) {
        let is_allowed = self
            .last_lookup
            .is_none_or(|at| at.elapsed() >= LOOKUP_INTERVAL);
        self.needs_lookup |= is_allowed;
    }

    /// Reads the operator's secret again, and does whatever is due.
    pub async fn update(&mut self, vault: &Connection) {
        let given = vault.credentials.token().await;
        if given != self.given {
            self.given = given;
            self.next_attempt = Instant::now();
            // The token from a login outlives the JWT that was used for it.
            if self.login.is_none() {
                self.token = None;
                self.lease = None;
            }
        }
        if Instant::now() < self.next_attempt {
            return;
        }
        self.error = self.attempt(vault).await.err();
        let Some(error) = &self.error else {
            self.failures = 0;
            return;
        };
        self.failures = self.failures.saturating_add(1);
        let factor = if error.is_outage() {
            1
        } else {
            REFUSAL_DELAY_FACTOR
        };
        self.next_attempt = Instant::now() + retry_delay(self.failures) * factor;
    }

    /// The problem to list if the token is missing, refused or about to expire.
    pub fn problem(&self) -> Option<String> {
        let origin = &self.origin;
        let ending = self
            .lease
            .filter(|it| it.is_ending() && self.login.is_none());
        let message = match (&self.error, ending) {
            (Some(error), _) if self.given.is_none() => {
                format!(
                    "tagway has no token for Vault, since {origin} is missing, unreadable or empty: {error}"
                )
            }
            (Some(error), _) if self.login.is_some() => {
                format!("tagway cannot log in to Vault with the JWT in {origin}: {error}")
            }
            (_, Some(lease)) if lease.expires <= Instant::now() => {
                format!("the Vault token in {origin} has expired: give tagway a new one")
            }
            (Some(error), _) => {
                format!("the Vault token in {origin} cannot be checked or renewed: {error}")
            }
            (None, Some(_)) => format!(
                "the Vault token in {origin} is about to expire, and Vault renews it no further: give tagway a new one, best a periodic one"
            ),
            (None, None) => return None,
        };
        Some(message)
    }

    async fn attempt(&mut self, vault: &Connection) -> Result<(), VaultError> {
        let is_spent = self.login.is_some() && self.lease.is_some_and(|it| it.is_ending());
        if self.token.is_none() || is_spent {
            self.obtain(vault).await?;
        }
        let is_stale = self
            .last_lookup
            .is_none_or(|at| at.elapsed() >= REVOCATION_CHECK_INTERVAL);
        if self.needs_lookup || is_stale {
            match self.look_up(vault).await {
                Err(error) if error.has_status(StatusCode::FORBIDDEN) && self.can_log_in() => {
                    self.obtain(vault).await?;
                }
                result => result?,
            }
        }
        if let Some(lease) = self.lease
            && lease.renews.is_some_and(|at| Instant::now() >= at)
        {
            self.renew(vault, lease.lifetime).await?;
        }
        Ok(())
    }

    fn can_log_in(&self) -> bool {
        self.login.is_some() && self.given.is_some()
    }

    /// Turns the operator's secret into a token.
    async fn obtain(&mut self, vault: &Connection) -> Result<(), VaultError> {
        let Some(given) = self.given.clone() else {
            return Ok(());
        };
        let Some(login) = &self.login else {
            self.token = Some(unwrap(vault, given).await?);
            self.needs_lookup = true;
            return Ok(());
        };
        let jwt = String::from_utf8_lossy(given.as_bytes());
        let call = Call::post(&login.path, json!({"role": login.role, "jwt": jwt}));
        let response = vault.send(&call, None).await?;
        let auth = &response["auth"];
        self.token = Some(client_token(auth)?);
        let lifetime = seconds(&auth["lease_duration"]);
        let lease = Lease::new(lifetime, lifetime, auth["renewable"] == true);
        self.lease = (!lifetime.is_zero()).then_some(lease);
        self.needs_lookup = false;
        self.last_lookup = Some(Instant::now());
        tracing::info!(role = login.role, "logged in to Vault");
        Ok(())
    }

    async fn look_up(&mut self, vault: &Connection) -> Result<(), VaultError> {
        self.last_lookup = Some(Instant::now());
        self.needs_lookup = true;
        let call = Call::get("auth/token/lookup-self");
        let response = vault.send(&call, self.token.as_ref()).await?;
        let data = &response["data"];
        let left = seconds(&data["ttl"]);
        let lifetime = seconds(&data["creation_ttl"]).max(left);
        let lease = Lease::new(lifetime, left, data["renewable"] == true);
        // A token that a Vault Proxy adds is the proxy's to renew.
        self.lease = (self.token.is_some() && !lifetime.is_zero()).then_some(lease);
        self.needs_lookup = false;
        Ok(())
    }

    async fn renew(&mut self, vault: &Connection, lifetime: Duration) -> Result<(), VaultError> {
        let body = json!({"increment": lifetime.as_secs()});
        let call = Call::post("auth/token/renew-self", body);
        let response = vault.send(&call, self.token.as_ref()).await?;
        let auth = &response["auth"];
        // Near the token's maximum TTL, Vault grants less than was asked for.
        let left = seconds(&auth["lease_duration"]);
        let now = Instant::now();
        let renews = now + MIN_RENEWAL_INTERVAL.max(left / 2);
        self.lease = Some(Lease {
            lifetime,
            expires: now + left,
            renews: (auth["renewable"] == true).then_some(renews),
        });
        Ok(())
    }
}

/// `VAULT_TOKEN_FILE`, or else the file that a Nomad task's `vault` block gives. Nomad replaces the
/// token in that file, while `VAULT_TOKEN` keeps the first one.
fn default_token_file(variables: &Environment) -> Option<PathBuf> {
    if let Some(file) = variables.text("VAULT_TOKEN_FILE") {
        return Some(file.into());
    }
    let secrets = PathBuf::from(variables.text("NOMAD_SECRETS_DIR")?);
    Some(secrets.join("vault_token")).filter(|file| file.exists())
}

/// Returns the token that `given` wraps, or else `given`. This must be its first use, since any
/// other request would spend a wrapping token.
async fn unwrap(vault: &Connection, given: HeaderValue) -> Result<HeaderValue, VaultError> {
    let call = Call::post("sys/wrapping/unwrap", json!({}));
    let not_wrapped = [
        StatusCode::BAD_REQUEST,
        StatusCode::FORBIDDEN,
        StatusCode::NOT_FOUND,
    ];
    match vault.send(&call, Some(&given)).await {
        Ok(response) => client_token(&response["auth"]),
        Err(error) if not_wrapped.iter().any(|it| error.has_status(*it)) => Ok(given),
        Err(error) => Err(error),
    }
}

fn client_token(auth: &Value) -> Result<HeaderValue, VaultError> {
    let token = auth["client_token"].as_str().filter(|it| !it.is_empty());
    let token = token.and_then(|it| HeaderValue::from_str(it).ok());
    token.ok_or_else(|| VaultError::malformed("it holds no token"))
}

/// Reads a number of seconds. The cap keeps the sum with an `Instant` from overflowing.
fn seconds(value: &Value) -> Duration {
    Duration::from_secs(value.as_u64().unwrap_or(0).min(u32::MAX.into()))
}
