//! Translates a route's filters to native route options and `[filter.NAME]` tables.

use std::fmt;

use http::StatusCode;

use super::tables::TableBody;
use super::{RouteTranslation, Term};
use crate::{ClientKey, FilterDefinition, FilterRef, FilterSpec, PathEdit, RouteSpec, UrlRedirect};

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
        for (position, filter) in route.filters.iter().enumerate() {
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
            if let Some(required) = filter.required_tls() {
                options.push(format!("tls-options={}", required.name));
                continue;
            }
            // The options `strip=` and `prepend=` apply before any table's edit, and filters do not
            // see their effect.
            let may_be_option = !rewritten && !route.filters[position..].iter().any(sees_edits);
            let spec = inline.definition().spec();
            match spec {
                Some(FilterSpec::EveryHop { networks, allow }) => {
                    let text = "allow= and deny= judge only the client, and not every address in X-Forwarded-For";
                    self.caveats.push(text.into());
                    let option = if *allow { "allow" } else { "deny" };
                    options.push(format!("{option}={networks}"));
                }
                Some(FilterSpec::AllowBy {
                    key: ClientKey::Peer,
                    networks,
                    refusal,
                }) if *refusal == StatusCode::FORBIDDEN => {
                    let text = "allow= judges the nearest address that is not in trusted_proxies";
                    self.caveats.push(text.into());
                    options.push(format!("allow={networks}"));
                }
                Some(FilterSpec::RedirectUrl(redirect))
                    if redirect.new_scheme() == Some(("https", None))
                        && term.https.is_some()
                        && !rewritten =>
                {
                    options.extend(self.https_redirect(redirect, term));
                }
                Some(FilterSpec::EditPath(
                    PathEdit::StripPrefix(prefixes) | PathEdit::StripPrefixToEmpty(prefixes),
                )) if may_be_option
                    && strip.is_empty()
                    && prepend.is_empty()
                    && only_prefix(prefixes, term).is_some() =>
                {
                    strip = self.prefix_to_strip(prefixes, term);
                }
                Some(FilterSpec::EditPath(PathEdit::Prepend(prefix))) if may_be_option => {
                    prepend.insert_str(0, prefix.trim_end_matches('/'));
                }
                _ => {
                    rewritten |= matches!(spec, Some(FilterSpec::EditPath(_)));
                    let definition = inline.definition().clone();
                    let body = TableBody::of(&definition)?;
                    self.caveats.extend(body.caveats);
                    let name = self.tables.name(&inline.name, definition, body.text);
                    options.push(format!("use={name}"));
                }
            }
        }
        let edits = [("strip", strip), ("prepend", prepend)].into_iter();
        let edits = edits.filter(|(_, prefix)| !prefix.is_empty());
        options.extend(edits.map(|(option, prefix)| format!("{option}={prefix}")));
        Ok(options)
    }

    /// Translates the redirect to HTTPS. A term that is HTTPS already needs no option.
    fn https_redirect(&mut self, redirect: &UrlRedirect, term: &Term) -> Option<String> {
        if term.https == Some(true) {
            return None;
        }
        let text = "redirect= has one code for all methods, and redirects even what a proxy in front took by HTTPS";
        self.caveats.push(text.into());
        let code = redirect.code_for_others.as_u16();
        Some(format!("redirect={code},https://$host$path"))
    }

    /// The value of `strip=`, which cuts whole segments.
    fn prefix_to_strip(&mut self, prefixes: &[String], term: &Term) -> String {
        let path = term.path.as_deref().unwrap_or_default();
        let prefix = only_prefix(prefixes, term).unwrap_or_default();
        let prefix = prefix.trim_end_matches('/');
        if !prefix.is_empty() && crate::strip_path_prefix(path, prefix).is_none() {
            self.caveats
                .push(format!("strip={prefix} cuts only whole segments"));
        }
        prefix.to_owned()
    }
}

/// The one prefix that applies to the term's paths, which is empty if none does. Returns `None` if
/// several may apply, since `strip=` takes no list.
fn only_prefix<'p>(prefixes: &'p [String], term: &Term) -> Option<&'p str> {
    let path = term.path.as_deref().unwrap_or_default();
    let fits = |prefix: &&String| path.starts_with(*prefix) || prefix.starts_with(path);
    let mut fitting = prefixes.iter().filter(fits);
    let Some(first) = fitting.next() else {
        return Some("");
    };
    (path.starts_with(first) || fitting.next().is_none()).then_some(first.as_str())
}

/// Whether a filter looks at the path as the filters before it have edited it.
fn sees_edits(filter: &FilterRef) -> bool {
    let FilterRef::Inline(inline) = filter else {
        return false;
    };
    matches!(inline.definition(), FilterDefinition::ForwardAuth(_))
        || matches!(
            inline.spec,
            FilterSpec::AuthService(_) | FilterSpec::RedirectUrl(_)
        )
}
