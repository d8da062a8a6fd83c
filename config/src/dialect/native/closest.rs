//! Finds the closest config-file filter for a filter that only other proxies' tags can define.
//!
//! The translation to native tags uses it, and shows the difference between the two as a caveat.

use std::num::NonZeroU32;
use std::time::Duration;

use http::header;

use crate::{ClientKey, CorsLists, FilterSpec};

/// Returns the closest filter, and a sentence on how it differs. Returns `None` if `spec` is native
/// already, or has nothing close.
pub(super) fn closest(spec: &FilterSpec) -> Option<(FilterSpec, &'static str)> {
    Some(match spec.clone() {
        FilterSpec::EveryHop { networks, allow } => (
            if allow {
                FilterSpec::Allow { networks }
            } else {
                FilterSpec::Deny { networks }
            },
            "allow= and deny= judge only the client, and not every address in X-Forwarded-For",
        ),
        FilterSpec::AllowBy { networks, .. } => (
            FilterSpec::Allow { networks },
            "allow= judges the nearest address that is not in trusted_proxies, and refuses with 403",
        ),
        FilterSpec::Login(login) => (
            FilterSpec::BasicAuth { users: login.users },
            "basic_auth reads its users from a file, and sends X-Forwarded-User in place of the password",
        ),
        FilterSpec::AuthService(service) if service.verifies_certificate => (
            FilterSpec::ForwardAuth {
                url: service.url,
                copy_headers: service.copy_headers,
                timeout: service.timeout,
            },
            "forward_auth asks by GET, with all the client's headers and its own path, and copies only the headers that it names",
        ),
        FilterSpec::Rate(rate) if !matches!(rate.key, ClientKey::Header(_) | ClientKey::Host) => (
            FilterSpec::RateLimit {
                requests: NonZeroU32::MIN,
                per: rate.interval,
                burst: Some(rate.burst),
            },
            "rate_limit counts by the client's address, and makes no request wait",
        ),
        FilterSpec::CorsLists(lists) if lists.origin_patterns.is_empty() => (
            cors(lists)?,
            "cors allows its origins any method and header",
        ),
        FilterSpec::HttpsHeaders(response) => (
            FilterSpec::Headers {
                request: Default::default(),
                response,
            },
            "a headers filter edits responses over plain HTTP too",
        ),
        FilterSpec::StickyWith { cookie, .. } => (
            FilterSpec::Sticky { cookie },
            "a sticky filter chooses its cookie's attributes itself",
        ),
        _ => return None,
    })
}

fn cors(lists: CorsLists) -> Option<FilterSpec> {
    let value = |wanted| {
        let mut headers = lists.on_preflight.iter().chain(&lists.on_response);
        let (_, value) = headers.find(|(name, _)| *name == wanted)?;
        value.to_str().ok()
    };
    let expose = value(header::ACCESS_CONTROL_EXPOSE_HEADERS).unwrap_or_default();
    let max_age = value(header::ACCESS_CONTROL_MAX_AGE).and_then(|age| age.parse().ok());
    let cors = FilterSpec::Cors {
        credentials: value(header::ACCESS_CONTROL_ALLOW_CREDENTIALS).is_some(),
        expose: expose
            .split(',')
            .filter_map(|name| name.trim().parse().ok())
            .collect(),
        max_age: Duration::from_secs(max_age.unwrap_or(0)),
        origins: lists.origins,
    };
    cors.validate(&Default::default()).ok().map(|()| cors)
}
