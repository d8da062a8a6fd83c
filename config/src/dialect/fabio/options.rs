//! Parses the `NAME=VALUE` options of a Fabio tag or `route add` command.
//!
//! Parsing never fails. It records an error and goes on, because the caller must know whether a
//! refused route has a guard.

use std::collections::BTreeMap;

use crate::Weight;
use crate::route::looks_like_guard;
use crate::text::{canonical_name, parse_option, split_words};

const NAMES: [&str; 13] = [
    "strip",
    "prepend",
    "proto",
    "weight",
    "host",
    "tlsskipverify",
    "redirect",
    "allow",
    "deny",
    "auth",
    "pxyproto",
    "register",
    "grpcservername",
];

/// The options of one route, with the errors found in them.
#[derive(Debug, Clone, Default)]
pub(super) struct Options {
    /// The values by name. If a name is repeated, the last value wins.
    values: BTreeMap<String, String>,
    /// Whether any option is a guard, or looks like a misspelled one.
    pub guarded: bool,
    /// Why the route must be refused, if it must.
    pub error: Option<String>,
    /// A message for each option that has no effect.
    pub unsupported: Vec<String>,
}

impl Options {
    pub fn parse(text: &str) -> Self {
        let mut options = Self::default();
        let words = split_words(text).unwrap_or_else(|cause| {
            options.guarded = mentions_guard(text);
            options.error = Some(cause);
            Vec::new()
        });
        for word in &words {
            // A value is never shown, since it may be a password.
            let name = canonical_name(word.split(['=', ':']).next().unwrap_or_default());
            let value = word.split_once('=').map_or("", |(_, value)| value);
            let known = NAMES.contains(&name.as_str());
            let glued = word.split_once([',', ';']);
            options.guarded |= looks_like_guard(&name);
            if glued.is_some_and(|(_, rest)| mentions_guard(rest)) {
                options.guarded = true;
                options.error = Some("put a space between options, and no , or ;".into());
            } else if !known && looks_like_guard(&name) {
                options.error = Some(format!("the unknown option {name:?} may be a guard"));
            } else if name == "register" {
                let text = "register= has no effect: tagway takes no names for itself from routes";
                options.unsupported.push(text.into());
            } else if !known {
                options
                    .unsupported
                    .push(format!("the unknown option {name:?} has no effect"));
            }
            options.set(&name, value);
        }
        options
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.values.insert(name.to_owned(), value.to_owned());
    }

    /// Returns a guard's value even if it is empty, since an empty guard is an error.
    pub fn guard(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// Returns an option's value, unless that is empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.guard(name).filter(|value| !value.is_empty())
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.get(name)
            .is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }
}

/// Whether `text`, which cannot be split into options, seems to hold a guard.
pub(super) fn mentions_guard(text: &str) -> bool {
    text.split(|c: char| c.is_whitespace() || ",;\"'".contains(c))
        .filter_map(parse_option)
        .any(|(name, _)| looks_like_guard(&name))
}

/// Parses a fixed weight. Returns `None` for 0 or less, which Fabio reads as no fixed weight.
pub(super) fn fraction(text: &str) -> Result<Option<f64>, String> {
    match text.parse::<f64>() {
        Ok(weight) if weight.is_finite() => Ok((weight > 0.0).then_some(weight)),
        _ => Err("the weight is not a number: write it like 0.1".into()),
    }
}

/// The weight of a target that has no fixed one: an equal share of the remaining traffic.
pub(super) const EQUAL_SHARE: Weight = Weight::Relative(1);
