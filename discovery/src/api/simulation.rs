//! Lets the simulation put a model of Consul or Nomad in place of the network.
//!
//! A request goes to the [`ServerModel`] if the settings have one. Everything above the socket runs
//! as it does in production.

use futures::future::BoxFuture;
use reqwest::{Request, RequestBuilder, Response};

use super::error::root_cause;

/// Answers requests as a server would. Only the simulation implements it: it is not a stable API.
#[doc(hidden)]
pub trait ServerModel: Send + Sync {
    /// An error stands for a failed connection, and names the cause.
    fn answer(&self, request: Request) -> BoxFuture<'static, Result<Response, String>>;
}

/// Sends `request` to a model, and applies the timeout that reqwest would have applied.
pub(super) async fn send(
    model: &dyn ServerModel,
    request: RequestBuilder,
) -> Result<Response, String> {
    let request = request.build().map_err(|error| root_cause(&error))?;
    let Some(limit) = request.timeout().copied() else {
        return model.answer(request).await;
    };
    let answer = tokio::time::timeout(limit, model.answer(request)).await;
    answer.map_err(|elapsed| elapsed.to_string())?
}
