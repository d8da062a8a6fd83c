//! What a filter is given when a request reaches it, and what it may say.

use futures::future::BoxFuture;
use pingora_core::protocols::http::ServerSession;
use pingora_http::RequestHeader;

use crate::http::draft::Draft;
use crate::http::reply::{Refusal, Reply};
use crate::http::{Exchange, Proxy};

pub struct Turn<'a> {
    pub proxy: &'a Proxy,
    pub session: &'a mut ServerSession,
    pub exchange: &'a mut Exchange,
}

/// An error is the reply to send in place of forwarding.
pub type Ruling<'a> = Result<Next<'a>, Reply>;

pub enum Next<'a> {
    Pass,
    /// The future decides. Only a filter that has to wait pays for one.
    Wait(BoxFuture<'a, Result<(), Reply>>),
}

impl Turn<'_> {
    pub fn request(&self) -> &RequestHeader {
        self.session.req_header()
    }

    /// `request` as the filters entered so far would forward it.
    pub fn as_edited(&self, mut request: RequestHeader) -> Result<RequestHeader, Refusal> {
        let edited = Draft::apply(&mut request, |draft| {
            self.proxy.describe_client(draft, self.exchange)?;
            self.exchange.filters.on_forward(draft)
        });
        edited.map_err(|_| Refusal::BAD_PATH)?;
        Ok(request)
    }
}
