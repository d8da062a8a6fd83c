//! The network between one replica and one server, and what can go wrong on it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use fastrand::Rng;
use futures::future::BoxFuture;
use futures::{StreamExt, stream};
use http::Method;
use reqwest::{Request, Response};
use tagway_discovery::ServerModel;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::history;
use super::models::api::{Body, Call, Reply};
use super::world::{Server, World};

const RESET: &str = "connection reset by peer";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trouble {
    /// New connections are refused.
    Down,
    /// Nothing that is sent meanwhile is ever answered.
    Silent,
    Slow,
    /// Blocking queries and streams get a 500, while plain reads work.
    WatchesFail,
    WritesAreRefused,
    /// A write takes effect, and its answer does not arrive.
    AnswersAreLost,
}

/// The state of a host's path to a server.
#[derive(Default)]
pub struct Wire {
    pub troubles: Vec<Trouble>,
    open: Vec<Weak<Connection>>,
}

struct Connection {
    /// Differs between connections, and is the same in each run of a seed.
    dice: u64,
    is_watch: bool,
    hung: CancellationToken,
    reset: CancellationToken,
}

impl Wire {
    /// The watches that `dice` picks, about two in three, are never answered.
    pub fn hang_some_watches(&mut self, dice: u64) {
        let picked = |it: &Arc<Connection>| Rng::with_seed(it.dice ^ dice).u8(..3) > 0;
        for watch in self.connections().filter(|it| it.is_watch).filter(picked) {
            watch.hung.cancel();
        }
    }

    pub fn hang_all(&mut self) {
        self.connections().for_each(|it| it.hung.cancel());
    }

    pub fn reset_all(&mut self) {
        self.connections().for_each(|it| it.reset.cancel());
    }

    pub fn reset_hung(&mut self) {
        let hung = self.connections().filter(|it| it.hung.is_cancelled());
        hung.for_each(|it| it.reset.cancel());
    }

    pub fn has_hung_watch(&mut self) -> bool {
        self.connections().any(|it| it.hung.is_cancelled())
    }

    fn connections(&mut self) -> impl Iterator<Item = Arc<Connection>> {
        self.open.retain(|connection| connection.strong_count() > 0);
        self.open.iter().filter_map(Weak::upgrade)
    }
}

impl Connection {
    /// Passes on what `work` yields, unless the connection hangs or is reset first.
    async fn carry<T>(&self, work: impl Future<Output = T>) -> Result<T, String> {
        let delivered = async {
            let result = work.await;
            if self.hung.is_cancelled() {
                std::future::pending::<()>().await;
            }
            result
        };
        let outcome = self.reset.run_until_cancelled(delivered).await;
        outcome.ok_or_else(|| RESET.to_owned())
    }
}

#[derive(Clone)]
pub struct Link {
    world: Arc<World>,
    host: usize,
    server: Server,
    opened: Instant,
}

impl ServerModel for Link {
    fn answer(&self, request: Request) -> BoxFuture<'static, Result<Response, String>> {
        let link = self.clone();
        Box::pin(async move {
            let reply = link.exchange(&request).await;
            if link.world.traces_requests {
                link.trace(&request, &reply);
            }
            reply.map(Reply::into_response)
        })
    }
}

impl Link {
    pub fn new(world: Arc<World>, host: usize, server: Server) -> Self {
        Self {
            world,
            host,
            server,
            opened: Instant::now(),
        }
    }

    async fn exchange(&self, request: &Request) -> Result<Reply, String> {
        let call = Call::new(request);
        // By what is asked and when, so that the order of requests within an instant does not matter.
        let moment = self.opened.elapsed().as_millis() as u64 * 8 + self.host as u64;
        let seed = self.world.setup.seed.rotate_left(32) ^ moment;
        let mut rng = Rng::with_seed(xxh3_64_with_seed(request.url().as_str().as_bytes(), seed));
        let connection = Arc::new(Connection {
            dice: rng.u64(..),
            is_watch: call.blocks_after().is_some() || call.path == "event/stream",
            hung: CancellationToken::new(),
            reset: CancellationToken::new(),
        });
        let troubles = {
            let mut wire = self.world.hosts[self.host].wire(self.server).lock();
            wire.open.push(Arc::downgrade(&connection));
            wire.troubles.clone()
        };
        let has = |trouble| troubles.contains(&trouble);
        let longest_latency = if has(Trouble::Slow) { 200 } else { 6 };
        let [there, back] = [(); 2].map(|()| Duration::from_millis(rng.u64(1..=longest_latency)));
        if has(Trouble::Silent) {
            connection.hung.cancel();
        }
        connection.carry(sleep(there)).await?;
        if has(Trouble::Down) {
            return Err("connection refused".into());
        }
        let is_write = is_write(&call);
        let is_refused = has(Trouble::WatchesFail) && connection.is_watch
            || has(Trouble::WritesAreRefused) && is_write;
        if is_refused {
            return Ok(Reply::text(500, "rpc error: the server is unwell"));
        }
        let loses_answer = has(Trouble::AnswersAreLost) && is_write && rng.u8(..4) > 0;
        let answered = async {
            let reply = self.ask_server(&call).await;
            if is_write {
                history::record_write(&self.world, self.host, !loses_answer);
            }
            sleep(back).await;
            reply
        };
        let mut reply = connection.carry(answered).await?;
        if loses_answer {
            return Err(RESET.into());
        }
        if let Body::Stream(chunks) = reply.body {
            let carried = stream::unfold((chunks, connection), async |(mut chunks, connection)| {
                let chunk = connection.carry(chunks.next()).await.transpose()?;
                Some((chunk.and_then(|chunk| chunk), (chunks, connection)))
            });
            reply.body = Body::Stream(carried.boxed());
        }
        Ok(reply)
    }

    async fn ask_server(&self, call: &Call) -> Reply {
        match (self.server, &self.world.consul, &self.world.nomad) {
            (Server::Consul, Some(consul), _) => consul.answer(self.host, call).await,
            (Server::Nomad, _, Some(nomad)) => nomad.answer(call).await,
            _ => unreachable!("a replica is configured only for the servers that exist"),
        }
    }

    fn trace(&self, request: &Request, reply: &Result<Reply, String>) {
        let outcome = match reply {
            Ok(reply) => {
                let index = reply.headers.iter().find(|it| it.0.ends_with("-index"));
                format!(
                    "{} index {}",
                    reply.status,
                    index.map_or("none", |it| &it.1)
                )
            }
            Err(cause) => cause.clone(),
        };
        let (name, url) = (&self.world.hosts[self.host].name, request.url());
        let (method, path, query) = (request.method(), url.path(), url.query().unwrap_or(""));
        self.world.log(format_args!(
            "    {name} {method} {path}?{query}: {outcome}"
        ));
    }
}

/// Consul takes a transaction by PUT even if it only reads.
fn is_write(call: &Call) -> bool {
    if call.path != "txn" {
        return call.method != Method::GET;
    }
    let operations = call.json();
    let mut operations = operations.as_array().into_iter().flatten();
    operations.any(|it| !it["KV"]["Verb"].as_str().unwrap_or("").starts_with("get"))
}
