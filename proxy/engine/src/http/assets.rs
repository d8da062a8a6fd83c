//! Looks for an asset on a service's other versions, after one instance has answered 404.
//!
//! The relay holds that 404 back meanwhile. Whatever goes wrong here, the client gets it after all.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Method, StatusCode};
use tagway_wire::RequestHead;
use tokio::time::timeout_at;

use super::subrequest::{self, Answer};
use super::{outgoing, upgrade};
use crate::exchange::Exchange;
use crate::headers::uses_connection_auth;
use crate::reply::ProxyError;
use crate::routing::{Assets, Target, Version};
use crate::telemetry::traces::Destination;
use crate::telemetry::{AssetFallback, AssetOutcome};
use crate::transport::ByteQueue;
use crate::upstream::{Endpoint, WeightedEndpoint};

/// How many other instances one request may ask.
const MAX_ATTEMPTS: u32 = 4;
/// How long one instance may take to begin its response.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long all of them may take together.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(5);

/// An instance to ask, with its version.
type Candidate<'a> = (&'a Version, &'a WeightedEndpoint);

/// Whether a 404 for this request is tried on other versions. A prefix may name the path that the
/// client sent, or the path that the instance gets.
pub fn is_asset(exchange: &Exchange<'_>, request: &RequestHead, outgoing: &RequestHead) -> bool {
    let Some(assets) = assets_of(exchange) else {
        return false;
    };
    matches!(request.method, Method::GET | Method::HEAD)
        && (assets.covers(request.path()) || assets.covers(outgoing.path()))
        && !upgrade::is_requested(request)
        && !uses_connection_auth(&outgoing.headers)
}

/// Remembers that the current instance has the asset, if its response says so.
pub fn remember(exchange: &Exchange<'_>, request: &RequestHead, status: StatusCode) {
    if has_asset(status)
        && let (Some(assets), Some(endpoint)) = (assets_of(exchange), exchange.endpoint())
    {
        assets.memory.record_hit(hit_key(assets, request), endpoint);
    }
}

fn assets_of<'e>(exchange: &'e Exchange<'_>) -> Option<&'e Assets> {
    exchange.dispatch.as_ref()?.target.assets.as_deref()
}

fn has_asset(status: StatusCode) -> bool {
    status.is_success() || status == StatusCode::NOT_MODIFIED
}

fn hit_key(assets: &Assets, request: &RequestHead) -> u64 {
    assets.memory.key((request.host(), request.path()))
}

/// Another version's response, which has the asset.
pub struct Found {
    pub answer: Answer,
    pub version: Version,
    pub instance: WeightedEndpoint,
}

/// Asks other versions for the asset, and records how that went.
pub async fn search(
    exchange: &mut Exchange<'_>,
    request: &RequestHead,
    body: &ByteQueue,
) -> Option<Found> {
    let target = exchange.dispatch.as_ref()?.target.clone();
    let first = exchange.endpoint()?.clone();
    let mut search = Search {
        exchange,
        request,
        body,
        target: &target,
        assets: target.assets.as_deref()?,
        attempts: 0,
    };
    let result = search.run(&first).await;
    let attempts = search.attempts;
    let outcome = result
        .as_ref()
        .err()
        .copied()
        .unwrap_or(AssetOutcome::Found);
    exchange.counters().asset_fallbacks[outcome as usize].add(1);
    exchange.summary.asset_fallback = Some(Box::new(AssetFallback {
        outcome,
        first_instance: first.key.id.clone(),
        attempts,
    }));
    result.ok()
}

/// The state of one request's search.
struct Search<'s, 'e> {
    exchange: &'s mut Exchange<'e>,
    request: &'s RequestHead,
    body: &'s ByteQueue,
    target: &'s Target,
    assets: &'s Assets,
    attempts: u32,
}

impl<'s> Search<'s, '_> {
    /// Decides whether the search is worth its cost, and if so makes it.
    async fn run(&mut self, first: &Arc<Endpoint>) -> Result<Found, AssetOutcome> {
        let (assets, request, now) = (self.assets, self.request, Instant::now());
        let (memory, client) = (&assets.memory, self.exchange.client.address);
        let mut candidates = self.candidates(first, now);
        if candidates.is_empty() {
            return Err(AssetOutcome::Missing);
        }
        let hit = hit_key(assets, request);
        // A miss holds only for the same instances, so a new version is asked at once.
        let incarnations = candidates.iter().map(|(_, it)| it.endpoint.incarnation);
        let instances = incarnations.fold(first.incarnation, u64::wrapping_add);
        let miss = memory.key((hit, &request.method, request.query(), instances));

        let _permit = match memory.last_endpoint(hit) {
            Some(last_endpoint) => {
                candidates.sort_by_key(|(_, it)| !last_endpoint.is(&it.endpoint));
                None
            }
            None if memory.is_recent_miss(miss, now) => return Err(AssetOutcome::Missing),
            None => Some(memory.admit(client, now).ok_or(AssetOutcome::OverBudget)?),
        };
        let result = self.ask_in_turn(candidates).await;
        if let Err(outcome) = result {
            memory.forget_hit(hit);
            memory.charge(client, self.attempts, Instant::now());
            if outcome == AssetOutcome::Missing {
                memory.record_miss(miss, Instant::now());
            }
        }
        result
    }

    /// The instances that may be asked: the best of each version, then the second best, and so on.
    fn candidates(&self, first: &Arc<Endpoint>, now: Instant) -> Vec<Candidate<'s>> {
        let (exchange, assets) = (&*self.exchange, self.assets);
        let requested = exchange.requested_pool.as_ref();
        let requested = requested.and_then(|pool| self.target.named_pool(pool));
        // Weights in other proxies' tags can take a pool's share after the versions are listed.
        let has_share = |version: &Version| {
            let mut shares = self.target.weighted();
            version.until.is_some() || shares.any(|share| share.pool.name == version.pool)
        };
        let mut ranked = Vec::new();
        for version in assets.versions_at(now) {
            if has_share(version) && requested.is_none_or(|pool| pool.name == version.pool) {
                let mut others = version.others_than(first);
                others.retain(|it| exchange.chain.has_passed_guards(&it.spec.filters));
                let others = others.into_iter().map(|instance| (version, instance));
                ranked.extend(others.enumerate());
            }
        }
        ranked.sort_by_key(|(rank, _)| *rank);
        ranked.into_iter().map(|(_, candidate)| candidate).collect()
    }

    async fn ask_in_turn(&mut self, candidates: Vec<Candidate<'s>>) -> Result<Found, AssetOutcome> {
        let deadline = Instant::now() + SEARCH_TIMEOUT;
        let mut outcome = AssetOutcome::Missing;
        // One 404 speaks for all the instances of a job's version.
        let mut lacking: Vec<&Version> = Vec::new();
        for (version, instance) in candidates {
            if self.attempts == MAX_ATTEMPTS || Instant::now() >= deadline {
                break;
            }
            if lacking.iter().any(|it| std::ptr::eq(*it, version)) {
                continue;
            }
            let Some(answer) = self.ask(version, instance, deadline).await else {
                outcome = AssetOutcome::Failed;
                continue;
            };
            if has_asset(answer.head.status) {
                return Ok(Found {
                    answer,
                    version: version.clone(),
                    instance: instance.clone(),
                });
            }
            if answer.head.status.is_server_error() {
                outcome = AssetOutcome::Failed;
            } else if version.job.is_some() {
                lacking.push(version);
            }
            self.exchange.end_answered_span();
            subrequest::discard(self.exchange, answer.upstream, &instance.endpoint).await;
        }
        Err(outcome)
    }

    /// Makes one attempt, in a span of its own. `None` if the instance gave no response.
    async fn ask(
        &mut self,
        version: &Version,
        instance: &WeightedEndpoint,
        deadline: Instant,
    ) -> Option<Answer> {
        let (exchange, request) = (&mut *self.exchange, self.request);
        let (endpoint, forwarding) = (&instance.endpoint, &instance.spec.forwarding);
        if endpoint.in_flight() >= exchange.config().upstream.max_requests.get() {
            return None;
        }
        let mut outgoing = outgoing::for_instance(exchange, request, endpoint, forwarding).ok()?;
        self.attempts += 1;
        exchange.end_answered_span();
        if let Some(trace) = &mut exchange.client.trace {
            let to = Destination {
                route: &self.target.spec.matcher,
                service: &self.target.service,
                pool: Some(&version.pool),
                instance: Some((endpoint.key.id.as_str(), endpoint.addresses.preferred())),
                protocol: forwarding.protocol,
            };
            let query = request.query().unwrap_or_default();
            trace.begin_attempt(&to, request.method.as_str(), request.path(), query);
            trace.send_attempt(&mut outgoing);
        }
        let deadline = deadline.min(Instant::now() + ATTEMPT_TIMEOUT);
        let sending = subrequest::send(exchange, instance, outgoing, self.body);
        let sent = timeout_at(deadline.into(), sending).await;
        match sent.unwrap_or(Err(ProxyError::RESPONSE_TIMEOUT)) {
            Ok(answer) => {
                if let Some(trace) = &mut exchange.client.trace {
                    trace.record_response(answer.head.status.as_u16());
                }
                Some(answer)
            }
            Err(error) => {
                let (service, instance) = (&*self.target.service, &endpoint.key.id);
                tracing::debug!(service, instance, %error, "an asset could not be asked for");
                exchange.end_attempt_span(error);
                None
            }
        }
    }
}
