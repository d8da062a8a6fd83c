//! Reads the sticky cookie of a Traefik service.
//!
//! The cookie is not a middleware, but its fields are read in the same way and it becomes a filter
//! too.

use std::collections::BTreeMap;

use http::HeaderName;
use sha1::{Digest, Sha1};

use super::{FieldReader, MiddlewareContext};
use crate::{FilterSpec, TagBudget};

/// Builds the sticky filter. The keys of `tags` are the part after `loadbalancer.sticky.`, in lower
/// case.
pub fn sticky(service: &str, tags: &BTreeMap<String, String>) -> Result<FilterSpec, String> {
    // No field of a cookie is charged, so a throwaway budget will do.
    let budget = TagBudget::default();
    let context = MiddlewareContext::new(&budget, 0, None);
    let fields = &mut FieldReader::of("cookie", tags, &context);
    if !fields.flag_or("", true)? {
        return Err(fields.error("", "is off"));
    }
    let cookie = fields
        .text("name")
        .map_or_else(|| default_name(service), as_token);
    let mut attribute = |field| {
        let is_plain = |byte: u8| byte.is_ascii_graphic() && byte != b';';
        fields.parsed(field, "plain text with no `;`", |text| {
            text.bytes().all(is_plain).then_some(text)
        })
    };
    let mut attributes = format!("; Path={}", attribute("path")?.unwrap_or("/"));
    if let Some(domain) = attribute("domain")? {
        attributes += &format!("; Domain={}", domain.trim_start_matches('.'));
    }
    if let Some(age) = fields.number::<i64>("maxage")?.filter(|age| *age != 0) {
        attributes += &format!("; Max-Age={}", age.max(0));
    }
    attributes.extend(fields.flag("httponly")?.then_some("; HttpOnly"));
    attributes.extend(fields.flag("secure")?.then_some("; Secure"));
    let same_site = fields.text("samesite").unwrap_or_default();
    let mut modes = ["None", "Lax", "Strict"].into_iter();
    if let Some(mode) = modes.find(|mode| mode.eq_ignore_ascii_case(same_site)) {
        attributes += &format!("; SameSite={mode}");
    }
    match fields.take_rest().first() {
        Some(key) => Err(format!("{key} is not supported")),
        None => Ok(FilterSpec::StickyWith { cookie, attributes }),
    }
}

/// The cookie name that Traefik's Consul provider would give the service.
fn default_name(service: &str) -> String {
    let provider = if service.contains('@') {
        ""
    } else {
        "@consulcatalog"
    };
    let hash = Sha1::digest(format!("_TRAEFIK_BACKEND_{service}{provider}"));
    format!("_{:02x}{:02x}{:x}", hash[0], hash[1], hash[2] >> 4)
}

/// Replaces each character that a cookie's name cannot hold with `_`.
fn as_token(name: &str) -> String {
    let fits = |letter: char| letter.to_string().parse::<HeaderName>().is_ok();
    name.replace(|letter| !fits(letter), "_")
}
