//! Traffic that keeps count of who answered and what failed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use parking_lot::Mutex;
use reqwest::{Method, RequestBuilder};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::app::{DELAY_HEADER, POST_ID_HEADER};
use super::{Reply, eventually};

const CONNECTIONS: usize = 4;
const MAX_REQUESTS_EACH: usize = 50_000;
/// The pause between requests, which leaves a small machine some time for the tests alongside.
const PAUSE: Duration = Duration::from_millis(1);
const SLOW_MILLISECONDS: u64 = 400;

/// The results of a `Load`: which backends answered, and which requests failed.
#[derive(Debug, Default)]
pub struct Tally {
    /// Replies with a 2xx status, by backend.
    pub answers: BTreeMap<String, usize>,
    /// A description of each failure, which starts with the request's method.
    pub failures: Vec<String>,
    /// The ids of the POSTs that succeeded.
    pub posts: Vec<String>,
}

impl Tally {
    pub fn total(&self) -> usize {
        self.answers.values().sum::<usize>() + self.failures.len()
    }

    /// The answers from backends whose names start with `prefix`.
    pub fn count(&self, prefix: &str) -> usize {
        let matching = self
            .answers
            .iter()
            .filter(|(name, _)| name.starts_with(prefix));
        matching.map(|(_, count)| count).sum()
    }

    /// The names of the backends that answered, in alphabetical order.
    pub fn backends(&self) -> Vec<&str> {
        self.answers.keys().map(String::as_str).collect()
    }

    #[track_caller]
    pub fn assert_no_failures(&self) {
        if let Some(first) = self.failures.first() {
            panic!(
                "{} of {} failed, first: {first}",
                self.failures.len(),
                self.total()
            );
        }
    }

    /// Allows five standard deviations, which chance exceeds less than once in a million runs.
    #[track_caller]
    pub fn assert_share(&self, prefix: &str, percent: f64) {
        self.assert_no_failures();
        let (total, share) = (self.total() as f64, percent / 100.0);
        let allowed = 5.0 * (total * share * (1.0 - share)).sqrt();
        let off = (self.count(prefix) as f64 - total * share).abs();
        assert!(
            off <= allowed,
            "{prefix} should have {percent}%: {:?}",
            self.answers
        );
    }

    /// Sends `request`, and records what came of it.
    pub async fn send(tally: &Mutex<Self>, request: RequestBuilder) {
        let head = request.try_clone().unwrap().build().unwrap();
        let outcome = Reply::to(request).await;
        let mut tally = tally.lock();
        match outcome {
            Ok(reply) if (200..300).contains(&reply.status) => {
                *tally.answers.entry(reply.answerer()).or_default() += 1;
                let id = head.headers().get(POST_ID_HEADER);
                tally.posts.extend(id.map(|id| id.to_str().unwrap().into()));
            }
            failure => tally
                .failures
                .push(format!("{} {failure:?}", head.method())),
        }
    }
}

/// The kind of request that a `Load` sends to an `App`.
#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Plain,
    Slow,
    Post,
    SlowPost,
}

impl Kind {
    pub fn of(self, request: &RequestBuilder) -> RequestBuilder {
        let request = request.try_clone().unwrap();
        match self {
            Self::Plain => request,
            Self::Slow => request.header(DELAY_HEADER, SLOW_MILLISECONDS),
            Self::Post => {
                let (client, request) = request.build_split();
                let mut request = request.unwrap();
                *request.method_mut() = Method::POST;
                RequestBuilder::from_parts(client, request)
                    .header(POST_ID_HEADER, format!("{:032x}", fastrand::u128(..)))
                    .body("an order")
            }
            Self::SlowPost => Self::Slow.of(&Self::Post.of(&request)),
        }
    }
}

/// Repeats requests over a few connections, in the background.
pub struct Load {
    tally: Arc<Mutex<Tally>>,
    stop: CancellationToken,
    workers: Vec<AbortOnDropHandle<()>>,
}

impl Load {
    pub fn start(request: RequestBuilder) -> Self {
        Self::of(request, &[Kind::Plain; CONNECTIONS])
    }

    /// Short and slow GETs and POSTs, all made from the GET `request`.
    pub fn mixed(request: RequestBuilder) -> Self {
        use Kind::{Plain, Post, Slow, SlowPost};
        Self::of(
            request,
            &[Plain, Plain, Slow, Slow, Slow, Post, SlowPost, SlowPost],
        )
    }

    /// Short and slow GETs: what can be retried when an app dies in the middle of it.
    pub fn mixed_gets(request: RequestBuilder) -> Self {
        use Kind::{Plain, Slow};
        Self::of(request, &[Plain, Plain, Slow, Slow, Slow, Slow, Slow, Slow])
    }

    /// Starts a load with one connection for each of `kinds`.
    pub fn of(request: RequestBuilder, kinds: &[Kind]) -> Self {
        Self::bounded(request, kinds, MAX_REQUESTS_EACH)
    }

    /// Sends `request` about `count` times: the count is rounded up to suit the connections.
    pub async fn sample(request: RequestBuilder, count: usize) -> Tally {
        Self::bounded(
            request,
            &[Kind::Plain; CONNECTIONS],
            count.div_ceil(CONNECTIONS),
        )
        .join()
        .await
    }

    /// Waits until `count` more requests have ended.
    pub async fn advance(&self, count: usize) {
        let target = self.tally.lock().total() + count;
        eventually("the load to advance", async || {
            self.tally.lock().total() >= target
        })
        .await;
    }

    /// Waits for one more answer from a backend whose name starts with `prefix`.
    pub async fn reaches(&self, prefix: &str) {
        let before = self.tally.lock().count(prefix);
        let what = format!("the load to reach {prefix}");
        eventually(&what, async || self.tally.lock().count(prefix) > before).await;
    }

    #[track_caller]
    pub fn assert_no_failures(&self) {
        self.tally.lock().assert_no_failures();
    }

    /// Lets the requests in flight end, and counts them too.
    pub async fn finish(self) -> Tally {
        let ran_out = self.workers.iter().any(AbortOnDropHandle::is_finished);
        assert!(!ran_out, "the load reached its bound before the test ended");
        self.stop.cancel();
        self.join().await
    }

    fn bounded(request: RequestBuilder, kinds: &[Kind], requests_each: usize) -> Self {
        let (tally, stop) = (
            Arc::new(Mutex::new(Tally::default())),
            CancellationToken::new(),
        );
        let worker = |&kind: &Kind| {
            let (request, tally, stop) =
                (request.try_clone().unwrap(), tally.clone(), stop.clone());
            AbortOnDropHandle::new(tokio::spawn(async move {
                for _ in (0..requests_each).take_while(|_| !stop.is_cancelled()) {
                    Tally::send(&tally, kind.of(&request)).await;
                    tokio::time::sleep(PAUSE).await;
                }
            }))
        };
        let workers = kinds.iter().map(worker).collect();
        Self {
            tally,
            stop,
            workers,
        }
    }

    async fn join(self) -> Tally {
        try_join_all(self.workers).await.unwrap();
        std::mem::take(&mut self.tally.lock())
    }
}
