//! Holds an instance's final response back by its status, before the client has seen any of it.
//!
//! A 404 for an asset gives way to another version's response, and a status that an `errors` filter
//! names gives way to a page. If neither can be had, the relay goes on with the held response.

use std::future::poll_fn;
use std::time::Instant;

use http::StatusCode;
use tagway_wire::{BodyLength, ResponseHead};

use super::{Relay, RelayOutcome, UploadState};
use crate::http::{assets, errors, respond, subrequest};
use crate::routing::Picked;
use crate::transport::Timer;
use crate::upstream::Outcome;

/// A final response head that has not been sent to the client. Its body is still unread.
pub(super) struct HeldResponse {
    pub head: ResponseHead,
    pub length: BodyLength,
}

impl Relay<'_, '_> {
    pub(super) fn holds_back(&self, status: StatusCode) -> bool {
        self.is_missing_asset(status)
            || errors::filter_for(self.exchange, self.request, status).is_some()
    }

    fn is_missing_asset(&self, status: StatusCode) -> bool {
        self.is_asset && status == StatusCode::NOT_FOUND
    }

    /// Runs the rest of an attempt whose response is held.
    pub(super) async fn resume(
        &mut self,
        mut held: HeldResponse,
        timer: &mut Timer,
    ) -> RelayOutcome {
        let status = held.head.status;
        let is_missing_asset = self.is_missing_asset(status);
        // A quick 404 for another version's file says nothing about how well this version works.
        if is_missing_asset && let Some(observation) = self.exchange.observation.take() {
            observation.discard();
        }
        self.exchange
            .record_held_response(status.as_u16(), self.now);
        self.record_answer(status);

        if is_missing_asset && let Some(found) = self.find_asset().await {
            held = found;
        } else if let Some(mut page) =
            errors::page_for(self.exchange, self.request, &held.head).await
        {
            self.exchange.record_outcome(Outcome::Served, self.now);
            self.exchange.end_answered_span();
            page.cause = self.exchange.summary.cause;
            respond::send_reply(self.exchange, self.downstream, self.request, page).await;
            return RelayOutcome::Replaced;
        }

        self.now = Instant::now();
        self.last_activity = self.now;
        let mut ended = self.forward_head(held.head, held.length);
        if ended.is_ok() {
            ended = poll_fn(|cx| self.poll(timer, cx)).await;
        }
        match ended {
            Ok(()) => self.finish(),
            Err(stop) => self.stop(stop).await,
        }
    }

    /// Searches the other versions. If one has the asset, the relay goes on with its instance.
    async fn find_asset(&mut self) -> Option<HeldResponse> {
        let body = self.body.whole()?.clone();
        let first = self.exchange.endpoint()?.clone();
        let found = assets::search(self.exchange, self.request, &body).await?;
        let (mut head, length) = (found.answer.head, found.answer.length);
        // A cookie from the other version could move the user to it.
        head.headers.remove("Set-Cookie");

        let unwanted = std::mem::replace(self.upstream, found.answer.upstream);
        subrequest::discard(self.exchange, unwanted, &first).await;
        self.upload = UploadState::Finished;
        let picked = Picked {
            endpoint: found.instance.endpoint,
            spec: found.instance.spec,
            cohort: None,
        };
        self.exchange
            .hand_over(picked, found.version.counters, found.answer.lease);
        Some(HeldResponse { head, length })
    }
}
