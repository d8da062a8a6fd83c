//! A route's own limit on the size of a request's body.

use async_trait::async_trait;
use http::header::CONTENT_LENGTH;
use pingora_proxy::Session;

use super::{Exchange, Filter, Proxy, Reply};
use crate::http::reply::Refusal;

pub struct BodyLimit(pub u64);

#[async_trait]
impl Filter for BodyLimit {
    async fn on_request(
        &self,
        _: &Proxy,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<(), Reply> {
        // A body of no stated length is counted as it passes.
        exchange.body_limit = exchange.body_limit.min(self.0);
        let stated = session.get_header(CONTENT_LENGTH);
        match stated.and_then(|length| length.to_str().ok()?.parse::<u64>().ok()) {
            Some(length) if length > self.0 => {
                session.set_keepalive(None);
                Err(Refusal::BODY_TOO_LARGE.into())
            }
            _ => Ok(()),
        }
    }
}
