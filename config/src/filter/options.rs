//! The settings of the filters that only tags define.
//!
//! They carry the options of Traefik's middlewares that `[filter.NAME]` tables do not have.

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use http::{HeaderName, HeaderValue, StatusCode, Uri};

use super::{Htpasswd, Pattern};
use crate::Networks;

/// The property of a request by which a guard identifies its client.
#[derive(Debug, Clone, PartialEq)]
pub enum ClientKey {
    /// The nearest address that is not a trusted proxy's.
    Address,
    /// The other end of the connection.
    Peer,
    /// This entry of a trusted proxy's `X-Forwarded-For`, counted from the right.
    Hop(NonZeroUsize),
    /// The last entry of a trusted proxy's `X-Forwarded-For` that is in none of these networks.
    LastHopOutside(Networks),
    /// The value of this header.
    Header(HeaderName),
    /// The request's host.
    Host,
}

/// The settings of basic authentication.
#[derive(Debug, Clone, PartialEq)]
pub struct Login {
    pub users: Htpasswd,
    /// The value of `WWW-Authenticate`.
    pub challenge: String,
    /// Whether the instance gets the `Authorization` header.
    pub forwards_password: bool,
    /// The header that gives the instance the user's name.
    pub user_header: Option<HeaderName>,
}

/// The settings of forward authentication: how to call the service, and what to do with its
/// response.
#[derive(Debug, Clone, PartialEq)]
pub struct AuthService {
    pub url: Uri,
    pub timeout: Duration,
    /// Whether the service's TLS certificate is verified.
    pub verifies_certificate: bool,
    /// Whether the service sees the request with the changes of earlier filters.
    pub sees_edits: bool,
    /// Whether the service is called with the request's own method, in place of `GET`.
    pub keeps_method: bool,
    /// The only request headers that the service gets. An empty list sends all.
    pub send_headers: Vec<HeaderName>,
    /// The headers to copy from the service's response to the request.
    pub copy_headers: Vec<HeaderName>,
    /// Headers whose names match this pattern are copied too.
    pub copy_matching: Option<Pattern>,
    /// The cookies to copy from the service's response to the client's.
    pub copy_cookies: Vec<String>,
    /// Whether a relative `Location` in a denial is resolved against the service's own URL.
    pub resolves_location: bool,
    /// The URL to redirect the client to if the service responds 401.
    pub sign_in: Option<String>,
    /// The status to respond with if the call to the service fails.
    pub failure: StatusCode,
}

impl AuthService {
    /// Returns the settings that a `forward_auth` table has.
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

/// The settings of a rate limit, which is a token bucket for each client.
#[derive(Debug, Clone, PartialEq)]
pub struct Rate {
    pub key: ClientKey,
    /// The time in which one token is refilled.
    pub interval: Duration,
    /// The size of the bucket.
    pub burst: NonZeroU32,
    /// The longest that a request waits for a token. A request that would wait longer is refused.
    pub patience: Duration,
}

/// A redirect that replaces every match of `from` in the whole URL with `to`, and applies if that
/// changes the URL.
#[derive(Debug, Clone, PartialEq)]
pub struct UrlRedirect {
    pub from: Pattern,
    pub to: String,
    pub code_for_get: StatusCode,
    pub code_for_others: StatusCode,
    /// Whether the URL is matched with the scheme in `X-Forwarded-Proto`, not the listener's, and
    /// without a default port.
    pub public_origin: bool,
}

/// CORS settings whose lists are sent to every client, for the browser to enforce.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct CorsLists {
    pub origins: Vec<String>,
    pub origin_patterns: Vec<Pattern>,
    /// The headers of the response to a preflight.
    pub on_preflight: Vec<(HeaderName, HeaderValue)>,
    /// The headers added to other responses.
    pub on_response: Vec<(HeaderName, HeaderValue)>,
    /// Whether to add `Vary: Origin` to responses other than preflights.
    pub varies: bool,
}
