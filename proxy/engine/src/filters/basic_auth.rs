//! Basic authentication (RFC 7617) against an htpasswd file.
//!
//! Password hashes are slow by design, so they are computed off the request's thread, and a
//! verified password is cached.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header;
use parking_lot::Mutex;
use tagway_config::{Htpasswd, Login};
use tagway_wire::name;

use super::hashing::ServiceHashScheduler;
use super::{Filter, FilterContext, FilterResult, LocalReply, Next, password};
use crate::reply::ProxyError;

/// A longer password is refused, because the cost of `$apr1$` grows with its length.
const MAX_PASSWORD_LEN: usize = 1024;

pub struct BasicAuth {
    login: Login,
    /// A keyed digest of each user's verified password.
    verified: Mutex<HashMap<String, u64>>,
    key: RandomState,
}

impl BasicAuth {
    /// The config file's form of the filter. The instance gets the user's name, but not the
    /// password.
    pub fn for_realm(realm: &str, users: Htpasswd) -> Self {
        Self::new(Login {
            users,
            challenge: format!("Basic realm=\"{realm}\", charset=\"UTF-8\""),
            forwards_password: false,
            user_header: Some(header::HeaderName::from_static("x-forwarded-user")),
        })
    }

    pub fn new(login: Login) -> Self {
        Self {
            login,
            verified: Mutex::default(),
            key: RandomState::new(),
        }
    }

    async fn authenticate(&self, context: FilterContext<'_>) -> Result<(), LocalReply> {
        let authorization = context.request.headers.get_str(name::AUTHORIZATION);
        if let Some((user, password)) = authorization.and_then(credentials)
            && self.verify(&user, password, context.hashing).await?
        {
            let identity = &mut context.chain.identity;
            if let Some(name) = &self.login.user_header {
                identity.push((name.clone(), vec![user.into_bytes()]));
            }
            if !self.login.forwards_password {
                identity.push((header::AUTHORIZATION, Vec::new()));
            }
            return Ok(());
        }
        Err(LocalReply::from(ProxyError::UNAUTHORIZED)
            .with_header("WWW-Authenticate", &self.login.challenge))
    }

    async fn verify(
        &self,
        user: &str,
        password: String,
        hashing: ServiceHashScheduler<'_>,
    ) -> Result<bool, ProxyError> {
        let digest = self.key.hash_one(&password);
        let is_remembered = || self.verified.lock().get(user) == Some(&digest);
        if is_remembered() {
            return Ok(true);
        }
        // Hash for an unknown user too, so that timing does not reveal which users exist.
        let known = self.login.users.0.get(user);
        let hash = known.or(self.login.users.0.values().next()).cloned();
        let Some(hash) = hash.filter(|_| password.len() <= MAX_PASSWORD_LEN) else {
            return Ok(false);
        };
        let permit = hashing.permit().await?;
        // A request ahead of this one may have had the same password.
        if is_remembered() {
            return Ok(true);
        }
        let check = move || (password::matches(&password, hash.reveal()), permit);
        match tokio::task::spawn_blocking(check).await {
            Ok((true, _permit)) if known.is_some() => {
                self.verified.lock().insert(user.to_owned(), digest);
                Ok(true)
            }
            _ => Ok(false),
        }
    }
}

/// The user and the password in an `Authorization` header.
fn credentials(authorization: &str) -> Option<(String, String)> {
    let (scheme, encoded) = authorization.split_once(' ')?;
    let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (user, password) = decoded.split_once(':')?;
    scheme
        .eq_ignore_ascii_case("basic")
        .then(|| (user.to_owned(), password.to_owned()))
}

impl Filter for BasicAuth {
    fn asks_for_credentials(&self) -> bool {
        true
    }

    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        Ok(Next::Wait(Box::pin(self.authenticate(context))))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use futures::future::join_all;
    use tagway_config::Secret;

    use super::*;
    use crate::filters::hashing::{HashScheduler, MAX_WAITING};

    #[tokio::test]
    async fn a_full_queue_refuses_at_once_but_not_a_remembered_user() {
        let hash = Secret::new(&bcrypt::hash("right", 4).unwrap()).unwrap();
        let users = ["ann", "bob"].map(|user| (user.to_owned(), hash.clone()));
        let auth = BasicAuth::for_realm("staff", Htpasswd(users.into()));
        let hashing = ServiceHashScheduler {
            hashing: &HashScheduler::default(),
            service: "web",
        };
        let authenticate = |user| Box::pin(auth.verify(user, "right".into(), hashing));
        assert_eq!(authenticate("ann").await, Ok(true));

        let busy = hashing.permit().await.unwrap();
        let mut queue: Vec<_> = (0..MAX_WAITING).map(|_| authenticate("bob")).collect();
        assert!(queue.iter_mut().all(|login| login.now_or_never().is_none()));
        let refused = authenticate("bob").now_or_never();
        assert_eq!(refused, Some(Err(ProxyError::TOO_MANY_LOGINS)));
        assert_eq!(authenticate("ann").now_or_never(), Some(Ok(true)));
        drop(busy);
        assert_eq!(join_all(queue).await, [Ok(true); MAX_WAITING]);
    }
}
