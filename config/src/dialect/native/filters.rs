//! Translates a route's filters to native route options and `[filter.NAME]` tables.
//!
//! The output is shown to operators, so any value that may be a secret becomes a placeholder.

use std::fmt;

use http::{HeaderName, Uri};
use toml::{Table, Value};

use super::closest::closest;
use super::{RouteTranslation, Term};
use crate::filter::errors::format_status_range;
use crate::text::format_duration;
use crate::{
    ErrorsFilter, FilterDefinition, FilterRef, FilterSpec, HeaderEdits, PathEdit, RouteSpec,
    UrlRedirect,
};

pub(super) const PLACEHOLDER: &str = "FILL-IN";
/// Headers whose values are browser policies, and so are safe to show. Any other header's value may
/// be a secret.
const PUBLIC_HEADERS: [&str; 8] = [
    "cache-control",
    "content-security-policy",
    "permissions-policy",
    "referrer-policy",
    "strict-transport-security",
    "x-content-type-options",
    "x-frame-options",
    "x-xss-protection",
];

/// The `[filter.NAME]` tables that a service's translated tags refer to.
#[derive(Clone)]
pub(super) struct FilterTables {
    service: String,
    tables: Vec<FilterTable>,
}

/// A `[filter.NAME]` table.
#[derive(Clone)]
struct FilterTable {
    name: String,
    /// The filter that the table stands for.
    definition: FilterDefinition,
    /// The table's body, in TOML.
    keys: String,
}

impl FilterTables {
    pub fn new(service: &str) -> Self {
        Self {
            service: service.to_owned(),
            tables: Vec::new(),
        }
    }

    /// Returns the name of the table for `definition`, and adds the table if it is new. All services
    /// share the config file, so the name starts with the service's.
    fn name(&mut self, given: &str, definition: FilterDefinition, keys: String) -> String {
        if let Some(table) = self
            .tables
            .iter()
            .find(|table| table.definition == definition)
        {
            return table.name.clone();
        }
        let words = format!("{} {given}", self.service).to_ascii_lowercase();
        let words = words.split(|c: char| !c.is_ascii_alphanumeric());
        let mut stem = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
        stem.truncate(100);
        let mut name = stem.clone();
        let mut number = 1;
        while self.tables.iter().any(|table| table.name == name) {
            number += 1;
            name = format!("{stem}-{number}");
        }
        self.tables.push(FilterTable {
            name: name.clone(),
            definition,
            keys,
        });
        name
    }
}

impl fmt::Display for FilterTables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for table in &self.tables {
            write!(f, "[filter.{}]\n{}", table.name, table.keys)?;
        }
        Ok(())
    }
}

impl RouteTranslation {
    /// Returns the route options for the route's filters, in the order in which the filters run.
    pub(super) fn filter_options(
        &mut self,
        route: &RouteSpec,
        term: &Term,
    ) -> Result<Vec<String>, String> {
        let mut strip = route.forwarding.strip.clone();
        let mut prepend = route.forwarding.prepend.clone();
        let mut options = Vec::new();
        let mut rewritten = false;
        for filter in &route.filters {
            let inline = match filter {
                FilterRef::Inline(inline) => inline,
                FilterRef::Allow(networks) => {
                    options.push(format!("allow={networks}"));
                    continue;
                }
                FilterRef::Deny(networks) => {
                    options.push(format!("deny={networks}"));
                    continue;
                }
                FilterRef::Named { name, .. } => {
                    options.push(format!("use={name}"));
                    continue;
                }
            };
            let spec: &FilterSpec = match inline.definition() {
                FilterDefinition::Spec(spec) => spec,
                definition @ FilterDefinition::Errors(errors) => {
                    let keys = errors_keys(errors);
                    let name = self.tables.name(&inline.name, definition.clone(), keys);
                    options.push(format!("use={name}"));
                    continue;
                }
            };
            let closest = closest(spec);
            self.caveats
                .extend(closest.iter().map(|(_, caveat)| caveat.to_string()));
            match closest.as_ref().map_or(spec, |(spec, _)| spec) {
                FilterSpec::Allow { networks } => options.push(format!("allow={networks}")),
                FilterSpec::Deny { networks } => options.push(format!("deny={networks}")),
                FilterSpec::RedirectUrl(redirect) => {
                    options.extend(self.https_redirect(redirect, term)?)
                }
                FilterSpec::EditPath(
                    PathEdit::StripPrefix(prefixes) | PathEdit::StripPrefixToEmpty(prefixes),
                ) if strip.is_empty() && prepend.is_empty() && !rewritten => {
                    strip = self.prefix_to_strip(prefixes, term)?;
                }
                FilterSpec::EditPath(PathEdit::Prepend(prefix)) if !rewritten => {
                    prepend.insert_str(0, prefix.trim_end_matches('/'));
                }
                spec => {
                    rewritten |= matches!(spec, FilterSpec::EditPath(_));
                    let keys = self.keys(spec)?;
                    options.push(format!(
                        "use={}",
                        self.tables.name(&inline.name, spec.clone().into(), keys)
                    ));
                }
            }
        }
        let edits = [("strip", strip), ("prepend", prepend)].into_iter();
        let edits = edits.filter(|(_, prefix)| !prefix.is_empty());
        options.extend(edits.map(|(option, prefix)| format!("{option}={prefix}")));
        Ok(options)
    }

    /// Translates a redirect that matches on the whole URL. Only the redirect to HTTPS has a native
    /// form, and a term that is HTTPS already needs no option.
    fn https_redirect(
        &mut self,
        redirect: &UrlRedirect,
        term: &Term,
    ) -> Result<Option<String>, String> {
        match (redirect.to.as_str(), term.https) {
            ("https://${1}${2}", Some(true)) if redirect.public_origin => Ok(None),
            ("https://${1}${2}", Some(false)) if redirect.public_origin => {
                let text = "redirect= has one code for all methods, and redirects even what a proxy in front took by HTTPS";
                self.caveats.push(text.into());
                let code = redirect.code_for_others.as_u16();
                Ok(Some(format!("redirect={code},https://$host$path")))
            }
            _ => Err(
                "a native redirect does not go by the whole URL (for HTTPS, see the [tls] table)"
                    .into(),
            ),
        }
    }

    /// Picks the one prefix that applies to the term's path, since `strip=` takes no list.
    fn prefix_to_strip(&mut self, prefixes: &[String], term: &Term) -> Result<String, String> {
        let path = term.path.as_deref().unwrap_or_default();
        let fits = |prefix: &&String| path.starts_with(*prefix) || prefix.starts_with(path);
        let mut fitting = prefixes.iter().filter(fits);
        let Some(first) = fitting.next() else {
            return Ok(String::new());
        };
        if !path.starts_with(first) && fitting.next().is_some() {
            return Err("strip= takes only one prefix".into());
        }
        let prefix = first.trim_end_matches('/');
        if crate::strip_path_prefix(path, prefix).is_none() {
            self.caveats
                .push(format!("strip={prefix} cuts only whole segments"));
        }
        Ok(prefix.to_owned())
    }

    /// Writes the body of the `[filter.NAME]` table for `spec`, in TOML.
    fn keys(&mut self, spec: &FilterSpec) -> Result<String, String> {
        let names =
            |names: &[HeaderName]| Vec::from_iter(names.iter().map(HeaderName::as_str)).into();
        let keys: Vec<(_, Value)> = match spec {
            FilterSpec::BasicAuth { .. } => {
                vec![("file", format!("{PLACEHOLDER}.htpasswd").into())]
            }
            FilterSpec::ForwardAuth {
                url,
                copy_headers,
                timeout,
            } => {
                vec![
                    ("url", without_secrets(url).into()),
                    ("copy_headers", names(copy_headers)),
                    ("timeout", format_duration(*timeout).into()),
                ]
            }
            FilterSpec::RateLimit {
                requests,
                per,
                burst,
            } => {
                let mut keys = vec![
                    ("requests", requests.get().into()),
                    ("per", format_duration(*per).into()),
                ];
                keys.extend(burst.map(|burst| ("burst", burst.get().into())));
                keys
            }
            FilterSpec::Headers { request, response } => {
                let mut keys = Vec::new();
                for (side, edits) in [("request", request), ("response", response)] {
                    if !edits.0.is_empty() {
                        keys.push((side, headers(edits)));
                    }
                }
                keys
            }
            FilterSpec::Cors {
                origins,
                credentials,
                expose,
                max_age,
            } => {
                vec![
                    ("origins", origins.clone().into()),
                    ("credentials", (*credentials).into()),
                    ("expose", names(expose)),
                    ("max_age", format_duration(*max_age).into()),
                ]
            }
            FilterSpec::EditPath(PathEdit::Replace(from, to)) if to.starts_with('/') => {
                let text = "a rewrite filter replaces the whole path, and sends no X-Replaced-Path";
                self.caveats.push(text.into());
                vec![("from", from.0.as_str().into()), ("to", to.as_str().into())]
            }
            FilterSpec::EditPath(_) => {
                return Err(
                    "strip=, prepend= and a rewrite filter cannot change the path in this way"
                        .into(),
                );
            }
            FilterSpec::Compress {} => Vec::new(),
            FilterSpec::Sticky { cookie } => vec![("cookie", cookie.as_str().into())],
            _ => return Err("no [filter] table does what one of its middlewares does".into()),
        };
        Ok(table_body(spec.kind(), keys))
    }
}

fn table_body(kind: &str, keys: Vec<(&str, Value)>) -> String {
    let keys = [("type", Value::from(kind))].into_iter().chain(keys);
    keys.map(|(key, value)| format!("{key} = {value}\n"))
        .collect()
}

/// Writes the body of an `errors` table.
fn errors_keys(errors: &ErrorsFilter) -> String {
    let status = Vec::from_iter(errors.status.iter().map(format_status_range));
    let mut keys = vec![
        ("status", Value::from(status)),
        ("service", errors.service.as_str().into()),
        ("path", errors.path.as_str().into()),
    ];
    if !errors.status_rewrites.is_empty() {
        let rewrites = errors.status_rewrites.iter();
        let rewrites = rewrites.map(|(range, to)| {
            (
                format_status_range(range),
                Value::Integer(to.as_u16().into()),
            )
        });
        keys.push(("status_rewrites", Table::from_iter(rewrites).into()));
    }
    table_body("errors", keys)
}

/// Formats `url` with a placeholder for its user and password, and another for its query.
fn without_secrets(url: &Uri) -> String {
    let scheme = url.scheme_str().unwrap_or_default();
    let authority = url.authority().map_or("", |authority| authority.as_str());
    let host = match authority.rsplit_once('@') {
        Some((_, host)) => format!("{PLACEHOLDER}@{host}"),
        None => authority.to_owned(),
    };
    let query = match url.query() {
        Some(_) => format!("?{PLACEHOLDER}"),
        None => String::new(),
    };
    format!("{scheme}://{host}{}{query}", url.path())
}

/// Converts header edits to a TOML table, with a placeholder for each value that may be a secret.
fn headers(edits: &HeaderEdits) -> Value {
    let shown = edits.0.iter().map(|(name, value)| {
        let text = match value.as_ref().map(|value| value.to_str()) {
            None => "",
            Some(Ok(text)) if PUBLIC_HEADERS.contains(&name.as_str()) => text,
            Some(_) => PLACEHOLDER,
        };
        (name.to_string(), Value::from(text))
    });
    Table::from_iter(shown).into()
}
