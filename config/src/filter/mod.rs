//! The settings of filters, and the references to them that a route holds.
//!
//! [`FilterDefinition`] describes a filter, and the proxy runs it. A `[filter.NAME]` table or a tag
//! defines one. `tables/` reads the tables that compile to the variants that serde skips.

pub(crate) mod chain;
pub(crate) mod client_cert;
pub(crate) mod compress;
mod definition;
pub(crate) mod encoded_characters;
pub(crate) mod errors;
mod forward_auth;
mod grpc_web;
mod header_edits;
mod htpasswd;
mod options;
mod path;
mod pattern;
mod tables;
mod users_file;

use std::any::Any;
use std::num::NonZeroU32;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::{HeaderName, StatusCode, Uri};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};

pub use chain::ChainFilter;
pub use compress::CompressFilter;
pub use definition::FilterDefinition;
pub use encoded_characters::EncodedCharactersFilter;
pub use errors::ErrorsFilter;
pub use forward_auth::ForwardAuthFilter;
pub use grpc_web::GrpcWebFilter;
pub use header_edits::HeaderEdits;
pub(crate) use header_edits::header_name;
use header_edits::header_names;
pub use htpasswd::Htpasswd;
pub use options::{AuthService, ClientKey, CorsLists, Login, Rate, UrlRedirect};
pub use path::PathEdit;
pub use pattern::Pattern;
pub(crate) use pattern::{MIN_PATTERN_SIZE, SizedPattern};
pub use users_file::{FileVersion, UsersFile, UsersFiles};

use crate::file::values::{DurationValue, duration, timeout};
use crate::{Networks, Percent};

/// A route's reference to a filter.
#[derive(Debug, Clone, PartialEq)]
pub enum FilterRef {
    /// The `allow=` option.
    Allow(Networks),
    /// The `deny=` option.
    Deny(Networks),
    /// A `[filter.NAME]` table of the config file.
    Named { name: Arc<str>, is_guard: bool },
    /// A filter that the tags themselves define.
    Inline(Arc<InlineFilter>),
}

impl FilterRef {
    /// Whether this is the sticky cookie of a Traefik service.
    pub fn is_sticky(&self) -> bool {
        matches!(self, Self::Inline(inline) if matches!(inline.spec, FilterSpec::StickyWith { .. }))
    }

    /// Whether the filter is a guard, which means that it can deny a request. A guard applies to
    /// the whole route, whichever instance declares it.
    pub fn is_guard(&self) -> bool {
        match self {
            Self::Allow(_) | Self::Deny(_) => true,
            Self::Named { is_guard, .. } => *is_guard,
            Self::Inline(filter) => filter.definition.is_guard(),
        }
    }

    pub(crate) fn inline(name: &str, definition: impl Into<FilterDefinition>) -> Self {
        let definition: FilterDefinition = definition.into();
        let spec = definition.spec().cloned().unwrap_or(FilterSpec::Headers {
            request: HeaderEdits::default(),
            response: HeaderEdits::default(),
        });
        Self::Inline(Arc::new(InlineFilter {
            name: name.to_owned(),
            spec,
            definition,
            running: OnceLock::new(),
        }))
    }
}

/// A filter that a tag defines.
#[derive(Debug)]
pub struct InlineFilter {
    /// The name of the middleware or option that defined the filter.
    pub name: String,
    /// The filter, if it is of a kind that [`FilterSpec`] has. For any other kind this is a
    /// `Headers` filter that changes nothing, so prefer [`Self::definition`].
    pub spec: FilterSpec,
    definition: FilterDefinition,
    running: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl InlineFilter {
    pub fn definition(&self) -> &FilterDefinition {
        &self.definition
    }

    /// Returns the filter's runtime state, which `start` creates at the first call. The state is
    /// stored with the route, so that replacing the routing table cannot separate the two. Returns
    /// `None` if an earlier call stored another type.
    pub fn running<T: Any + Send + Sync>(&self, start: impl FnOnce() -> T) -> Option<&T> {
        self.running
            .get_or_init(|| Box::new(start()))
            .downcast_ref()
    }
}

impl PartialEq for InlineFilter {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
            || (&self.name, &self.definition) == (&other.name, &other.definition)
    }
}

/// A filter's type and options.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum FilterSpec {
    /// Allows only clients in these networks.
    Allow { networks: Networks },
    /// Denies clients in these networks.
    Deny { networks: Networks },
    /// Asks for a password from an htpasswd file.
    BasicAuth {
        /// The path of the htpasswd file.
        #[serde(rename = "file")]
        users: Htpasswd,
    },
    /// Asks another service whether to let the request in.
    ForwardAuth {
        /// The URL of the authentication service.
        #[serde(deserialize_with = "http_url")]
        #[schemars(with = "String")]
        url: Uri,
        /// The headers to copy from the service's response to the request.
        #[serde(default, deserialize_with = "header_names")]
        #[schemars(with = "Vec<String>")]
        copy_headers: Vec<HeaderName>,
        /// How long to wait for the service.
        #[serde(default = "seconds::<5>", deserialize_with = "timeout")]
        #[schemars(with = "DurationValue")]
        timeout: Duration,
    },
    /// Limits the requests of each client address.
    RateLimit {
        /// The number of requests allowed in each period.
        requests: NonZeroU32,
        /// The length of the period.
        #[serde(default = "seconds::<1>", deserialize_with = "timeout")]
        #[schemars(with = "DurationValue")]
        per: Duration,
        /// The number of requests allowed at once. The default is `requests`.
        burst: Option<NonZeroU32>,
    },
    /// Sets headers, or with an empty value removes them.
    Headers {
        /// The changes to the request's headers.
        #[serde(default)]
        request: HeaderEdits,
        /// The changes to the response's headers.
        #[serde(default)]
        response: HeaderEdits,
    },
    /// Lets pages from these origins call the route.
    Cors {
        /// The allowed origins, or `*` for all.
        origins: Vec<String>,
        /// Whether requests may carry credentials, such as cookies.
        #[serde(default)]
        credentials: bool,
        /// The response headers that pages may read.
        #[serde(default, deserialize_with = "header_names")]
        #[schemars(with = "Vec<String>")]
        expose: Vec<HeaderName>,
        /// How long a browser may cache a preflight's response.
        #[serde(default = "seconds::<600>", deserialize_with = "duration")]
        #[schemars(with = "DurationValue")]
        max_age: Duration,
    },
    /// Redirects requests that match a regular expression.
    Redirect {
        from: Pattern,
        to: String,
        #[serde(default = "found", deserialize_with = "redirect_code")]
        #[schemars(with = "u16", range(min = 300, max = 399))]
        code: StatusCode,
    },
    /// Rewrites paths that match a regular expression.
    Rewrite { from: Pattern, to: String },
    /// Compresses responses.
    Compress {},
    /// Keeps a client with its instance by a cookie.
    Sticky { cookie: String },
    /// Copies requests to another pool.
    Mirror {
        pool: String,
        percent: Option<Percent>,
    },
    /// Changes the request's path.
    #[serde(skip)]
    EditPath(PathEdit),
    /// Allows or denies by the peer's address and every address in `X-Forwarded-For`.
    #[serde(skip)]
    EveryHop { networks: Networks, allow: bool },
    /// Allows the clients whose address, as `key` finds it, is in one of the networks.
    #[serde(skip)]
    AllowBy {
        key: ClientKey,
        networks: Networks,
        refusal: StatusCode,
    },
    /// Allows requests for these hosts. The host is taken from the first header in `claims` that
    /// the request has, or else from `Host`.
    #[serde(skip)]
    AllowHosts {
        hosts: Vec<String>,
        claims: Vec<HeaderName>,
        refusal: StatusCode,
    },
    /// Basic authentication, with Traefik's options.
    #[serde(skip)]
    Login(Login),
    /// Forward authentication, with Traefik's options.
    #[serde(skip)]
    AuthService(Box<AuthService>),
    /// A rate limit, with Traefik's options.
    #[serde(skip)]
    Rate(Rate),
    /// Limits the requests in flight for each value of `key`.
    #[serde(skip)]
    InFlight { key: ClientKey, limit: u64 },
    /// Limits the size of the request's body, in bytes.
    #[serde(skip)]
    BodyLimit(u64),
    /// Redirects by a regular expression over the whole URL.
    #[serde(skip)]
    RedirectUrl(UrlRedirect),
    /// CORS, with Traefik's options.
    #[serde(skip)]
    CorsLists(CorsLists),
    /// Edits the response's headers if the request came by HTTPS.
    #[serde(skip)]
    HttpsHeaders(HeaderEdits),
    /// A sticky cookie, with `attributes` appended unchanged to its value.
    #[serde(skip)]
    StickyWith { cookie: String, attributes: String },
}

impl FilterSpec {
    /// The filter's `type` in the config file, or a similar word for a filter that only tags
    /// define.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Allow { .. } | Self::AllowBy { .. } | Self::EveryHop { allow: true, .. } => {
                "allow"
            }
            Self::Deny { .. } | Self::EveryHop { .. } => "deny",
            Self::AllowHosts { .. } => "allow_hosts",
            Self::BasicAuth { .. } | Self::Login(_) => "basic_auth",
            Self::ForwardAuth { .. } | Self::AuthService(_) => "forward_auth",
            Self::RateLimit { .. } | Self::Rate(_) => "rate_limit",
            Self::InFlight { .. } => "in_flight_limit",
            Self::BodyLimit(_) => "body_limit",
            Self::Headers { .. } | Self::HttpsHeaders(_) => "headers",
            Self::Cors { .. } | Self::CorsLists(_) => "cors",
            Self::Redirect { .. } | Self::RedirectUrl(_) => "redirect",
            Self::Rewrite { .. } | Self::EditPath(_) => "rewrite",
            Self::Compress {} => "compress",
            Self::Sticky { .. } | Self::StickyWith { .. } => "sticky",
            Self::Mirror { .. } => "mirror",
        }
    }

    pub(crate) fn is_guard(&self) -> bool {
        !self.needs_request()
            || matches!(
                self,
                Self::BasicAuth { .. }
                    | Self::ForwardAuth { .. }
                    | Self::AllowBy { .. }
                    | Self::AllowHosts { .. }
                    | Self::Login(_)
                    | Self::AuthService(_)
                    | Self::Rate(_)
                    | Self::InFlight { .. }
            )
    }

    /// Whether the filter needs an HTTP request. The others need only the client's address, so they
    /// work on TCP routes too.
    pub(crate) fn needs_request(&self) -> bool {
        !matches!(
            self,
            Self::Allow { .. }
                | Self::Deny { .. }
                | Self::RateLimit { .. }
                | Self::EveryHop { .. }
                | Self::AllowBy {
                    key: ClientKey::Peer | ClientKey::Address,
                    ..
                }
                | Self::InFlight {
                    key: ClientKey::Peer | ClientKey::Address,
                    ..
                }
                | Self::Rate(Rate {
                    key: ClientKey::Peer | ClientKey::Address,
                    ..
                })
        )
    }

    /// Checks the constraints that the types do not express.
    pub(crate) fn validate(&self, colors: &crate::Colors) -> Result<(), String> {
        match self {
            Self::Cors {
                origins,
                credentials: true,
                ..
            } if origins.iter().any(|o| o.trim() == "*") => Err(
                "with credentials, name the origins: `*` would let any site act for your users"
                    .into(),
            ),
            Self::Rewrite { to, .. } if !to.starts_with('/') => {
                Err("`to` must start with /".into())
            }
            Self::Sticky { cookie } | Self::StickyWith { cookie, .. }
                if cookie.parse::<HeaderName>().is_err() =>
            {
                Err(format!("{cookie:?} cannot name a cookie"))
            }
            Self::Mirror { pool, .. } => colors.pool_or_role(pool).map(drop),
            _ => Ok(()),
        }
    }
}

fn seconds<const N: u64>() -> Duration {
    Duration::from_secs(N)
}

fn found() -> StatusCode {
    StatusCode::FOUND
}

fn redirect_code<'de, D: Deserializer<'de>>(from: D) -> Result<StatusCode, D::Error> {
    StatusCode::from_u16(u16::deserialize(from)?)
        .ok()
        .filter(StatusCode::is_redirection)
        .ok_or_else(|| D::Error::custom("the code must be from 300 to 399"))
}

fn http_url<'de, D: Deserializer<'de>>(from: D) -> Result<Uri, D::Error> {
    match String::deserialize(from)?.trim().parse::<Uri>() {
        Ok(url) if matches!(url.scheme_str(), Some("http" | "https")) => Ok(url),
        _ => Err(D::Error::custom(
            "the URL must start with http:// or https://",
        )),
    }
}
