//! Keeps a client on one instance, by a cookie, for as long as that instance gets traffic.

use std::time::Instant;

use pingora_http::{RequestHeader, ResponseHeader};
use xxhash_rust::xxh3::xxh3_64;

use super::{Exchange, Filter, Next, Ruling, Turn};
use crate::http::headers;
use crate::routing::{Picked, cookie};
use crate::upstream::Endpoint;

pub struct Sticky {
    pub cookie: String,
    /// In place of the safe defaults.
    pub attributes: Option<String>,
}

/// The same on every replica, and it does not show the address.
fn token(endpoint: &Endpoint) -> u64 {
    xxh3_64(format!("{} {}", endpoint.key.id, endpoint.key.address).as_bytes())
}

impl Sticky {
    fn sent(&self, request: &RequestHeader) -> Option<u64> {
        let text = std::str::from_utf8(cookie(&request.headers, &self.cookie)?).ok()?;
        u64::from_str_radix(text, 16).ok()
    }

    fn return_to_instance(&self, request: &RequestHeader, exchange: &mut Exchange) -> Option<()> {
        let sent = self
            .sent(request)
            .filter(|_| !request.headers.contains_key(headers::POOL))?;
        let limit = exchange.config.upstream.max_requests.get();
        let dispatch = exchange.dispatch.as_mut()?;
        let picked = dispatch.instance.as_mut().ok()?;
        let pools = dispatch.target.weighted().map(|share| &share.pool);
        let mut backends =
            pools.flat_map(|pool| pool.backends().iter().map(move |backend| (pool, backend)));
        let (pool, backend) = backends.find(|(_, backend)| token(&backend.endpoint) == sent)?;
        let is_fit =
            !backend.endpoint.ejection.is_ejected() && backend.endpoint.in_flight() < limit;
        // The filters that run are those of the first pick.
        (is_fit && backend.spec.filters == picked.spec.filters).then(|| {
            *picked = Picked {
                lease: backend.endpoint.lease(Instant::now()),
                spec: backend.spec.clone(),
                arm: pool.arm.clone(),
            };
            dispatch.counters = pool.counters.clone();
        })
    }
}

impl Filter for Sticky {
    fn on_request<'a>(&'a self, turn: Turn<'a>) -> Ruling<'a> {
        self.return_to_instance(turn.session.req_header(), turn.exchange);
        Ok(Next::Pass)
    }

    fn on_response(
        &self,
        request: &RequestHeader,
        exchange: &Exchange,
        response: &mut ResponseHeader,
    ) -> pingora_core::Result<()> {
        let served_by = exchange
            .picked()
            .map(|picked| token(picked.lease.endpoint()));
        if let Some(token) = served_by.filter(|token| self.sent(request) != Some(*token)) {
            let attributes = self
                .attributes
                .as_deref()
                .unwrap_or(match exchange.by_https {
                    true => "; Path=/; HttpOnly; SameSite=Lax; Secure",
                    false => "; Path=/; HttpOnly; SameSite=Lax",
                });
            let cookie = format!("{}={token:016x}{attributes}", self.cookie);
            response.append_header("Set-Cookie", cookie)?;
        }
        Ok(())
    }
}
