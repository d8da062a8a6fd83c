//! The filters of one request, and the order in which they run.

use std::sync::Arc;

use http::{HeaderName, HeaderValue};
use pingora_core::Result;
use pingora_http::{RequestHeader, ResponseHeader};
use pingora_proxy::Session;
use tagway_config::FilterRef;

use super::access::Access;
use super::{Filter, set_headers};
use crate::http::Proxy;
use crate::http::exchange::Exchange;
use crate::http::reply::{Refusal, Reply};
use crate::routing::Dispatch;

/// Empty, it allocates nothing.
#[derive(Default)]
pub struct Chain {
    /// Those that have seen the request.
    entered: Vec<(FilterRef, Arc<dyn Filter>)>,
    /// What guards have learnt of the client, for the instance.
    pub(super) identity: Vec<(HeaderName, Vec<HeaderValue>)>,
}

impl Chain {
    /// Runs the listener's filters, then the route's, until one answers.
    /// `redirecting` says that the request is about to be sent on to HTTPS.
    pub async fn enter(
        proxy: &Proxy,
        session: &mut Session,
        exchange: &mut Exchange,
        redirecting: bool,
    ) -> Result<(), Reply> {
        let of_listener = exchange.config.listener_filters.get(&proxy.listener.name);
        let of_route = exchange.dispatch.iter().flat_map(Dispatch::filters);
        let wanted: Vec<FilterRef> = of_listener
            .into_iter()
            .flatten()
            .chain(of_route)
            .cloned()
            .collect();
        for wanted in wanted {
            if exchange.filters.has(&wanted) {
                continue;
            }
            let filter: Arc<dyn Filter> = match &wanted {
                FilterRef::Allow(networks) => Arc::new(Access::Allow(networks.clone())),
                FilterRef::Deny(networks) => Arc::new(Access::Deny(networks.clone())),
                FilterRef::Inline(_) => return Err(Refusal::SHUT.into()),
                // A reload may have just removed it.
                FilterRef::Named { name, .. } => proxy
                    .published
                    .load()
                    .filters
                    .0
                    .get(name)
                    .ok_or(Refusal::SHUT)?
                    .1
                    .clone(),
            };
            if redirecting && filter.asks_for_credentials() {
                continue;
            }
            exchange.filters.entered.push((wanted, filter.clone()));
            filter.on_request(proxy, session, exchange).await?;
        }
        Ok(())
    }

    /// A retry may come to another instance or a newer route, but never past a guard that it has not met.
    pub fn has_met_guards_of(&self, dispatch: &Dispatch) -> bool {
        self.has_met_guards(dispatch.filters())
    }

    pub(super) fn has_met_guards<'f>(&self, of: impl IntoIterator<Item = &'f FilterRef>) -> bool {
        (of.into_iter()).all(|filter| !filter.is_guard() || self.has(filter))
    }

    pub fn on_forward(&self, request: &mut RequestHeader) -> Result<()> {
        for (name, values) in &self.identity {
            set_headers::replace(request, name, values)?;
        }
        self.filters()
            .try_for_each(|filter| filter.on_forward(request))
    }

    pub fn on_response(
        &self,
        request: &RequestHeader,
        exchange: &Exchange,
        response: &mut ResponseHeader,
    ) -> Result<()> {
        self.filters()
            .rev()
            .try_for_each(|filter| filter.on_response(request, exchange, response))
    }

    pub fn on_reply(&self, request: &RequestHeader, exchange: &Exchange, reply: Reply) -> Reply {
        if self.entered.is_empty() {
            return reply;
        }
        reply.edited(|head| self.on_response(request, exchange, head))
    }

    pub fn on_served(&self, proxy: &Proxy, session: &mut Session, exchange: &Exchange) {
        self.filters()
            .for_each(|filter| filter.on_served(proxy, session, exchange));
    }

    fn has(&self, wanted: &FilterRef) -> bool {
        self.entered.iter().any(|(entered, _)| entered == wanted)
    }

    fn filters(&self) -> impl DoubleEndedIterator<Item = &Arc<dyn Filter>> {
        self.entered.iter().map(|(_, filter)| filter)
    }
}
