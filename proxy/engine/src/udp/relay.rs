//! Passes a flow's datagrams to one instance and its replies back, and decides when that ends.
//!
//! UDP has no handshake, so an instance has *accepted* a flow once it has replied, or has not
//! refused in time. A flow that has had a reply is a *session*, for which the instance may hold
//! state, unless it has sent only DNS queries, each of which stands alone.
//!
//! A DNS query is also safe to repeat and always gets a reply. So for DNS, silence is a failure,
//! and the queries that a departing instance leaves unanswered go to another.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use tokio::task::coop::consume_budget;

use super::datagram::{Datagram, DropReason, with_buffer};
use super::inbox::{Evictable, Inbox};
use super::upstream::UpstreamSocket;
use super::{BATCH_SIZE, UdpListener};
use crate::exchange::Exchange;
use crate::reply::ProxyError;
use crate::routing::{Request, Table};
use crate::transport::Timer;
use crate::upstream::{Endpoint, Outcome};

/// How long after a datagram its refusal may come.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);
/// How long after a datagram its reply may come. Resolvers give up after this long.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// The same once tagway is stopping, and for a session whose instance is out of service.
const SHORT_REPLY_TIMEOUT: Duration = Duration::from_secs(2);

/// One attempt of a flow.
pub struct Relay<'a, 'e> {
    listener: &'a Arc<UdpListener>,
    inbox: &'a Arc<Inbox>,
    exchange: &'a mut Exchange<'e>,
    upstream: UpstreamSocket,
    idle_timeout: Duration,
    timer: Timer,
    began: Instant,
    last_sent: Instant,
    last_activity: Instant,
    /// When the first datagram since the last reply was sent.
    silent_since: Option<Instant>,
    sent: u64,
    /// How many replies are due, if each datagram gets one.
    awaited: u64,
    has_replied: bool,
    is_accepted: bool,
    is_dns: bool,
    /// The generation of the table in which the instance was last looked for.
    generation: Option<u64>,
    /// Whether the instance still serves the route in that table.
    is_in_service: bool,
    /// Whether its pool gets new flows in that table.
    has_share: bool,
    /// Whether the pool has lost its share during this flow, as in a promotion or a rollback.
    has_lost_share: bool,
}

impl<'a, 'e> Relay<'a, 'e> {
    pub fn new(
        listener: &'a Arc<UdpListener>,
        inbox: &'a Arc<Inbox>,
        exchange: &'a mut Exchange<'e>,
        upstream: UpstreamSocket,
        idle_timeout: Duration,
    ) -> Self {
        let now = Instant::now();
        Self {
            listener,
            inbox,
            exchange,
            upstream,
            idle_timeout,
            timer: Timer::default(),
            began: now,
            last_sent: now,
            last_activity: now,
            silent_since: None,
            sent: 0,
            awaited: 0,
            has_replied: false,
            is_accepted: false,
            is_dns: true,
            generation: None,
            is_in_service: true,
            has_share: false,
            has_lost_share: false,
        }
    }

    /// Relays the flow to its end, and releases the inbox. Fails if the instance refuses the flow
    /// before it has accepted it. The inbox then has the refused datagrams again.
    pub async fn run(&mut self, request: &Request<'_>) -> Result<(), ProxyError> {
        let relayed = self.relay(request).await;
        if let Err(error) = relayed {
            for datagram in self.take_undelivered().into_iter().rev() {
                self.inbox.put_back(datagram);
            }
            if !self.is_accepted {
                return Err(error);
            }
            self.eject(error);
        }
        self.listener.release(self.inbox);
        if relayed.is_ok() {
            for datagram in self.finish().await {
                self.listener.deliver(self.inbox.key, datagram);
            }
        }
        self.count_flow();
        Ok(())
    }

    /// Waits for the replies that are due, and returns the datagrams for another instance.
    async fn finish(&mut self) -> VecDeque<Datagram> {
        if let Err(error) = self.await_replies().await {
            self.eject(error);
            return self.take_undelivered();
        }
        if self.has_timed_out(Instant::now()) {
            self.record_timeout();
        }
        if self.is_dns && !self.is_in_service {
            return self.upstream.take_kept();
        }
        VecDeque::new()
    }

    /// Passes datagrams both ways until the flow must end.
    async fn relay(&mut self, request: &Request<'_>) -> Result<(), ProxyError> {
        let mut now = self.began;
        loop {
            self.send_batch(now)?;
            // A stop waits for the datagrams that were read before it.
            if self.listener.has_stopped() && self.inbox.is_empty() {
                return Ok(());
            }
            self.inbox.allow_eviction(self.evictable());
            let deadline = self.next_deadline(now);
            tokio::select! {
                () = self.upstream.readable() => self.receive_batch()?,
                () = self.inbox.changed() => {}
                () = poll_fn(|cx| self.timer.poll_until(deadline, cx)) => {}
            }
            consume_budget().await;
            now = Instant::now();
            if self.has_timed_out(now) {
                return Ok(());
            }
            if !self.is_dns && !self.is_accepted && now >= self.began + REFUSAL_TIMEOUT {
                self.accept();
            }
            if !self.is_dns && now >= self.last_sent + REFUSAL_TIMEOUT {
                self.upstream.forget_sent();
            }
            if now >= self.last_sent + REPLY_TIMEOUT {
                self.awaited = 0;
                self.upstream.forget_sent();
            }
            let is_idle = now >= self.last_activity + self.idle_timeout;
            if is_idle || self.inbox.is_evicted() || self.must_move(request, now) {
                return Ok(());
            }
        }
    }

    /// Passes on the replies that are still due after the flow has ended.
    async fn await_replies(&mut self) -> Result<(), ProxyError> {
        while self.awaited > 0 {
            let deadline = self
                .last_reply_time()
                .min(self.last_activity + self.idle_timeout);
            if Instant::now() >= deadline {
                break;
            }
            tokio::select! {
                () = self.upstream.readable() => self.receive_batch()?,
                () = poll_fn(|cx| self.timer.poll_until(deadline, cx)) => {}
            }
            consume_budget().await;
        }
        Ok(())
    }

    /// Until when a flow that has ended waits for its replies.
    fn last_reply_time(&self) -> Instant {
        if self.listener.has_stopped() {
            self.last_sent + SHORT_REPLY_TIMEOUT
        } else if self.is_dns && !self.is_in_service {
            // The instance may have stopped reading, and the client can still use another's reply.
            self.last_activity + REFUSAL_TIMEOUT
        } else if self.has_replied || self.is_dns {
            self.last_sent + REPLY_TIMEOUT
        } else if self.is_in_service {
            // The flow is one-way, and its socket may be needed for a new one.
            self.last_sent + REFUSAL_TIMEOUT
        } else {
            // A young flow may not be one-way after all.
            (self.last_sent + REFUSAL_TIMEOUT).max(self.began + REPLY_TIMEOUT)
        }
    }

    /// When a DNS instance has been silent for too long, unless it replies first.
    fn dns_deadline(&self) -> Option<Instant> {
        let since = self.silent_since.filter(|_| self.is_dns)?;
        Some(since + REPLY_TIMEOUT.min(self.idle_timeout))
    }

    fn has_timed_out(&self, now: Instant) -> bool {
        self.dns_deadline().is_some_and(|deadline| now >= deadline)
    }

    /// Counts each unanswered DNS query as a failed request, and the flow against its instance.
    fn record_timeout(&mut self) {
        let (error, exchange) = (ProxyError::RESPONSE_TIMEOUT, &mut *self.exchange);
        exchange.summary.status = 504;
        exchange.summary.error = Some(error.text);
        exchange.note_cause(error.cause);
        exchange.record_outcome(Outcome::Failed, Instant::now());
        for _ in 0..self.awaited {
            exchange.record_end(REPLY_TIMEOUT.min(self.idle_timeout));
        }
        if !std::mem::replace(&mut self.is_accepted, true) {
            exchange.counters().udp_relayed.add(1);
        }
    }

    fn send_batch(&mut self, now: Instant) -> Result<(), ProxyError> {
        for _ in 0..BATCH_SIZE {
            let Some(datagram) = self.inbox.pop() else {
                return Ok(());
            };
            if let Err(cause) = self.upstream.send(&datagram) {
                if let Some(error) = instance_error(&cause) {
                    self.inbox.put_back(datagram);
                    return Err(error);
                }
                self.count_failed_sends(1 + self.upstream.clear_errors());
                continue;
            }
            (self.last_sent, self.last_activity) = (now, now);
            self.silent_since.get_or_insert(now);
            self.sent += 1;
            self.awaited += 1;
            self.is_dns &= datagram.is_dns_query();
            let (counters, length) = (self.exchange.counters(), datagram.len() as u64);
            counters.datagrams_in.add(1);
            counters.bytes_in.add(length);
            self.exchange.summary.tunnelled_in += length;
            self.upstream.keep(datagram);
        }
        // The rest follows once the replies have had their turn.
        self.inbox.wake();
        Ok(())
    }

    fn receive_batch(&mut self) -> Result<(), ProxyError> {
        for _ in 0..BATCH_SIZE {
            if !self.receive_one()? {
                break;
            }
        }
        Ok(())
    }

    /// Passes one reply on. Returns false if none waits.
    fn receive_one(&mut self) -> Result<bool, ProxyError> {
        with_buffer(|buffer| match self.upstream.receive(buffer) {
            Ok(Some(length)) => {
                self.reply(&buffer[..length]);
                Ok(true)
            }
            Ok(None) => Ok(false),
            Err(cause) => match instance_error(&cause) {
                Some(error) => Err(error),
                None => {
                    self.count_failed_sends(self.upstream.clear_errors());
                    Ok(true)
                }
            },
        })
    }

    fn reply(&mut self, payload: &[u8]) {
        self.last_activity = Instant::now();
        self.silent_since = None;
        self.awaited = self.awaited.saturating_sub(1);
        if self.awaited == 0 {
            self.upstream.forget_sent();
        } else if self.is_dns {
            self.upstream.forget_answered(payload);
        }
        if !self.has_replied {
            self.has_replied = true;
            self.exchange.summary.head_time = Some(self.exchange.started.elapsed());
            self.accept();
            if self.is_dns {
                self.exchange
                    .record_outcome(Outcome::Served, self.last_activity);
            }
        }
        // The client may begin its next flow as soon as it has this reply.
        self.inbox.allow_eviction(self.evictable());
        if self.listener.socket.send(self.inbox.key, payload).is_err() {
            return self.count_failed_sends(1);
        }
        let (counters, length) = (self.exchange.counters(), payload.len() as u64);
        counters.datagrams_out.add(1);
        counters.bytes_out.add(length);
        self.exchange.summary.tunnelled_out += length;
    }

    fn accept(&mut self) {
        self.exchange.record_reachable();
        self.count_flow();
    }

    /// Counts the flow as relayed, once.
    fn count_flow(&mut self) {
        if std::mem::replace(&mut self.is_accepted, true) {
            return;
        }
        let exchange = &mut *self.exchange;
        let until_sent = self.began.saturating_duration_since(exchange.started);
        exchange.summary.status = 200;
        exchange.record_end(exchange.summary.head_time.unwrap_or(until_sent));
        exchange.counters().udp_relayed.add(1);
    }

    fn count_failed_sends(&self, count: usize) {
        let flows = &self.listener.flows;
        flows.count_drops(DropReason::SendFailed, count);
    }

    /// Ejects the instance. The client has seen no failure, since a new flow takes its datagrams.
    fn eject(&mut self, error: ProxyError) {
        self.exchange.record_unreachable(error);
        self.exchange.summary.cause = None;
    }

    /// After a refusal, takes the datagrams to send again, and passes on the replies that came
    /// before it.
    fn take_undelivered(&mut self) -> VecDeque<Datagram> {
        if self.is_dns {
            self.upstream.clear_errors();
            while self.receive_one() != Ok(false) {}
            return self.upstream.take_kept();
        }
        let undelivered = self.upstream.take_undelivered();
        self.count_failed_sends(undelivered.lost);
        while self.receive_one() != Ok(false) {}
        undelivered.datagrams
    }

    fn is_session(&self) -> bool {
        self.has_replied && !self.is_dns
    }

    /// Whether the flow must leave an instance that no longer serves its route, or whose pool has
    /// lost its share. A session stays until the drain is over, or until the instance falls silent.
    fn must_move(&mut self, request: &Request<'_>, now: Instant) -> bool {
        let Some(endpoint) = self.exchange.endpoint() else {
            return true;
        };
        let routes = self.exchange.engine.routes.load();
        if self.generation != Some(routes.generation) {
            self.generation = Some(routes.generation);
            let share = share_of(&routes.table, request, endpoint);
            let had_share = std::mem::replace(&mut self.has_share, share > Some(0.0));
            self.has_lost_share |= had_share && !self.has_share;
            self.is_in_service = share.is_some();
        }
        if self.is_in_service {
            return self.has_lost_share && !self.is_session();
        }
        let is_silent = |since: Instant| now >= since + SHORT_REPLY_TIMEOUT;
        !self.is_session() || self.silent_since.is_some_and(is_silent) || endpoint.sockets.is_cut()
    }

    fn evictable(&self) -> Evictable {
        // One datagram and its reply are more often a whole exchange than the start of a session.
        let is_session = self.is_session() && self.sent > 1;
        let quiet_time = if is_session || (self.is_dns && self.awaited > 0) {
            REPLY_TIMEOUT
        } else if self.awaited > 0 {
            REFUSAL_TIMEOUT
        } else {
            Duration::ZERO
        };
        Evictable {
            is_session,
            from: self.last_activity + quiet_time,
        }
    }

    /// When the passing of time alone next changes something.
    fn next_deadline(&self, now: Instant) -> Instant {
        let idle = self.last_activity + self.idle_timeout;
        let refusal = self.last_sent + REFUSAL_TIMEOUT;
        let refusal = Some(refusal).filter(|it| self.awaited > 0 && now < *it);
        let others = refusal.into_iter().chain(self.dns_deadline());
        others.fold(idle, Instant::min)
    }
}

/// The share of the pool that `endpoint` is in on the flow's route, which is 0 in maintenance.
/// `None` if it is in no pool.
fn share_of(table: &Table, request: &Request<'_>, endpoint: &Arc<Endpoint>) -> Option<f64> {
    let mut largest = None;
    for target in table.find(request).into_iter().flat_map(|it| &it.targets) {
        for share in &target.for_request(request).shares {
            let found = share.pool.find(endpoint.affinity_token);
            if found.is_some_and(|it| it.endpoint.key.address == endpoint.key.address) {
                let is_open = target.weight > 0.0 && !target.turns_away(request);
                let fraction = if is_open { share.fraction } else { 0.0 };
                largest = Some(fraction.max(largest.unwrap_or(0.0)));
            }
        }
    }
    largest
}

/// The error of an instance that cannot be reached. `None` if only one datagram has failed.
fn instance_error(cause: &io::Error) -> Option<ProxyError> {
    match Errno::from_raw(cause.raw_os_error()?) {
        Errno::ECONNREFUSED => Some(ProxyError::CONNECTION_REFUSED),
        Errno::EHOSTUNREACH | Errno::EHOSTDOWN | Errno::ENETUNREACH | Errno::EACCES => {
            Some(ProxyError::UNREACHABLE)
        }
        _ => None,
    }
}
