//! Decides which requests a service in maintenance turns away.
//!
//! The mode is part of the service's policy, so it changes together with the table.

use http::Method;

use super::{Request, Target};

const ACME_PATH: &str = "/.well-known/acme-challenge/";

impl Target {
    /// Whether the service is in maintenance, and `request` is not one of those that pass.
    #[inline]
    pub fn turns_away(&self, request: &Request<'_>) -> bool {
        self.policy.maintenance.as_ref().is_some_and(|maintenance| {
            !maintenance.allow.contains(request.client) && !is_acme_challenge(request)
        })
    }
}

/// An instance may run its own ACME client, whose renewals must not fail. A token is in base64url
/// (RFC 8555, section 8.3), so it cannot lead to any other path.
fn is_acme_challenge(request: &Request<'_>) -> bool {
    let is_base64url = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    let token = request.path.strip_prefix(ACME_PATH).unwrap_or_default();
    request.method == Method::GET && !token.is_empty() && token.bytes().all(is_base64url)
}
