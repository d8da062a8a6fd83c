//! The `NAME=VALUE` words that follow a source.

use std::collections::BTreeMap;

use crate::Weight;
use crate::route::looks_like_guard;
use crate::words::{as_option, canonical, split_words};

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

#[derive(Debug, Clone, Default)]
pub(super) struct Options {
    /// Of two with one name, the last counts.
    values: BTreeMap<String, String>,
    /// Whether anything in them is, or looks meant to be, a guard.
    pub guarded: bool,
    pub fault: Option<String>,
    pub unsupported: Vec<String>,
}

impl Options {
    pub fn parse(text: &str) -> Self {
        let mut options = Self::default();
        let words = split_words(text).unwrap_or_else(|cause| {
            options.guarded = mentions_guard(text);
            options.fault = Some(cause);
            Vec::new()
        });
        for word in &words {
            // A value is never shown, since it may be a password.
            let name = canonical(word.split(['=', ':']).next().unwrap_or_default());
            let value = word.split_once('=').map_or("", |(_, value)| value);
            let known = NAMES.contains(&name.as_str());
            let glued = word.split_once([',', ';']);
            options.guarded |= looks_like_guard(&name);
            if glued.is_some_and(|(_, rest)| mentions_guard(rest)) {
                options.guarded = true;
                options.fault = Some("put a space between options, and no , or ;".into());
            } else if !known && looks_like_guard(&name) {
                options.fault = Some(format!("the unknown option {name:?} may be a guard"));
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

    /// Even if it is empty, which for a guard is a fault.
    pub fn guard(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.guard(name).filter(|value| !value.is_empty())
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.get(name)
            .is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }
}

/// For text that cannot be split into options.
pub(super) fn mentions_guard(text: &str) -> bool {
    text.split(|c: char| c.is_whitespace() || ",;\"'".contains(c))
        .filter_map(as_option)
        .any(|(name, _)| looks_like_guard(&name))
}

/// `None` if the weight is not fixed, which is what 0 and less mean.
pub(super) fn fraction(text: &str) -> Result<Option<f64>, String> {
    match text.parse::<f64>() {
        Ok(weight) if weight.is_finite() => Ok((weight > 0.0).then_some(weight)),
        _ => Err("the weight is not a number: write it like 0.1".into()),
    }
}

pub(super) const NOT_FIXED: Weight = Weight::Relative(1);
