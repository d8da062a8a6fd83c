//! What a filter is given at each stage, and what it may answer.

use futures::future::BoxFuture;
use tagway_wire::RequestHead;

use super::Chain;
use super::hashing::ServiceHashing;
use crate::client::Client;
use crate::headers::forwarded_copy;
use crate::reply::{ProxyError, Reply};

/// A request as it reaches a filter.
pub struct FilterContext<'a> {
    pub request: &'a RequestHead,
    pub client: &'a Client,
    pub chain: &'a mut Chain,
    pub hashing: ServiceHashing<'a>,
}

/// An error is the reply to send in place of forwarding.
pub type FilterResult<'a> = Result<Next<'a>, Reply>;

pub enum Next<'a> {
    Pass,
    /// The future decides. Only a filter that has to wait pays for one.
    Wait(BoxFuture<'a, Result<(), Reply>>),
}

impl FilterContext<'_> {
    /// The request as the filters entered so far would forward it.
    pub fn edited_request(&self) -> Result<RequestHead, ProxyError> {
        let mut request = forwarded_copy(self.request, self.client);
        self.chain.on_forward(&mut request)?;
        Ok(request)
    }
}

/// The copy of a request that goes to an instance.
pub struct ForwardContext<'a> {
    pub request: &'a mut RequestHead,
    /// The path is `/` only because a path cannot be empty.
    pub path_is_emptied: bool,
}

/// The request that a response answers.
pub struct ResponseContext<'a> {
    pub request: &'a RequestHead,
    pub client: &'a Client,
    /// The affinity token of the instance that was tried last, if any was.
    pub instance: Option<u64>,
}
