//! The settings that Traefik's middlewares and `[filter.NAME]` tables both compile to.

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use http::{HeaderName, HeaderValue, StatusCode, Uri};

use super::{Htpasswd, Pattern, SizedPattern, header_name};
use crate::Networks;
use crate::text::split_list;

/// Matches a whole URL. The groups are the host without its port, and the path with the query.
const HOST_AND_TARGET: &str = r"^https?://(\[[^/\]]*\]|[^/:]*)[^/]*(.*)$";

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

impl ClientKey {
    /// Parses the `by` key of a table.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        let (kind, argument) = text.split_once(':').unwrap_or((&text, ""));
        match (kind.trim(), argument.trim()) {
            ("client", "") => Ok(Self::Address),
            ("peer", "") => Ok(Self::Peer),
            ("host", "") => Ok(Self::Host),
            ("header", name) => header_name(name).map(Self::Header),
            ("forwarded", depth) => depth
                .parse()
                .map(Self::Hop)
                .map_err(|_| "write `forwarded:N`, with N counted from 1".into()),
            ("forwarded-except", networks) => {
                Networks::parse(split_list(networks)).map(Self::LastHopOutside)
            }
            _ => Err(
                "`by` must be client, peer, host, header:NAME, forwarded:N or forwarded-except:NETWORKS"
                    .into(),
            ),
        }
    }

    /// Writes the key as [`Self::parse`] reads it.
    pub(crate) fn written(&self) -> String {
        match self {
            Self::Address => "client".into(),
            Self::Peer => "peer".into(),
            Self::Host => "host".into(),
            Self::Header(name) => format!("header:{name}"),
            Self::Hop(depth) => format!("forwarded:{depth}"),
            Self::LastHopOutside(networks) => format!("forwarded-except:{networks}"),
        }
    }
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

impl UrlRedirect {
    /// A redirect whose status keeps any method other than `GET`.
    pub(crate) fn replacing(from: Pattern, to: String, is_permanent: bool) -> Self {
        let (code_for_get, code_for_others) = if is_permanent {
            (
                StatusCode::MOVED_PERMANENTLY,
                StatusCode::PERMANENT_REDIRECT,
            )
        } else {
            (StatusCode::FOUND, StatusCode::TEMPORARY_REDIRECT)
        };
        Self {
            from,
            to,
            code_for_get,
            code_for_others,
            public_origin: false,
        }
    }

    /// A redirect to the same host and path. Returns `None` if `scheme` is not a scheme.
    pub(crate) fn for_scheme(scheme: &str, port: Option<u16>, is_permanent: bool) -> Option<Self> {
        let scheme = scheme.trim().to_ascii_lowercase();
        if scheme.is_empty() || scheme.parse::<http::uri::Scheme>().is_err() {
            return None;
        }
        let port = match (scheme.as_str(), port) {
            (_, None) | ("http", Some(80)) | ("https", Some(443)) => String::new(),
            (_, Some(port)) => format!(":{port}"),
        };
        let from = SizedPattern::compile(HOST_AND_TARGET).pattern.ok()?;
        let to = format!("{scheme}://${{1}}{port}${{2}}");
        Some(Self {
            public_origin: true,
            ..Self::replacing(from, to, is_permanent)
        })
    }

    /// The scheme and the port of a redirect that [`Self::for_scheme`] made.
    pub(crate) fn new_scheme(&self) -> Option<(&str, Option<u16>)> {
        let (scheme, port) = self.to.strip_suffix("${2}")?.split_once("://${1}")?;
        let port = port.strip_prefix(':').and_then(|port| port.parse().ok());
        let is_of_scheme = self.public_origin && self.from.0.as_str() == HOST_AND_TARGET;
        is_of_scheme.then_some((scheme, port))
    }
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
