//! The arguments that a filter gets at each stage, and the results that it can return.
//!
//! See the `Filter` trait in `mod.rs` for the stages.

use futures::future::BoxFuture;
use tagway_wire::RequestHead;

use super::Chain;
use super::forward_auth::AuthClients;
use super::hashing::ServiceHashScheduler;
use crate::client::Client;
use crate::headers::forwarded_copy;
use crate::reply::{LocalReply, ProxyError};

/// The arguments of `Filter::on_request`.
pub struct FilterContext<'a> {
    pub request: &'a RequestHead,
    pub client: &'a Client,
    pub chain: &'a mut Chain,
    pub hashing: ServiceHashScheduler<'a>,
    pub auth_clients: &'a AuthClients,
}

/// `Err` is the local reply to send instead of forwarding the request.
pub type FilterResult<'a> = Result<Next<'a>, LocalReply>;

/// How the chain goes on after a filter that did not refuse the request at once.
pub enum Next<'a> {
    Pass,
    /// The future gives the decision. Only a filter that has to wait allocates one.
    Wait(BoxFuture<'a, Result<(), LocalReply>>),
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
    /// An edit has emptied the path, and it is `/` only because a path cannot be empty.
    pub path_is_emptied: bool,
}

/// The arguments of `Filter::on_response`: the request that the response belongs to.
pub struct ResponseContext<'a> {
    pub request: &'a RequestHead,
    pub client: &'a Client,
    /// The affinity token of the instance that was tried last, if any was.
    pub instance: Option<u64>,
}
