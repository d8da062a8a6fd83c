//! Filters: one small file each, behind [`Filter`]. A request's [`Chain`] runs them.

mod access;
mod basic_auth;
mod chain;
mod compress;
mod cors;
mod forward_auth;
mod mirror;
mod password;
mod rate_limit;
mod rewrite;
mod set_headers;
mod sticky;

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;
use pingora_core::Result;
use pingora_http::{RequestHeader, ResponseHeader};
use pingora_proxy::Session;
use tagway_config::{Config, FilterRef, FilterSpec};

pub use chain::Chain;

use super::Proxy;
use super::exchange::Exchange;
use super::reply::Reply;

#[async_trait]
trait Filter: Send + Sync {
    /// An error is the reply to send in place of forwarding.
    async fn on_request(&self, _: &Proxy, _: &mut Session, _: &mut Exchange) -> Result<(), Reply> {
        Ok(())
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
    fn on_forward(&self, _: &mut RequestHeader) -> Result<()> {
        Ok(())
    }

    /// Runs on tagway's own replies too.
    fn on_response(&self, _: &RequestHeader, _: &Exchange, _: &mut ResponseHeader) -> Result<()> {
        Ok(())
    }

    /// Runs once the client has had an instance's whole answer.
    fn on_served(&self, _: &Proxy, _: &mut Session, _: &Exchange) {}
}

/// The config's filters, by name.
#[derive(Clone, Default)]
pub struct Filters(HashMap<Arc<str>, (FilterSpec, Arc<dyn Filter>)>);

impl Filters {
    /// Those that have not changed keep their state, such as a rate limit's counts.
    pub fn reconfigured(&self, config: &Config) -> Self {
        let filter = |(name, spec): (&String, &FilterSpec)| {
            let unchanged = self.0.get(name.as_str()).filter(|(old, _)| old == spec);
            let filter =
                unchanged.map_or_else(|| build(name, spec.clone()), |(_, old)| old.clone());
            (name.as_str().into(), (spec.clone(), filter))
        };
        Self(config.filters.iter().map(filter).collect())
    }

    /// Whether a guard lets a TCP connection in.
    pub fn admits(&self, guard: &FilterRef, client: IpAddr) -> bool {
        match guard {
            FilterRef::Allow(networks) => access::Access::Allow(networks.clone()).admits(client),
            FilterRef::Deny(networks) => access::Access::Deny(networks.clone()).admits(client),
            FilterRef::Inline(_) => false,
            FilterRef::Named { name, .. } => {
                (self.0.get(name)).is_some_and(|(_, f)| f.admits(client))
            }
        }
    }
}

impl fmt::Debug for Filters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}

fn build(name: &str, spec: FilterSpec) -> Arc<dyn Filter> {
    match spec {
        FilterSpec::Allow { networks } => Arc::new(access::Access::Allow(networks)),
        FilterSpec::Deny { networks } => Arc::new(access::Access::Deny(networks)),
        FilterSpec::BasicAuth { users } => Arc::new(basic_auth::BasicAuth::new(name, users)),
        FilterSpec::ForwardAuth {
            url,
            copy_headers,
            timeout,
        } => Arc::new(forward_auth::ForwardAuth::new(&url, copy_headers, timeout)),
        FilterSpec::RateLimit {
            requests,
            per,
            burst,
        } => Arc::new(rate_limit::RateLimit::new(
            per / requests.get(),
            burst.unwrap_or(requests),
        )),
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
        FilterSpec::EditPath(_) | FilterSpec::EveryHop { .. } => {
            Arc::new(access::Access::Allow(Default::default()))
        }
        FilterSpec::Compress {} => Arc::new(compress::Compress),
        FilterSpec::Sticky { cookie } => Arc::new(sticky::Sticky { cookie }),
        FilterSpec::Mirror { pool, percent } => Arc::new(mirror::Mirror::new(pool, percent)),
    }
}

/// For filters that call out. It follows no redirect and leaves bodies as they are.
fn http_client(tls: bool) -> reqwest::Result<reqwest::Client> {
    let builder = reqwest::Client::builder()
        .no_proxy()
        .no_gzip()
        .redirect(reqwest::redirect::Policy::none());
    // Below the idle timeout of common servers, and plain HTTP must work with no system roots.
    let builder = builder.pool_idle_timeout(std::time::Duration::from_millis(1500));
    if tls {
        builder
    } else {
        builder.tls_certs_only([])
    }
    .build()
}
