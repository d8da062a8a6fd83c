//! A route's own limit on the size of a request's body.

use super::{Filter, Next, Ruling, Turn};
use crate::http::headers::content_length;
use crate::http::reply::Refusal;

pub struct BodyLimit(pub u64);

impl Filter for BodyLimit {
    fn on_request<'a>(&'a self, turn: Turn<'a>) -> Ruling<'a> {
        // A body of no stated length is counted as it passes.
        turn.exchange.body_limit = turn.exchange.body_limit.min(self.0);
        match content_length(&turn.request().headers) {
            Some(length) if length > self.0 => {
                turn.session.set_keepalive(None);
                Err(Refusal::BODY_TOO_LARGE.into())
            }
            _ => Ok(Next::Pass),
        }
    }
}
