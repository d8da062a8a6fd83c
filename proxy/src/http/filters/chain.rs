//! The filters of one request, and the order in which they run.

use std::sync::Arc;

use http::{HeaderName, HeaderValue};
use pingora_core::Result;
use pingora_core::protocols::http::ServerSession;
use pingora_http::{RequestHeader, ResponseHeader};
use tagway_config::FilterRef;

use super::in_flight::Place;
use super::{Filter, Next, Turn, set_headers};
use crate::http::Proxy;
use crate::http::draft::Draft;
use crate::http::exchange::Exchange;
use crate::http::reply::{Refusal, Reply};
use crate::routing::Dispatch;

/// Headers for the instance. One with no value is removed.
type Identity = Vec<(HeaderName, Vec<HeaderValue>)>;

/// Empty, it allocates nothing.
#[derive(Default)]
pub struct Chain {
    /// Those that have seen the request.
    entered: Vec<Entered>,
    /// What guards have learnt of the client, for the instance.
    pub(super) identity: Identity,
    /// Cookies that guards have for the client.
    pub(super) cookies: Vec<HeaderValue>,
    pub(super) places: Vec<Place>,
}

struct Entered {
    wanted: FilterRef,
    filter: Arc<dyn Filter>,
    /// What a tag's guard has learnt. It is set in the guard's turn, so no earlier edit undoes it.
    identity: Identity,
}

impl Chain {
    /// Runs the listener's filters, then the route's, until one answers.
    /// `redirecting` says that the request is about to be sent on to HTTPS.
    pub async fn enter(
        proxy: &Proxy,
        session: &mut ServerSession,
        exchange: &mut Exchange,
        redirecting: bool,
    ) -> Result<(), Reply> {
        if wanted_filters(proxy, exchange).next().is_none() {
            return Ok(());
        }
        // A copy, since a filter may change the exchange.
        let wanted: Vec<_> = wanted_filters(proxy, exchange).cloned().collect();
        for wanted in wanted {
            if exchange.filters.has(&wanted) {
                continue;
            }
            let filter = proxy.published.load().filters.get(&wanted);
            let filter = filter.ok_or(Refusal::SHUT)?;
            if redirecting && filter.asks_for_credentials() {
                continue;
            }
            let known = exchange.filters.identity.len();
            let is_inline = matches!(wanted, FilterRef::Inline(_));
            exchange.filters.entered.push(Entered {
                wanted,
                filter: filter.clone(),
                identity: Vec::new(),
            });
            let turn = Turn {
                proxy,
                session,
                exchange,
            };
            if let Next::Wait(decision) = filter.on_request(turn)? {
                decision.await?;
            }
            if is_inline && let Some(entered) = exchange.filters.entered.last_mut() {
                entered.identity = exchange.filters.identity.split_off(known);
            }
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

    pub fn on_forward(&self, request: &mut Draft) -> Result<()> {
        if self.entered.is_empty() {
            return Ok(());
        }
        let request = request.whole()?;
        let tell = |request: &mut RequestHeader, identity: &Identity| {
            (identity.iter())
                .try_for_each(|(name, values)| set_headers::replace(request, name, values))
        };
        tell(request, &self.identity)?;
        self.entered.iter().try_for_each(|entered| {
            tell(request, &entered.identity)?;
            entered.filter.on_forward(request)
        })
    }

    pub fn on_response(
        &self,
        request: &RequestHeader,
        exchange: &Exchange,
        response: &mut ResponseHeader,
    ) -> Result<()> {
        for cookie in &self.cookies {
            response.append_header(http::header::SET_COOKIE, cookie)?;
        }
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

    pub fn on_served(&self, proxy: &Proxy, session: &mut ServerSession, exchange: &Exchange) {
        self.filters()
            .for_each(|filter| filter.on_served(proxy, session, exchange));
    }

    fn has(&self, wanted: &FilterRef) -> bool {
        self.entered.iter().any(|entered| entered.wanted == *wanted)
    }

    fn filters(&self) -> impl DoubleEndedIterator<Item = &Arc<dyn Filter>> {
        self.entered.iter().map(|entered| &entered.filter)
    }
}

fn wanted_filters<'e>(
    proxy: &Proxy,
    exchange: &'e Exchange,
) -> impl Iterator<Item = &'e FilterRef> {
    let of_listener = exchange.config.listener_filters.get(&proxy.listener.name);
    let of_route = exchange.dispatch.iter().flat_map(Dispatch::filters);
    of_listener.into_iter().flatten().chain(of_route)
}
