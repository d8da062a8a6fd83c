//! The tables of the filters that change a request's path, or redirect by its whole URL.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{FilterTable, texts};
use crate::file::values::List;
use crate::{FilterDefinition, FilterSpec, PathEdit, Pattern, UrlRedirect};

fn check_prefix(prefix: &str) -> Result<(), String> {
    if prefix.starts_with('/') {
        return Ok(());
    }
    Err(format!("the prefix {prefix:?} must start with /"))
}

/// Removes a prefix from the path, and sends it in `X-Forwarded-Prefix`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StripPrefix {
    /// The prefixes. The first that matches is removed.
    #[serde(default, deserialize_with = "texts")]
    #[schemars(with = "List<String>")]
    prefixes: Vec<String>,
    /// Regular expressions, in place of `prefixes`.
    #[serde(default)]
    patterns: List<Pattern>,
    /// Whether the next filter sees `/` if `prefixes` leaves nothing of the path.
    #[serde(default)]
    force_slash: bool,
}

impl FilterTable for StripPrefix {
    fn compile(self) -> Result<FilterDefinition, String> {
        if self.prefixes.is_empty() == self.patterns.0.is_empty() {
            return Err("strip_prefix needs either `prefixes` or `patterns`".into());
        }
        self.prefixes.iter().try_for_each(|it| check_prefix(it))?;
        let edit = if self.prefixes.is_empty() {
            PathEdit::StripPattern(self.patterns.0)
        } else if self.force_slash {
            PathEdit::StripPrefix(self.prefixes)
        } else {
            PathEdit::StripPrefixToEmpty(self.prefixes)
        };
        Ok(FilterSpec::EditPath(edit).into())
    }
}

/// Puts a prefix in front of the path.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AddPrefix {
    /// The prefix, such as `/v1`.
    prefix: String,
}

impl FilterTable for AddPrefix {
    fn compile(self) -> Result<FilterDefinition, String> {
        let prefix = self.prefix.trim();
        check_prefix(prefix)?;
        Ok(FilterSpec::EditPath(PathEdit::Prepend(prefix.into())).into())
    }
}

/// Replaces each match in the path, and sends the old path in `X-Replaced-Path`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReplacePath {
    /// A regular expression.
    from: Pattern,
    /// The replacement, in which `$1` or `${name}` stands for a group.
    to: String,
}

impl FilterTable for ReplacePath {
    fn compile(self) -> Result<FilterDefinition, String> {
        Ok(FilterSpec::EditPath(PathEdit::Replace(self.from, self.to)).into())
    }
}

/// Redirects to the same URL with another scheme, such as HTTPS.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RedirectScheme {
    /// The scheme. The default is `https`.
    scheme: Option<String>,
    /// The port. The default is the scheme's own.
    port: Option<u16>,
    /// Whether the status is 301 or 308, in place of 302 or 307.
    #[serde(default)]
    permanent: bool,
}

impl FilterTable for RedirectScheme {
    fn compile(self) -> Result<FilterDefinition, String> {
        let scheme = self.scheme.as_deref().unwrap_or("https");
        let redirect = UrlRedirect::for_scheme(scheme, self.port, self.permanent)
            .ok_or("`scheme` must be a scheme, like https")?;
        Ok(FilterSpec::RedirectUrl(redirect).into())
    }
}

/// Redirects if replacing each match in the whole URL changes it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RedirectUrl {
    /// A regular expression.
    from: Pattern,
    /// The replacement, in which `$1` or `${name}` stands for a group.
    to: String,
    /// Whether the status is 301 or 308, in place of 302 or 307.
    #[serde(default)]
    permanent: bool,
    /// Whether the URL has the scheme that a trusted proxy reports, and no default port.
    #[serde(default)]
    public_url: bool,
}

impl FilterTable for RedirectUrl {
    fn compile(self) -> Result<FilterDefinition, String> {
        let redirect = UrlRedirect {
            public_origin: self.public_url,
            ..UrlRedirect::replacing(self.from, self.to, self.permanent)
        };
        Ok(FilterSpec::RedirectUrl(redirect).into())
    }
}
