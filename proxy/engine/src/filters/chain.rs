//! The filter chain of one request.
//!
//! [`Chain::run`] runs the request filters in order, and remembers them. The same filters then edit
//! each attempt's outgoing request in that order, and the response in reverse.

use std::net::IpAddr;
use std::sync::Arc;

use http::HeaderName;
use tagway_config::{CompressFilter, FilterRef};
use tagway_wire::{Headers, RequestHead, ResponseHead};

use super::hashing::ServiceHashScheduler;
use super::in_flight::Permit;
use super::{
    Errors, Filter, FilterContext, Filters, ForwardContext, GrpcWebFormat, Mirror, Next,
    ResponseContext, set_headers,
};
use crate::client::Client;
use crate::reply::{LocalReply, ProxyError};

/// Headers that tell the instance what a guard has established, such as the user's name. A header
/// with no values is removed from the request.
type Identity = Vec<(HeaderName, Vec<Vec<u8>>)>;

/// Which filters [`Chain::run`] runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChainMode {
    Full,
    /// The request is about to be redirected to HTTPS. Filters that ask for credentials are skipped,
    /// so that no password travels in the clear.
    BeforeHttpsRedirect,
}

/// The filters that have run on one request, and their results. An empty chain allocates nothing.
#[derive(Default)]
pub struct Chain {
    /// The filters that have seen the request, in order.
    entered: Vec<ChainEntry>,
    /// Guards that the request passed for an earlier pick, whose instance was then not used.
    passed_earlier: Vec<ChainEntry>,
    /// The identity from the config file's guards. It is applied before any filter edits the
    /// request.
    pub(super) identity: Identity,
    /// `Set-Cookie` values that guards have for the client.
    pub(super) cookies: Vec<Vec<u8>>,
    /// The names of the cookies that only guards may set in this response.
    pub(super) reserved_cookies: Vec<String>,
    /// Permits from concurrency limits, which are held until the request ends.
    pub(super) permits: Vec<Permit>,
    pub directives: Directives,
}

/// The work that filters ask the engine to do, since they have no access to instances or bodies.
#[derive(Default)]
pub struct Directives {
    /// The largest request body allowed, in bytes.
    pub body_limit: Option<u64>,
    pub compression: Option<Arc<CompressFilter>>,
    pub sniffs_content_type: bool,
    /// The request is a gRPC-Web call in this format, and is to be converted.
    pub grpc_web: Option<GrpcWebFormat>,
    /// The affinity token of the instance to return to.
    pub sticky_instance: Option<u64>,
    pub mirrors: Vec<Mirror>,
    /// The `errors` filters that have seen the request, in order.
    pub errors: Vec<Arc<Errors>>,
}

/// One filter that has run on the request.
struct ChainEntry {
    wanted: FilterRef,
    filter: Arc<dyn Filter>,
    /// The identity from a guard that a tag defines. It is applied at the guard's place in the
    /// chain, so no earlier edit undoes it.
    identity: Identity,
}

impl Chain {
    /// Runs `wanted` in order, until a filter returns a local reply. Returns whether any filter had
    /// to wait.
    ///
    /// This may be called again with another instance's filters, which then replace the first ones.
    /// A guard never runs twice. Password hashing is queued under `service`.
    pub async fn run(
        &mut self,
        filters: &Filters,
        wanted: &[&FilterRef],
        request: &RequestHead,
        client: &Client,
        service: &str,
        mode: ChainMode,
    ) -> Result<bool, LocalReply> {
        let guards = self.entered.drain(..).filter(|it| it.wanted.is_guard());
        self.passed_earlier.extend(guards);
        self.directives = Directives::default();
        let mut waited = false;
        for &wanted in wanted {
            if self.has(wanted) {
                continue;
            }
            if let Some(at) = self
                .passed_earlier
                .iter()
                .position(|it| it.wanted == *wanted)
            {
                self.entered.push(self.passed_earlier.swap_remove(at));
                continue;
            }
            let filter = filters.get(wanted).ok_or(ProxyError::SHUT)?;
            if mode == ChainMode::BeforeHttpsRedirect && filter.asks_for_credentials() {
                continue;
            }
            let identity_len = self.identity.len();
            self.enter(wanted, filter.clone());
            let context = FilterContext {
                request,
                client,
                chain: &mut *self,
                hashing: ServiceHashScheduler {
                    hashing: &filters.hashing,
                    service,
                },
                auth_clients: &filters.auth_clients,
            };
            if let Next::Wait(decision) = filter.on_request(context)? {
                waited = true;
                decision.await?;
            }
            if let (FilterRef::Inline(_), Some(entered)) = (wanted, self.entered.last_mut()) {
                entered.identity = self.identity.split_off(identity_len);
            }
        }
        Ok(waited)
    }

    /// Whether the guards among `wanted` let a TCP connection in. A guard never runs twice.
    pub fn admits(&mut self, filters: &Filters, wanted: &[&FilterRef], client: IpAddr) -> bool {
        for &guard in wanted {
            if guard.is_guard() && !self.has(guard) {
                match filters.get(guard) {
                    Some(filter) if filter.on_connection(client, &mut self.permits) => {
                        self.enter(guard, filter)
                    }
                    _ => return false,
                }
            }
        }
        true
    }

    /// Whether the request has passed every guard among these filters. A retry or a mirror may go
    /// to another instance only if so.
    pub fn has_passed_guards<'f>(&self, of: impl IntoIterator<Item = &'f FilterRef>) -> bool {
        of.into_iter()
            .all(|filter| !filter.is_guard() || self.has(filter))
    }

    /// Edits the copy of the request that goes to an instance.
    pub fn on_forward(&self, request: &mut RequestHead) -> Result<(), ProxyError> {
        set_identity(&self.identity, &mut request.headers);
        let mut context = ForwardContext {
            request,
            path_is_emptied: false,
        };
        for entered in &self.entered {
            set_identity(&entered.identity, &mut context.request.headers);
            entered.filter.on_forward(&mut context)?;
        }
        Ok(())
    }

    /// Removes identity headers from a request's trailers. Some servers merge trailers into the
    /// headers, so a client could otherwise forge an identity there.
    pub fn on_request_trailers(&self, trailers: &mut Headers) {
        let of_tags = self.entered.iter().flat_map(|entered| &entered.identity);
        for (name, _) in self.identity.iter().chain(of_tags) {
            trailers.retain(|sent| !sent.is_cgi_alias_of(name.into()));
        }
        for entered in &self.entered {
            entered.filter.on_request_trailers(trailers);
        }
    }

    /// Removes hidden headers from an interim response or from response trailers, which filters do
    /// not otherwise see.
    pub fn hide_from_client(&self, headers: &mut Headers) {
        for entered in &self.entered {
            entered.filter.hide_from_client(headers);
        }
    }

    /// Runs the filters on a final response, in reverse order.
    pub fn on_response(&self, context: &ResponseContext<'_>, response: &mut ResponseHead) {
        if !self.reserved_cookies.is_empty() {
            remove_cookies(&mut response.headers, &self.reserved_cookies);
        }
        for cookie in &self.cookies {
            response.headers.append("Set-Cookie", cookie);
        }
        for entered in self.entered.iter().rev() {
            entered.filter.on_response(context, response);
        }
    }

    fn enter(&mut self, wanted: &FilterRef, filter: Arc<dyn Filter>) {
        self.entered.push(ChainEntry {
            wanted: wanted.clone(),
            filter,
            identity: Vec::new(),
        });
    }

    fn has(&self, wanted: &FilterRef) -> bool {
        self.entered.iter().any(|entered| entered.wanted == *wanted)
    }
}

/// Whether a `Set-Cookie` line sets a cookie with one of these names.
pub(super) fn sets_cookie(line: &[u8], names: &[String]) -> bool {
    let name = line.split(|byte| *byte == b'=').next().unwrap_or_default();
    names.iter().any(|it| it.as_bytes() == name.trim_ascii())
}

fn remove_cookies(headers: &mut Headers, names: &[String]) {
    let lines = headers.get_all("Set-Cookie");
    let kept = lines.filter(|line| !sets_cookie(line, names));
    let kept = Vec::from_iter(kept.map(<[u8]>::to_vec));
    headers.remove("Set-Cookie");
    for line in kept {
        headers.append("Set-Cookie", line);
    }
}

fn set_identity(identity: &Identity, headers: &mut Headers) {
    for (name, values) in identity {
        set_headers::replace(headers, name, values);
    }
}
