//! Filters: the steps that check or edit a request and its response. Traefik calls them
//! middlewares.
//!
//! Each kind has a file and implements [`Filter`]. [`Filters`] holds the running filters, and each
//! request's [`Chain`] runs those that apply. To add a kind, add its `FilterDefinition` and an arm in
//! `build`.

mod access;
mod allow_hosts;
mod basic_auth;
mod body_limit;
mod chain;
mod client_cert;
mod client_key;
mod compress;
mod content_type;
mod context;
mod cors;
mod cors_lists;
mod edit_path;
mod encoded_characters;
mod errors;
mod forward_auth;
mod grpc_web;
mod hashing;
mod in_flight;
mod inline;
mod mirror;
mod password;
mod rate_limit;
mod redirect_url;
mod replace;
mod required_tls;
mod rewrite;
mod set_headers;
mod sticky;

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tagway_config::{
    AuthService, ClientKey, Config, FilterDefinition, FilterRef, FilterSpec, Rate,
};
use tagway_wire::{Headers, ResponseHead};

pub(crate) use chain::{Chain, ChainMode};
pub(crate) use context::ResponseContext;
use context::{FilterContext, FilterResult, ForwardContext, Next};
pub(crate) use errors::Errors;
pub(crate) use grpc_web::GrpcWebFormat;
pub(crate) use mirror::Mirror;

use crate::reply::{LocalReply, ProxyError};

/// The hooks that a filter can implement. Each has a default, so a filter implements only those
/// that it needs.
trait Filter: Send + Sync {
    /// Runs once, before the request is forwarded.
    fn on_request<'a>(&'a self, _: FilterContext<'a>) -> FilterResult<'a> {
        Ok(Next::Pass)
    }

    /// Whether a guard admits a TCP connection. By default it does not, since most guards need a
    /// request to decide.
    fn admits(&self, _client: IpAddr) -> bool {
        false
    }

    /// Whether a guard lets a TCP connection open. What it adds to `permits` is held until the
    /// connection closes.
    fn on_connection(&self, client: IpAddr, _permits: &mut Vec<in_flight::Permit>) -> bool {
        self.admits(client)
    }

    /// Whether the filter prompts for credentials. Such a filter runs only after the redirect to
    /// HTTPS, or a password would travel in the clear.
    fn asks_for_credentials(&self) -> bool {
        false
    }

    /// Runs for each attempt, on the copy that goes to the instance.
    fn on_forward(&self, _: &mut ForwardContext<'_>) -> Result<(), ProxyError> {
        Ok(())
    }

    /// Removes a request's trailers that would undo what the filter does to its headers.
    fn on_request_trailers(&self, _: &mut Headers) {}

    /// Removes the headers that the client must not see from an interim response or from response
    /// trailers.
    fn hide_from_client(&self, _: &mut Headers) {}

    /// Runs on every final response, including local replies.
    fn on_response(&self, _: &ResponseContext<'_>, _: &mut ResponseHead) {}
}

/// The running filters, and the resources that they share.
#[derive(Clone, Default)]
pub struct Filters {
    /// The filters that the config file defines, by name.
    named: HashMap<Arc<str>, (FilterDefinition, Arc<dyn Filter>)>,
    inline: Arc<inline::InlineFilters>,
    hashing: Arc<hashing::HashScheduler>,
    auth_clients: Arc<forward_auth::AuthClients>,
}

impl Filters {
    /// The filters for a new config. An unchanged filter keeps its state, such as a rate limit's counts.
    pub fn reconfigured(&self, config: &Config) -> Self {
        let mut named = HashMap::new();
        for (name, definition) in &config.filter_definitions {
            let filter = match self.named.get(name.as_str()) {
                Some((old, old_filter)) if old == definition => old_filter.clone(),
                _ => build_named(name, definition),
            };
            named.insert(name.as_str().into(), (definition.clone(), filter));
        }
        Self {
            named,
            inline: self.inline.clone(),
            hashing: self.hashing.clone(),
            auth_clients: self.auth_clients.clone(),
        }
    }

    /// Starts the filters that tags define. Call this while the previous table is still in use, so
    /// that its filters' state carries over.
    pub fn start<'f>(&self, filters: impl IntoIterator<Item = &'f FilterRef>) {
        for filter in filters {
            if let FilterRef::Inline(inline) = filter {
                self.inline.get(inline);
            }
        }
    }

    /// Returns `None` for a name that the config does not define.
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

/// Creates the running filter for a `[filter.NAME]` table. A rate limit there has room for more
/// clients than one from tags.
fn build_named(name: &str, definition: &FilterDefinition) -> Arc<dyn Filter> {
    if let Some(FilterSpec::Rate(rate)) = definition.spec() {
        let slots = rate_limit::CONFIG_FILTER_SLOTS;
        return Arc::new(rate_limit::RateLimit::new(rate.clone(), slots));
    }
    build(name, definition.clone())
}

/// Creates the running filter for a definition.
fn build(name: &str, definition: FilterDefinition) -> Arc<dyn Filter> {
    match definition {
        FilterDefinition::Spec(spec) => build_spec(name, *spec),
        FilterDefinition::Errors(settings) => Arc::new(Errors::new(name, settings)),
        FilterDefinition::Compress(settings) => Arc::new(compress::Compress(Arc::new(settings))),
        FilterDefinition::ContentType => Arc::new(content_type::ContentType),
        FilterDefinition::EncodedCharacters(settings) => Arc::new(
            encoded_characters::EncodedCharacters(settings.refused_escapes()),
        ),
        FilterDefinition::ForwardAuth(settings) => {
            let mut filter = forward_auth::ForwardAuth::new(settings.service);
            filter.max_response_size = settings.max_response_size;
            Arc::new(filter)
        }
        FilterDefinition::GrpcWeb(settings) => Arc::new(settings),
        FilterDefinition::ClientCert(settings) => Arc::new(client_cert::ClientCert(settings)),
        FilterDefinition::RequiredTls(required) => Arc::new(required),
        _ => Arc::new(Unknown),
    }
}

/// Stands for a kind that `build` has no arm for. It may be a guard, so it keeps its routes shut.
struct Unknown;

impl Filter for Unknown {
    fn on_request<'a>(&'a self, _: FilterContext<'a>) -> FilterResult<'a> {
        Err(ProxyError::SHUT.into())
    }
}

fn build_spec(name: &str, spec: FilterSpec) -> Arc<dyn Filter> {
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
            Arc::new(rate_limit::RateLimit::new(
                rate,
                rate_limit::CONFIG_FILTER_SLOTS,
            ))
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
        FilterSpec::Compress {} => Arc::new(compress::Compress::default()),
        FilterSpec::Sticky { cookie } => Arc::new(sticky::Sticky {
            cookie,
            attributes: None,
        }),
        FilterSpec::Mirror { pool, percent } => Arc::new(mirror::Mirror::new(pool, percent)),
        FilterSpec::EditPath(edit) => Arc::new(edit),
        FilterSpec::EveryHop { networks, allow } => {
            let access = if allow {
                access::Access::Allow(networks)
            } else {
                access::Access::Deny(networks)
            };
            Arc::new(access::EveryHop(access))
        }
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
        FilterSpec::Rate(rate) => Arc::new(rate_limit::RateLimit::new(
            rate,
            rate_limit::TAG_FILTER_SLOTS,
        )),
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

/// A builder for HTTP clients that call other services. The client follows no redirect and does not
/// decompress bodies. Without `tls` it loads no root certificates, so plain HTTP works on a host
/// that has none.
pub fn http_client(tls: bool) -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder()
        .no_proxy()
        .no_gzip()
        .redirect(reqwest::redirect::Policy::none());
    // This is below the idle timeout of common servers.
    let builder = builder.pool_idle_timeout(Duration::from_millis(1500));
    if tls {
        builder
    } else {
        builder.tls_certs_only([])
    }
}
