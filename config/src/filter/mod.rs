//! The `[filter.NAME]` tables, and how a route refers to them.

mod header_edits;
mod htpasswd;
mod options;
mod path;
mod pattern;
mod users_file;

use std::any::Any;
use std::num::NonZeroU32;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::{HeaderName, StatusCode, Uri};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};

pub use header_edits::HeaderEdits;
pub(crate) use header_edits::header_name;
use header_edits::header_names;
pub use htpasswd::Htpasswd;
pub use options::{AuthService, ClientKey, CorsLists, Login, Rate, UrlRedirect};
pub use path::PathEdit;
pub use pattern::Pattern;
pub(crate) use pattern::{MIN_PATTERN_SIZE, SizedPattern};
pub use users_file::{FileVersion, UsersFile, UsersFiles};

use crate::file::values::{Span, duration, timeout};
use crate::{Networks, Percent};

/// One filter on a route.
#[derive(Debug, Clone, PartialEq)]
pub enum FilterRef {
    Allow(Networks),
    Deny(Networks),
    Named { name: Arc<str>, is_guard: bool },
    Inline(Arc<InlineFilter>),
}

impl FilterRef {
    /// A guard keeps someone out, so it holds for the whole route, whichever instance declares it.
    pub fn is_guard(&self) -> bool {
        match self {
            Self::Allow(_) | Self::Deny(_) => true,
            Self::Named { is_guard, .. } => *is_guard,
            Self::Inline(filter) => filter.spec.is_guard(),
        }
    }

    pub(crate) fn inline(name: &str, spec: FilterSpec) -> Self {
        Self::Inline(Arc::new(InlineFilter {
            name: name.to_owned(),
            spec,
            running: OnceLock::new(),
        }))
    }
}

/// A filter that a tag defines.
#[derive(Debug)]
pub struct InlineFilter {
    pub name: String,
    pub spec: FilterSpec,
    running: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl InlineFilter {
    /// Keeps the running filter with its route, so that no swap of tables can part the two.
    pub fn running<T: Any + Send + Sync>(&self, start: impl FnOnce() -> T) -> Option<&T> {
        self.running
            .get_or_init(|| Box::new(start()))
            .downcast_ref()
    }
}

impl PartialEq for InlineFilter {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || (&self.name, &self.spec) == (&other.name, &other.spec)
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum FilterSpec {
    /// Lets in only these networks.
    Allow { networks: Networks },
    /// Keeps these networks out.
    Deny { networks: Networks },
    /// Asks for a password from an htpasswd file.
    BasicAuth {
        #[serde(rename = "file")]
        users: Htpasswd,
    },
    /// Asks another service whether to let the request in.
    ForwardAuth {
        #[serde(deserialize_with = "http_url")]
        #[schemars(with = "String")]
        url: Uri,
        /// From the verdict to the instance.
        #[serde(default, deserialize_with = "header_names")]
        #[schemars(with = "Vec<String>")]
        copy_headers: Vec<HeaderName>,
        #[serde(default = "seconds::<5>", deserialize_with = "timeout")]
        #[schemars(with = "Span")]
        timeout: Duration,
    },
    /// Limits the requests of each client address.
    RateLimit {
        requests: NonZeroU32,
        #[serde(default = "seconds::<1>", deserialize_with = "timeout")]
        #[schemars(with = "Span")]
        per: Duration,
        burst: Option<NonZeroU32>,
    },
    /// Sets headers, or with an empty value removes them.
    Headers {
        #[serde(default)]
        request: HeaderEdits,
        #[serde(default)]
        response: HeaderEdits,
    },
    /// Lets pages from these origins call the route.
    Cors {
        origins: Vec<String>,
        #[serde(default)]
        credentials: bool,
        #[serde(default, deserialize_with = "header_names")]
        #[schemars(with = "Vec<String>")]
        expose: Vec<HeaderName>,
        #[serde(default = "seconds::<600>", deserialize_with = "duration")]
        #[schemars(with = "Span")]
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
    #[serde(skip)]
    EditPath(PathEdit),
    /// Judges the peer and every address in `X-Forwarded-For`.
    #[serde(skip)]
    EveryHop { networks: Networks, allow: bool },
    /// Lets in those whose address, read by `key`, is in one of the networks.
    #[serde(skip)]
    AllowBy {
        key: ClientKey,
        networks: Networks,
        refusal: StatusCode,
    },
    /// Lets in requests for these hosts, as the first of `claims` that is sent, or `Host`, has them.
    #[serde(skip)]
    AllowHosts {
        hosts: Vec<String>,
        claims: Vec<HeaderName>,
        refusal: StatusCode,
    },
    #[serde(skip)]
    Login(Login),
    #[serde(skip)]
    AuthService(Box<AuthService>),
    #[serde(skip)]
    Rate(Rate),
    #[serde(skip)]
    InFlight { key: ClientKey, limit: u64 },
    /// In bytes, of the request.
    #[serde(skip)]
    BodyLimit(u64),
    #[serde(skip)]
    RedirectUrl(UrlRedirect),
    #[serde(skip)]
    CorsLists(CorsLists),
    /// Edits responses to those who came by HTTPS.
    #[serde(skip)]
    HttpsHeaders(HeaderEdits),
    /// `attributes` follow the cookie's value as they are.
    #[serde(skip)]
    StickyWith { cookie: String, attributes: String },
}

impl FilterSpec {
    /// Its `type` in the config file, or a word like one.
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

    /// The others judge a client by its address, so they serve TCP routes too.
    pub(crate) fn needs_request(&self) -> bool {
        !matches!(
            self,
            Self::Allow { .. }
                | Self::Deny { .. }
                | Self::RateLimit { .. }
                | Self::EveryHop { .. }
                | Self::AllowBy {
                    key: ClientKey::Peer,
                    ..
                }
        )
    }

    /// Checks what the types do not express.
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
            Self::Sticky { cookie } if cookie.parse::<HeaderName>().is_err() => {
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
    (String::deserialize(from)?.trim().parse::<Uri>().ok())
        .filter(|url| matches!(url.scheme_str(), Some("http" | "https")))
        .ok_or_else(|| D::Error::custom("the URL must start with http:// or https://"))
}
