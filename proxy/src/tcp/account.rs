//! Counts TCP connections, and writes their lines in the access log.

use http::StatusCode;
use pingora_core::protocols::l4::stream::Stream as Socket;

use super::{Door, addresses};
use crate::http::Exchange;
use crate::telemetry::{Count, Counters, Visit};

/// One connection's bytes. Its pool counts them as they pass, since it may last for days.
pub struct Meter<'a> {
    pool: &'a Counters,
    bytes_in: Count,
    bytes_out: Count,
}

impl<'a> Meter<'a> {
    pub fn new(pool: &'a Counters) -> Self {
        Self {
            pool,
            bytes_in: Count::default(),
            bytes_out: Count::default(),
        }
    }

    pub fn count_in(&self, bytes: &[u8]) {
        self.bytes_in.add(bytes.len() as u64);
        self.pool.bytes_in.add(bytes.len() as u64);
    }

    pub fn count_out(&self, bytes: &[u8]) {
        self.bytes_out.add(bytes.len() as u64);
        self.pool.bytes_out.add(bytes.len() as u64);
    }
}

impl Door {
    pub(super) fn exchange_with(&self, client: &Socket) -> Exchange {
        let mut exchange = Exchange::new(self.published.load().config.clone());
        if let Some((peer, _)) = addresses(client) {
            exchange.client.address = peer.ip().to_canonical();
        }
        exchange
    }

    pub(super) fn refuse(&self, exchange: &Exchange, host: &str) {
        let counters = (exchange.dispatch.as_ref()).map_or(&self.unrouted, |to| &to.counters);
        counters.tcp_refused.add(1);
        self.log(
            exchange,
            host,
            StatusCode::SERVICE_UNAVAILABLE,
            &Meter::new(counters),
        );
    }

    pub(super) fn log(&self, exchange: &Exchange, host: &str, status: StatusCode, meter: &Meter) {
        if let Some(log) = &self.access_log {
            let visit = Visit {
                host,
                protocol: "TCP",
                status: status.as_u16(),
                bytes_in: meter.bytes_in.get(),
                bytes_out: meter.bytes_out.get(),
                listener: &self.listener.name,
                ..Visit::default()
            };
            log.write(exchange, visit);
        }
    }
}
