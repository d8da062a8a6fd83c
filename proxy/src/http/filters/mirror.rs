//! Sends a copy of each request to another pool of its route, and drops the answer.
//!
//! The copy leaves after the real answer has been sent, so it cannot slow that down.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pingora_core::protocols::http::ServerSession;
use tagway_config::{Percent, Protocol};
use tokio::sync::Semaphore;

use super::{Exchange, Filter, Proxy, http_client};
use crate::http::draft::Draft;
use crate::http::headers;
use crate::upstream::{Attempts, Picker};

/// Past this many, copies are dropped: a slow mirror must not use up memory.
const MAX_IN_FLIGHT: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Mirror {
    pool: String,
    fraction: f64,
    client: Option<reqwest::Client>,
    room: Arc<Semaphore>,
}

impl Mirror {
    pub fn new(pool: String, percent: Option<Percent>) -> Self {
        Self {
            pool,
            fraction: percent.map_or(1.0, Percent::fraction),
            client: http_client(false).build().ok(),
            room: Arc::new(Semaphore::new(MAX_IN_FLIGHT)),
        }
    }

    fn send(&self, proxy: &Proxy, session: &ServerSession, exchange: &Exchange) -> Option<()> {
        let (dispatch, now) = (exchange.dispatch.as_ref()?, Instant::now());
        let wanted = exchange
            .config
            .routing
            .known
            .colors
            .pool_or_role(&self.pool)
            .ok()?;
        // A pool that has had the real request must not act on it twice.
        let pool = dispatch
            .target
            .named_pool(&wanted)
            .filter(|pool| !Arc::ptr_eq(&pool.counters, &dispatch.counters))?;
        let mut picker = Picker {
            attempts: &Attempts::default(),
            settings: &exchange.config.upstream,
            now,
            rng: fastrand::Rng::new(),
        };
        let backend = picker
            .pick(pool)
            .filter(|b| b.spec.forwarding.protocol == Protocol::Http)?;
        // A canary may have a guard of its own.
        if !exchange.filters.has_met_guards(&backend.spec.filters) {
            return None;
        }
        let mut copy = headers::without_hop_by_hop(session.req_header());
        Draft::apply(&mut copy, |draft| {
            proxy.prepare_for_instance(draft, exchange, &backend.spec.forwarding)
        })
        .ok()?;
        copy.insert_header("Tagway-Mirror", "1").ok()?;
        let url = format!(
            "http://{}{}",
            backend.endpoint.key.address,
            copy.uri.path_and_query()?
        );
        let request = self
            .client
            .as_ref()?
            .request(copy.method.clone(), url)
            .headers(copy.headers.clone());
        let request = request
            .body(session.get_retry_buffer().unwrap_or_default())
            .timeout(TIMEOUT);
        let in_flight = (
            self.room.clone().try_acquire_owned().ok()?,
            backend.endpoint.lease(now),
        );
        tokio::spawn(async move {
            let _in_flight = in_flight;
            let mut response = request.send().await.ok()?;
            while response.chunk().await.ok()?.is_some() {}
            Some(())
        });
        Some(())
    }
}

impl Filter for Mirror {
    fn on_served(&self, proxy: &Proxy, session: &mut ServerSession, exchange: &Exchange) {
        let is_at_hand = session.is_body_done()
            && !session.retry_buffer_truncated()
            && !session.is_upgrade_req();
        if is_at_hand && fastrand::f64() < self.fraction {
            self.send(proxy, session, exchange);
        }
    }
}
