//! The settings of the filters that only tags define.

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use http::{HeaderName, HeaderValue, StatusCode, Uri};

use super::{Htpasswd, Pattern};
use crate::Networks;

/// What a guard tells clients apart by.
#[derive(Debug, Clone, PartialEq)]
pub enum ClientKey {
    /// The nearest address that is not a trusted proxy's.
    Address,
    /// The other end of the connection.
    Peer,
    /// This entry of a trusted proxy's `X-Forwarded-For`, counted from the right.
    Hop(NonZeroUsize),
    /// The last entry of a trusted proxy's `X-Forwarded-For` that is in none of these.
    LastHopOutside(Networks),
    Header(HeaderName),
    Host,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Login {
    pub users: Htpasswd,
    /// The value of `WWW-Authenticate`.
    pub challenge: String,
    pub forwards_password: bool,
    /// Where the instance finds the user's name.
    pub user_header: Option<HeaderName>,
}

/// How to ask an authentication service, and what to do with its verdict.
#[derive(Debug, Clone, PartialEq)]
pub struct AuthService {
    pub url: Uri,
    pub timeout: Duration,
    pub verifies_certificate: bool,
    /// Whether it is asked about the request as earlier filters have left it.
    pub sees_edits: bool,
    pub keeps_method: bool,
    /// The only headers of the client's that it gets. Empty means all.
    pub send_headers: Vec<HeaderName>,
    /// From the verdict to the instance.
    pub copy_headers: Vec<HeaderName>,
    pub copy_matching: Option<Pattern>,
    /// From the verdict to the client.
    pub copy_cookies: Vec<String>,
    /// Whether a refusal's relative `Location` leads to the service's own host.
    pub resolves_location: bool,
    /// Where a 401 sends the client.
    pub sign_in: Option<String>,
    /// The answer when there is no verdict.
    pub failure: StatusCode,
}

impl AuthService {
    pub fn new(url: Uri, timeout: Duration, copy_headers: Vec<HeaderName>) -> Self {
        Self {
            url,
            timeout,
            verifies_certificate: true,
            sees_edits: false,
            keeps_method: false,
            send_headers: Vec::new(),
            copy_headers,
            copy_matching: None,
            copy_cookies: Vec::new(),
            resolves_location: false,
            sign_in: None,
            failure: StatusCode::BAD_GATEWAY,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Rate {
    pub key: ClientKey,
    /// What one request costs.
    pub interval: Duration,
    pub burst: NonZeroU32,
    /// A request that is early by no more than this waits, and is not refused.
    pub patience: Duration,
}

/// Replaces every match in the whole URL, and redirects if that changes it.
#[derive(Debug, Clone, PartialEq)]
pub struct UrlRedirect {
    pub from: Pattern,
    pub to: String,
    pub code_for_get: StatusCode,
    pub code_for_others: StatusCode,
    /// The URL has the scheme in `X-Forwarded-Proto`, not the listener's, and no default port.
    pub public_origin: bool,
}

/// CORS that states its lists to every client, and leaves the judging to the browser.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct CorsLists {
    pub origins: Vec<String>,
    pub origin_patterns: Vec<Pattern>,
    pub on_preflight: Vec<(HeaderName, HeaderValue)>,
    pub on_response: Vec<(HeaderName, HeaderValue)>,
    pub varies: bool,
}
