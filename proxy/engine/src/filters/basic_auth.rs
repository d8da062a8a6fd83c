//! Basic authentication (RFC 7617) against an htpasswd file.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header;
use parking_lot::Mutex;
use tagway_config::{Htpasswd, Login};
use tagway_wire::name;

use super::hashing::ServiceHashing;
use super::{Filter, FilterContext, FilterResult, Next, Reply, password};
use crate::reply::ProxyError;

/// The cost of `$apr1$` grows with the password.
const MAX_PASSWORD_LEN: usize = 1024;

pub struct BasicAuth {
    login: Login,
    /// A keyed digest of each user's verified password, since hashing is slow by design.
    verified: Mutex<HashMap<String, u64>>,
    key: RandomState,
}

impl BasicAuth {
    /// The instance learns the user's name, and not the password.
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

    async fn log_in(&self, context: FilterContext<'_>) -> Result<(), Reply> {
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
        Err(Reply::from(ProxyError::UNAUTHORIZED)
            .with_header("WWW-Authenticate", &self.login.challenge))
    }

    async fn verify(
        &self,
        user: &str,
        password: String,
        hashing: ServiceHashing<'_>,
    ) -> Result<bool, ProxyError> {
        let digest = self.key.hash_one(&password);
        let is_remembered = || self.verified.lock().get(user) == Some(&digest);
        if is_remembered() {
            return Ok(true);
        }
        // An unknown user takes as long as a known one.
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
        Ok(Next::Wait(Box::pin(self.log_in(context))))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use futures::future::join_all;
    use tagway_config::Secret;

    use super::*;
    use crate::filters::hashing::{Hashing, MAX_WAITING};

    #[tokio::test]
    async fn a_full_queue_refuses_at_once_but_not_a_remembered_user() {
        let hash = Secret::new(&bcrypt::hash("right", 4).unwrap()).unwrap();
        let users = ["ann", "bob"].map(|user| (user.to_owned(), hash.clone()));
        let auth = BasicAuth::for_realm("staff", Htpasswd(users.into()));
        let hashing = ServiceHashing {
            hashing: &Hashing::default(),
            service: "web",
        };
        let log_in = |user| Box::pin(auth.verify(user, "right".into(), hashing));
        assert_eq!(log_in("ann").await, Ok(true));

        let busy = hashing.permit().await.unwrap();
        let mut queue: Vec<_> = (0..MAX_WAITING).map(|_| log_in("bob")).collect();
        assert!(queue.iter_mut().all(|login| login.now_or_never().is_none()));
        let refused = log_in("bob").now_or_never();
        assert_eq!(refused, Some(Err(ProxyError::TOO_MANY_LOGINS)));
        assert_eq!(log_in("ann").now_or_never(), Some(Ok(true)));
        drop(busy);
        assert_eq!(join_all(queue).await, [Ok(true); MAX_WAITING]);
    }
}
