//! The `[filter.NAME]` tables, and how a route refers to them.

mod path;

use std::any::Any;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::{HeaderName, HeaderValue, StatusCode, Uri};
use regex::{Regex, RegexBuilder};
use serde::{Deserialize, Deserializer, de::Error};

pub use path::PathEdit;

use crate::file::values::{duration, timeout};
use crate::{Networks, Percent, Secret};

const MAX_PATTERN_SIZE: usize = 1 << 20;
/// What `htpasswd` writes with `-B`, `-m` and `-s`.
const PASSWORD_HASH: &str = r"^(\$2[abxy]\$(0[4-9]|[12][0-9]|3[01])\$[./0-9A-Za-z]{53}|\$apr1\$[!-#%-~]{0,8}\$[./0-9A-Za-z]{22}|\{SHA\}[+/0-9A-Za-z]{27}=)$";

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
        (self.running.get_or_init(|| Box::new(start()))).downcast_ref()
    }
}

impl PartialEq for InlineFilter {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || (&self.name, &self.spec) == (&other.name, &other.spec)
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum FilterSpec {
    Allow {
        networks: Networks,
    },
    Deny {
        networks: Networks,
    },
    BasicAuth {
        #[serde(rename = "file")]
        users: Htpasswd,
    },
    ForwardAuth {
        #[serde(deserialize_with = "http_url")]
        url: Uri,
        /// From the verdict to the instance.
        #[serde(default, deserialize_with = "header_names")]
        copy_headers: Vec<HeaderName>,
        #[serde(default = "seconds::<5>", deserialize_with = "timeout")]
        timeout: Duration,
    },
    RateLimit {
        requests: NonZeroU32,
        #[serde(default = "seconds::<1>", deserialize_with = "timeout")]
        per: Duration,
        burst: Option<NonZeroU32>,
    },
    Headers {
        #[serde(default)]
        request: HeaderEdits,
        #[serde(default)]
        response: HeaderEdits,
    },
    Cors {
        origins: Vec<String>,
        #[serde(default)]
        credentials: bool,
        #[serde(default, deserialize_with = "header_names")]
        expose: Vec<HeaderName>,
        #[serde(default = "seconds::<600>", deserialize_with = "duration")]
        max_age: Duration,
    },
    Redirect {
        from: Pattern,
        to: String,
        #[serde(default = "found", deserialize_with = "redirect_code")]
        code: StatusCode,
    },
    Rewrite {
        from: Pattern,
        to: String,
    },
    Compress {},
    Sticky {
        cookie: String,
    },
    Mirror {
        pool: String,
        percent: Option<Percent>,
    },
    #[serde(skip)]
    EditPath(PathEdit),
    /// Judges the peer and every address in `X-Forwarded-For`.
    #[serde(skip)]
    EveryHop {
        networks: Networks,
        allow: bool,
    },
}

impl FilterSpec {
    pub(crate) fn is_guard(&self) -> bool {
        use FilterSpec::{Allow, BasicAuth, Deny, ForwardAuth, RateLimit};
        matches!(
            self,
            Allow { .. }
                | Deny { .. }
                | BasicAuth { .. }
                | ForwardAuth { .. }
                | RateLimit { .. }
                | Self::EveryHop { .. }
        )
    }

    /// The others judge a client by its address, so they serve TCP routes too.
    pub(crate) fn needs_request(&self) -> bool {
        !matches!(
            self,
            Self::Allow { .. } | Self::Deny { .. } | Self::RateLimit { .. } | Self::EveryHop { .. }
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
    (StatusCode::from_u16(u16::deserialize(from)?).ok())
        .filter(StatusCode::is_redirection)
        .ok_or_else(|| D::Error::custom("the code must be from 300 to 399"))
}

fn http_url<'de, D: Deserializer<'de>>(from: D) -> Result<Uri, D::Error> {
    (String::deserialize(from)?.trim().parse::<Uri>().ok())
        .filter(|url| matches!(url.scheme_str(), Some("http" | "https")))
        .ok_or_else(|| D::Error::custom("the URL must start with http:// or https://"))
}

fn header_name(name: &str) -> Result<HeaderName, String> {
    match name.trim().parse::<HeaderName>() {
        Ok(name)
            if ["content-length", "transfer-encoding", "connection"].contains(&name.as_str()) =>
        {
            Err(format!(
                "{name} belongs to the connection, and cannot be changed"
            ))
        }
        parsed => parsed.map_err(|_| format!("{name:?} is not a header name")),
    }
}

fn header_names<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<HeaderName>, D::Error> {
    let names = Vec::<String>::deserialize(from)?;
    names
        .iter()
        .map(|name| header_name(name).map_err(D::Error::custom))
        .collect()
}

/// Headers to set, or with no value to remove.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct HeaderEdits(pub Vec<(HeaderName, Option<HeaderValue>)>);

impl<'de> Deserialize<'de> for HeaderEdits {
    /// Serde's own message quotes what it found, which may be a key for the instance.
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let table = BTreeMap::<String, String>::deserialize(from)
            .map_err(|_| D::Error::custom("write headers as { Name = \"value\" }"))?;
        Self::try_from(table).map_err(D::Error::custom)
    }
}

impl TryFrom<BTreeMap<String, String>> for HeaderEdits {
    type Error = String;

    fn try_from(table: BTreeMap<String, String>) -> Result<Self, String> {
        let edit = |(name, value): (&String, &String)| {
            let mut value = HeaderValue::from_str(value.trim())
                .map_err(|_| format!("the value of {name:?} cannot go in a header"))?;
            value.set_sensitive(true);
            Ok((
                header_name(name)?,
                Some(value).filter(|value| !value.is_empty()),
            ))
        };
        table.iter().map(edit).collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(pub Regex);

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

impl Eq for Pattern {}

impl Ord for Pattern {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.as_str().cmp(other.0.as_str())
    }
}

impl PartialOrd for Pattern {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Pattern {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.as_str().hash(hasher);
    }
}

impl TryFrom<String> for Pattern {
    type Error = regex::Error;

    fn try_from(text: String) -> Result<Self, regex::Error> {
        RegexBuilder::new(&text)
            .size_limit(MAX_PATTERN_SIZE)
            .build()
            .map(Self)
    }
}

/// The hash of each user's password.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "PathBuf")]
pub struct Htpasswd(pub BTreeMap<String, Secret>);

impl TryFrom<PathBuf> for Htpasswd {
    type Error = String;

    fn try_from(path: PathBuf) -> Result<Self, String> {
        let name = path.display();
        let text = std::fs::read_to_string(&path)
            .map_err(|cause| format!("cannot read {name}: {cause}"))?;
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
        let known = Regex::new(PASSWORD_HASH).expect("a valid pattern");
        let user = |(number, line): (usize, &str)| {
            // A third field is a comment.
            let mut fields = line.split(':').map(str::trim);
            (fields.next().zip(fields.next()))
            .filter(|(_, hash)| known.is_match(hash))
            .and_then(|(user, hash)| Some((user.to_owned(), Secret::new(hash)?)))
            .ok_or_else(|| {
                format!("{name}:{number} is not USER:HASH with bcrypt, $apr1$ or {{SHA}}; write it with `htpasswd -B`")
            })
        };
        let entries = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
        entries.map(user).collect::<Result<_, _>>().map(Self)
    }
}
