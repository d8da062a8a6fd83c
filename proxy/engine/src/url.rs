//! Operations on a request's URL: normalizing the host for routing, rewriting the path for an
//! instance, and building the target of a route's redirect.

use std::borrow::Cow;

use tagway_config::{Forwarding, strip_path_prefix};
use tagway_wire::{RequestHead, name};

/// The host in lower case, with no port and no trailing dot.
pub fn normalize_host(authority: &str) -> Cow<'_, str> {
    let host = match authority.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => host,
        _ => authority,
    };
    let host = host.trim_end_matches('.');
    if host.bytes().any(|byte| byte.is_ascii_uppercase()) {
        Cow::Owned(host.to_ascii_lowercase())
    } else {
        Cow::Borrowed(host)
    }
}

/// Applies the picked instance's `strip=`, `prepend=` and `host=`.
pub fn apply_forwarding(request: &mut RequestHead, forwarding: &Forwarding) {
    let Forwarding { strip, prepend, .. } = forwarding;
    if !strip.is_empty() && strip_path_prefix(request.path(), strip).is_some() {
        request.headers.set("X-Forwarded-Prefix", strip);
    }
    if !strip.is_empty() || !prepend.is_empty() {
        request.set_path(&rewritten_path(request, forwarding));
    }
    if let Some(host) = &forwarding.host {
        request.headers.set(name::HOST, host);
    }
}

/// The path after `strip=` and `prepend=`.
fn rewritten_path(request: &RequestHead, forwarding: &Forwarding) -> String {
    let rest = strip_path_prefix(request.path(), &forwarding.strip).unwrap_or(request.path());
    let path = format!("{}{rest}", forwarding.prepend);
    if path.is_empty() && !forwarding.keeps_empty_path {
        return "/".into();
    }
    path
}

/// Builds a redirect's `Location` by filling in `$host` and `$path`. The request's query follows
/// the path, unless the template has its own.
pub fn location(template: &str, request: &RequestHead, forwarding: &Forwarding) -> String {
    let mut path = rewritten_path(request, forwarding);
    if !template.contains('?') {
        path = request.with_query(&path);
    }
    let host = normalize_host(request.host());
    let pieces = template
        .split("$path")
        .map(|piece| piece.replace("$host", &host));
    pieces.collect::<Vec<_>>().join(&path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_ignore_case_port_and_a_trailing_dot() {
        for (authority, host) in [
            ("A.com.:80", "a.com"),
            ("[::1]:80", "[::1]"),
            ("[::1]", "[::1]"),
        ] {
            assert_eq!(normalize_host(authority), host);
        }
    }
}
