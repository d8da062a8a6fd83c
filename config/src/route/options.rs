//! Parses a route's options, such as `strip=` and `allow=`.
//!
//! Route tags and `[[route]]` tables share these options and this code, so both accept the same
//! values and give the same errors.

use http::uri::Authority;
use http::{HeaderValue, StatusCode};

use super::matcher::parse_path_prefix;
use super::{Action, Condition, RouteSpec};
use crate::text::{closest, parse_duration, split_list, unknown_name_error};
use crate::{FilterRef, Networks, Vocabulary, check_name};

pub(crate) const OPTIONS: [&str; 22] = [
    "strip",
    "prepend",
    "pool",
    "dc",
    "listener",
    "host",
    "proto",
    "tls-verify",
    "proxy-protocol",
    "end-tls",
    "connect",
    "tls-options",
    "cert-resolver",
    "timeout",
    "if-header",
    "if-cookie",
    "if-method",
    "allow",
    "deny",
    "redirect",
    "respond",
    "use",
];

pub(crate) fn is_option(name: &str) -> bool {
    OPTIONS.contains(&name)
}

/// Whether the option `name` is a guard, or looks like a misspelled or foreign one. `connect` counts
/// as one, since a route without it would be served in plain text.
pub(crate) fn looks_like_guard(name: &str) -> bool {
    let hints = ["allow", "deny", "auth", "whitelist", "blacklist"];
    hints.iter().any(|hint| name.contains(hint))
        || closest(name, &["allow", "deny", "use", "tls-options", "connect"]).is_some()
}

impl RouteSpec {
    /// Applies one option. `name` is in its canonical spelling.
    pub(crate) fn set(
        &mut self,
        name: &str,
        value: &str,
        known: &Vocabulary,
    ) -> Result<(), String> {
        let value = value.trim();
        if is_option(name) && split_list(value).next().is_none() {
            return Err(format!("{name}= needs a value"));
        }
        let conditions = &mut self.matcher.conditions;
        match name {
            "strip" => self.forwarding.strip = parse_path_prefix(value)?,
            "prepend" => self.forwarding.prepend = parse_path_prefix(value)?,
            "host" => self.forwarding.host = Some(host_header(value)?),
            "timeout" => self.forwarding.timeout = Some(timeout(value)?),
            "proto" => self.set_protocol(value)?,
            "tls-verify" => self.forwarding.trust_any_certificate = !boolean(name, value)?,
            "end-tls" => self.forwarding.ends_tls = boolean(name, value)?,
            // Of two values, the mesh wins.
            "connect" => self.forwarding.connect |= boolean(name, value)?,
            "tls-options" => self.require_tls(value, known)?,
            "cert-resolver" => self.set_resolver(value, known)?,
            "proxy-protocol" => self.forwarding.proxy_protocol = Some(value.parse()?),
            "pool" => self.pool = Some(known.colors.pool_or_role(value)?),
            "dc" => self.datacenter = Some(check_name(value).map(|()| value.to_owned())?),
            "listener" => {
                for listener in split_list(value) {
                    self.listeners.push(known.listener(listener)?);
                }
            }
            "allow" => self
                .filters
                .push(FilterRef::Allow(Networks::parse(split_list(value))?)),
            "deny" => self
                .filters
                .push(FilterRef::Deny(Networks::parse(split_list(value))?)),
            "use" => {
                for filter in split_list(value) {
                    self.filters.extend(known.expand_filter(filter)?);
                }
            }
            "if-header" => drop(conditions.insert(Condition::header(value)?)),
            "if-cookie" => drop(conditions.insert(Condition::cookie(value)?)),
            "if-method" => drop(conditions.insert(Condition::method(value)?)),
            "redirect" | "respond" if self.action != Action::Forward => {
                return Err("a route takes one redirect= or respond=".into());
            }
            "redirect" => self.action = redirect(value)?,
            "respond" => self.action = Action::Respond(status(value, 200..=599)?),
            _ => return Err(unknown_name_error("route option", name, &OPTIONS)),
        }
        Ok(())
    }
}

fn boolean(name: &str, value: &str) -> Result<bool, String> {
    value
        .to_ascii_lowercase()
        .parse()
        .map_err(|_| format!("{name}= must be true or false, not {value:?}"))
}

fn timeout(value: &str) -> Result<std::time::Duration, String> {
    let timeout = parse_duration(value)?;
    if timeout.is_zero() {
        return Err("timeout= must be above 0".into());
    }
    Ok(timeout)
}

fn host_header(value: &str) -> Result<HeaderValue, String> {
    if !value.contains('@')
        && let Ok(host) = value.parse::<Authority>()
        && let Ok(header) = HeaderValue::from_str(host.as_str())
    {
        return Ok(header);
    }
    Err(format!("host={value:?} is not a host name"))
}

fn status(text: &str, allowed: std::ops::RangeInclusive<u16>) -> Result<StatusCode, String> {
    let (low, high) = (allowed.start(), allowed.end());
    text.trim()
        .parse::<StatusCode>()
        .ok()
        .filter(|status| allowed.contains(&status.as_u16()))
        .ok_or_else(|| format!("{text:?} is not a status code from {low} to {high}"))
}

fn redirect(value: &str) -> Result<Action, String> {
    let (code, url) = value
        .split_once(',')
        .ok_or("write redirect=CODE,URL, as in redirect=301,https://example.com$path")?;
    // `$path` brings its own slash, and a location starting `//` would name a host.
    let url = url.trim().replace("/$path", "$path");
    let lower = url.to_ascii_lowercase();
    let absolute = ["http://", "https://", "/"]
        .iter()
        .any(|start| lower.starts_with(start));
    if !absolute || !url.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(format!(
            "{url:?} is not a URL starting with http://, https:// or /"
        ));
    }
    Ok(Action::Redirect(status(code, 300..=399)?, url))
}
