//! Filters: one small file each, behind [`Filter`]. A request's [`Chain`] runs them.

mod access;
mod allow_hosts;
mod basic_auth;
mod body_limit;
mod chain;
mod client_key;
mod compress;
mod context;
mod cors;
mod cors_lists;
mod edit_path;
mod forward_auth;
mod hashing;
mod in_flight;
mod inline;
mod mirror;
mod password;
mod rate_limit;
mod redirect_url;
mod replace;
mod rewrite;
mod set_headers;
mod sticky;

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tagway_config::{AuthService, ClientKey, Config, FilterRef, FilterSpec, Rate};
use tagway_wire::{Headers, ResponseHead};

pub(crate) use chain::Chain;
pub(crate) use context::ResponseContext;
use context::{FilterContext, FilterResult, ForwardContext, Next};
pub(crate) use mirror::Mirror;

use crate::reply::{ProxyError, Reply};

trait Filter: Send + Sync {
    /// Runs once, before the request is forwarded.
    fn on_request<'a>(&'a self, _: FilterContext<'a>) -> FilterResult<'a> {
        Ok(Next::Pass)
    }

    /// A guard's word on a TCP connection. One that needs a request lets nobody in.
    fn admits(&self, _client: IpAddr) -> bool {
        false
    }

    /// Such a filter waits for the redirect to HTTPS, or a password would travel in the clear.
    fn asks_for_credentials(&self) -> bool {
        false
    }

    /// Runs for each attempt, on the copy that goes to the instance.
    fn on_forward(&self, _: &mut ForwardContext<'_>) -> Result<(), ProxyError> {
        Ok(())
    }

    /// Removes a request's trailers that would undo what the filter does to its headers.
    fn on_request_trailers(&self, _: &mut Headers) {}

    /// Removes from an interim response, or a response's trailers, what the client must not see.
    fn hide_from_client(&self, _: &mut Headers) {}

    /// Runs on final responses, tagway's own included.
    fn on_response(&self, _: &ResponseContext<'_>, _: &mut ResponseHead) {}
}

/// The filters that are running.
#[derive(Clone, Default)]
pub struct Filters {
    /// The config's.
    named: HashMap<Arc<str>, (FilterSpec, Arc<dyn Filter>)>,
    inline: Arc<inline::Inline>,
    hashing: Arc<hashing::Hashing>,
}

impl Filters {
    /// Those that have not changed keep their state, such as a rate limit's counts.
    pub fn reconfigured(&self, config: &Config) -> Self {
        let filter = |(name, spec): (&String, &FilterSpec)| {
            let unchanged = self.named.get(name.as_str()).filter(|(old, _)| old == spec);
            let filter =
                unchanged.map_or_else(|| build(name, spec.clone()), |(_, old)| old.clone());
            (name.as_str().into(), (spec.clone(), filter))
        };
        Self {
            named: config.filters.iter().map(filter).collect(),
            inline: self.inline.clone(),
            hashing: self.hashing.clone(),
        }
    }

    /// Call while the last table is still in use, so that its filters' state carries over.
    pub fn start<'f>(&self, filters: impl IntoIterator<Item = &'f FilterRef>) {
        for filter in filters {
            if let FilterRef::Inline(inline) = filter {
                self.inline.get(inline);
            }
        }
    }

    /// `None` for a name that the config does not define.
    fn get(&self, wanted: &FilterRef) -> Option<Arc<dyn Filter>> {
        Some(match wanted {
            FilterRef::Allow(networks) => Arc::new(access::Access::Allow(networks.clone())),
            FilterRef::Deny(networks) => Arc::new(access::Access::Deny(networks.clone())),
            FilterRef::Inline(inline) => self.inline.get(inline)?.clone(),
            FilterRef::Named { name, .. } => self.named.get(name)?.1.clone(),
        })
    }
}

impl fmt::Debug for Filters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.named.keys()).finish()
    }
}

fn build(name: &str, spec: FilterSpec) -> Arc<dyn Filter> {
    match spec {
        FilterSpec::Allow { networks } => Arc::new(access::Access::Allow(networks)),
        FilterSpec::Deny { networks } => Arc::new(access::Access::Deny(networks)),
        FilterSpec::BasicAuth { users } => Arc::new(basic_auth::BasicAuth::for_realm(name, users)),
        FilterSpec::ForwardAuth {
            url,
            copy_headers,
            timeout,
        } => Arc::new(forward_auth::ForwardAuth::new(AuthService::new(
            url,
            timeout,
            copy_headers,
        ))),
        FilterSpec::RateLimit {
            requests,
            per,
            burst,
        } => {
            let rate = Rate {
                key: ClientKey::Address,
                interval: per / requests.get(),
                burst: burst.unwrap_or(requests),
                patience: Duration::ZERO,
            };
            Arc::new(rate_limit::RateLimit::new(rate, rate_limit::MANY_SLOTS))
        }
        FilterSpec::Headers { request, response } => {
            Arc::new(set_headers::SetHeaders { request, response })
        }
        FilterSpec::Cors {
            origins,
            credentials,
            expose,
            max_age,
        } => Arc::new(cors::Cors {
            origins,
            credentials,
            expose,
            max_age,
        }),
        FilterSpec::Redirect { from, to, code } => Arc::new(rewrite::Redirect { from, to, code }),
        FilterSpec::Rewrite { from, to } => Arc::new(rewrite::Rewrite { from, to }),
        FilterSpec::Compress {} => Arc::new(compress::Compress),
        FilterSpec::Sticky { cookie } => Arc::new(sticky::Sticky {
            cookie,
            attributes: None,
        }),
        FilterSpec::Mirror { pool, percent } => Arc::new(mirror::Mirror::new(pool, percent)),
        FilterSpec::EditPath(edit) => Arc::new(edit),
        FilterSpec::EveryHop { networks, allow } => Arc::new(access::EveryHop(match allow {
            true => access::Access::Allow(networks),
            false => access::Access::Deny(networks),
        })),
        FilterSpec::AllowBy {
            key,
            networks,
            refusal,
        } => Arc::new(access::AllowBy {
            key,
            networks,
            refusal,
        }),
        FilterSpec::AllowHosts {
            hosts,
            claims,
            refusal,
        } => Arc::new(allow_hosts::AllowHosts {
            hosts,
            claims,
            refusal,
        }),
        FilterSpec::Login(login) => Arc::new(basic_auth::BasicAuth::new(login)),
        FilterSpec::AuthService(service) => Arc::new(forward_auth::ForwardAuth::new(*service)),
        FilterSpec::Rate(rate) => Arc::new(rate_limit::RateLimit::new(rate, rate_limit::FEW_SLOTS)),
        FilterSpec::InFlight { key, limit } => Arc::new(in_flight::InFlight::new(key, limit)),
        FilterSpec::BodyLimit(bytes) => Arc::new(body_limit::BodyLimit(bytes)),
        FilterSpec::RedirectUrl(redirect) => Arc::new(redirect),
        FilterSpec::CorsLists(lists) => Arc::new(lists),
        FilterSpec::HttpsHeaders(edits) => Arc::new(set_headers::HttpsHeaders(edits)),
        FilterSpec::StickyWith { cookie, attributes } => Arc::new(sticky::Sticky {
            cookie,
            attributes: Some(attributes),
        }),
    }
}

/// For filters that call out. It follows no redirect and leaves bodies as they are.
pub fn http_client(tls: bool) -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder()
        .no_proxy()
        .no_gzip()
        .redirect(reqwest::redirect::Policy::none());
    // Below the idle timeout of common servers, and plain HTTP must work with no system roots.
    let builder = builder.pool_idle_timeout(Duration::from_millis(1500));
    if tls {
        builder
    } else {
        builder.tls_certs_only([])
    }
}
