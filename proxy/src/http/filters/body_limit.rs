//! A route's own limit on the size of a request's body.

use http::header::CONTENT_LENGTH;

use super::{Filter, Next, Ruling, Turn};
use crate::http::reply::Refusal;

pub struct BodyLimit(pub u64);

impl Filter for BodyLimit {
    fn on_request<'a>(&'a self, turn: Turn<'a>) -> Ruling<'a> {
        // A body of no stated length is counted as it passes.
        turn.exchange.body_limit = turn.exchange.body_limit.min(self.0);
        let stated = turn.request().headers.get(CONTENT_LENGTH);
        match stated.and_then(|length| length.to_str().ok()?.parse::<u64>().ok()) {
            Some(length) if length > self.0 => {
                turn.session.set_keepalive(None);
                Err(Refusal::BODY_TOO_LARGE.into())
            }
            _ => Ok(Next::Pass),
        }
    }
}
