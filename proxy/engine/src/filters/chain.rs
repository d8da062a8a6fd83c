//! The filters of one request, and the order in which they run.

use std::net::IpAddr;
use std::sync::Arc;

use http::HeaderName;
use tagway_config::FilterRef;
use tagway_wire::{Headers, RequestHead, ResponseHead};

use super::hashing::ServiceHashing;
use super::in_flight::Permit;
use super::{
    Filter, FilterContext, Filters, ForwardContext, Mirror, Next, ResponseContext, set_headers,
};
use crate::client::Client;
use crate::reply::{ProxyError, Reply};

/// Headers for the instance that say what a guard has learnt. One with no value is removed.
type Identity = Vec<(HeaderName, Vec<Vec<u8>>)>;

/// Empty, it allocates nothing.
#[derive(Default)]
pub struct Chain {
    /// The filters that have seen the request, in order.
    entered: Vec<Entered>,
    /// Guards that the request passed on its way to an instance that was then not used.
    passed_earlier: Vec<Entered>,
    /// From the config file's guards. It is set before any filter edits the request.
    pub(super) identity: Identity,
    /// Cookies that guards have for the client.
    pub(super) cookies: Vec<Vec<u8>>,
    pub(super) permits: Vec<Permit>,
    pub directives: Directives,
}

/// The filters' orders to the engine, since they reach no instance and no body themselves.
#[derive(Default)]
pub struct Directives {
    /// In bytes.
    pub body_limit: Option<u64>,
    pub compression: bool,
    /// The affinity token of the instance to return to.
    pub sticky_instance: Option<u64>,
    pub mirrors: Vec<Mirror>,
}

struct Entered {
    wanted: FilterRef,
    filter: Arc<dyn Filter>,
    /// From a tag's guard. It is set at the guard's place in the chain, so no earlier edit undoes it.
    identity: Identity,
}

impl Chain {
    /// Runs `wanted` in order, until one answers. Returns whether any of them waited.
    ///
    /// It may be called again with another instance's filters, which then replace the first ones. A
    /// guard never runs twice. `redirecting` says that the request is about to be sent on to HTTPS.
    /// `service` is charged for the passwords that are checked.
    pub async fn run(
        &mut self,
        filters: &Filters,
        wanted: &[&FilterRef],
        request: &RequestHead,
        client: &Client,
        service: &str,
        redirecting: bool,
    ) -> Result<bool, Reply> {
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
            if redirecting && filter.asks_for_credentials() {
                continue;
            }
            let known = self.identity.len();
            self.enter(wanted, filter.clone());
            let chain = &mut *self;
            if let Next::Wait(decision) = filter.on_request(FilterContext {
                request,
                client,
                chain,
                hashing: ServiceHashing {
                    hashing: &filters.hashing,
                    service,
                },
            })? {
                waited = true;
                decision.await?;
            }
            if let (FilterRef::Inline(_), Some(entered)) = (wanted, self.entered.last_mut()) {
                entered.identity = self.identity.split_off(known);
            }
        }
        Ok(waited)
    }

    /// Whether the guards among `wanted` let a TCP connection in. A guard never runs twice.
    pub fn admits(&mut self, filters: &Filters, wanted: &[&FilterRef], client: IpAddr) -> bool {
        for &guard in wanted {
            if guard.is_guard() && !self.has(guard) {
                match filters.get(guard) {
                    Some(filter) if filter.admits(client) => self.enter(guard, filter),
                    _ => return false,
                }
            }
        }
        true
    }

    /// A retry or a mirror may come to another instance, but never past a guard that it has not met.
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

    /// Some servers merge trailers into the headers, so a client must not state an identity there.
    pub fn on_request_trailers(&self, trailers: &mut Headers) {
        let of_tags = self.entered.iter().flat_map(|entered| &entered.identity);
        for (name, _) in self.identity.iter().chain(of_tags) {
            trailers.retain(|sent| !sent.is_cgi_alias_of(name.into()));
        }
        for entered in &self.entered {
            entered.filter.on_request_trailers(trailers);
        }
    }

    /// For interim responses and a response's trailers, which filters do not otherwise see.
    pub fn hide_from_client(&self, headers: &mut Headers) {
        for entered in &self.entered {
            entered.filter.hide_from_client(headers);
        }
    }

    pub fn on_response(&self, context: &ResponseContext<'_>, response: &mut ResponseHead) {
        for cookie in &self.cookies {
            response.headers.append("Set-Cookie", cookie);
        }
        for entered in self.entered.iter().rev() {
            entered.filter.on_response(context, response);
        }
    }

    fn enter(&mut self, wanted: &FilterRef, filter: Arc<dyn Filter>) {
        self.entered.push(Entered {
            wanted: wanted.clone(),
            filter,
            identity: Vec::new(),
        });
    }

    fn has(&self, wanted: &FilterRef) -> bool {
        self.entered.iter().any(|entered| entered.wanted == *wanted)
    }
}

fn set_identity(identity: &Identity, headers: &mut Headers) {
    for (name, values) in identity {
        set_headers::replace(headers, name, values);
    }
}
