//! Basic authentication (RFC 7617) against an htpasswd file.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderValue, header};
use parking_lot::Mutex;
use pingora_proxy::Session;
use tagway_config::Htpasswd;
use tokio::sync::Semaphore;

use super::{Exchange, Filter, Proxy, Reply};
use crate::http::reply::Refusal;

/// Wrong passwords must not take the cores from other requests.
const HASHES_AT_ONCE: usize = 1;

pub struct BasicAuth {
    challenge: String,
    users: Htpasswd,
    hashing: Arc<Semaphore>,
    /// A keyed digest of each user's verified password, since bcrypt is slow by design.
    verified: Mutex<HashMap<String, u64>>,
    key: RandomState,
}

impl BasicAuth {
    pub fn new(realm: &str, users: Htpasswd) -> Self {
        Self {
            challenge: format!("Basic realm=\"{realm}\", charset=\"UTF-8\""),
            users,
            hashing: Arc::new(Semaphore::new(HASHES_AT_ONCE)),
            verified: Mutex::default(),
            key: RandomState::new(),
        }
    }

    async fn verify(&self, user: &str, password: String) -> Option<()> {
        let digest = self.key.hash_one(&password);
        if self.verified.lock().get(user) == Some(&digest) {
            return Some(());
        }
        // An unknown user takes as long as a known one.
        let known = self.users.0.get(user);
        let hash = known.or(self.users.0.values().next())?.clone();
        let turn = self.hashing.clone().acquire_owned().await.ok()?;
        let check = move || {
            let _turn = turn;
            bcrypt::verify(password, hash.reveal()).unwrap_or(false)
        };
        let matches = tokio::task::spawn_blocking(check).await.ok()?;
        (matches && known.is_some())
            .then(|| _ = self.verified.lock().insert(user.to_owned(), digest))
    }
}

fn credentials(authorization: &HeaderValue) -> Option<(String, String)> {
    let (scheme, encoded) = authorization.to_str().ok()?.split_once(' ')?;
    let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (user, password) = decoded.split_once(':')?;
    scheme
        .eq_ignore_ascii_case("basic")
        .then(|| (user.to_owned(), password.to_owned()))
}

#[async_trait]
impl Filter for BasicAuth {
    async fn on_request(
        &self,
        _: &Proxy,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<(), Reply> {
        if let Some((user, password)) = session
            .get_header(header::AUTHORIZATION)
            .and_then(credentials)
            && self.verify(&user, password).await.is_some()
        {
            let user = (
                header::HeaderName::from_static("x-forwarded-user"),
                user.parse().ok(),
            );
            exchange
                .filters
                .identity
                .0
                .extend([user, (header::AUTHORIZATION, None)]);
            return Ok(());
        }
        Err(Reply::from(Refusal::UNAUTHORIZED).with_header("WWW-Authenticate", &self.challenge))
    }
}
