//! UDP routes: reads a listener's datagrams, and sorts them into flows.
//!
//! A *flow* is the datagrams between one client address and one address of a listener. [`serve`]
//! reads the listener's `socket`, and queues each datagram in its flow's `inbox`, which it finds in
//! the `table`. Each flow has a task: `flow` routes it through an `Exchange`, and `relay` passes
//! datagrams both ways on an `upstream` socket of its own.

mod datagram;
mod flow;
mod inbox;
mod relay;
mod socket;
mod table;
mod upstream;

use std::io;
use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::io::Interest;
use tokio::task::yield_now;
use tokio::time::sleep;

pub use table::Flows;

use crate::listener::ListenerContext;
use datagram::{Datagram, DropReason, with_buffer};
use inbox::Inbox;
use socket::{FlowKey, ListeningSocket};

/// How many datagrams a task handles before it lets others run.
const BATCH_SIZE: usize = 16;
/// The most batches that are read after a stop. A successor shares the socket, so it may never be
/// empty.
const BATCHES_AFTER_STOP: usize = 1024;
/// How often idle flows are told of a new table. A busy flow notices it at its next datagram.
const TABLE_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// The state that the flows of one listener share.
struct UdpListener {
    context: ListenerContext,
    socket: ListeningSocket,
    flows: Arc<Flows>,
    /// Set once the socket is no longer read. It stays open for replies.
    has_stopped: AtomicBool,
}

/// Returns a future that serves the socket until `stop_accepting` fires, and then serves the
/// datagrams that are still queued. Each flow holds `context` until it has ended.
pub fn serve(
    socket: &UdpSocket,
    context: ListenerContext,
    flows: Arc<Flows>,
) -> io::Result<impl Future<Output = ()> + use<>> {
    let watched = socket.try_clone()?;
    let listener = Arc::new(UdpListener {
        context,
        socket: ListeningSocket::new(socket.try_clone()?)?,
        flows,
        has_stopped: AtomicBool::new(false),
    });
    Ok(async move {
        tokio::select! {
            Err(cause) = listener.receive(watched) => {
                tracing::error!(%cause, name = listener.context.listener.name, "cannot read a UDP listener");
            }
            () = listener.announce_tables() => {}
            () = listener.context.stop_accepting.fired() => {}
        }
        for _ in 0..BATCHES_AFTER_STOP {
            if listener.receive_batch().is_err() {
                break;
            }
            yield_now().await;
        }
        listener.has_stopped.store(true, Ordering::SeqCst);
        listener.wake_flows();
    })
}

impl UdpListener {
    /// Reads datagrams for as long as the runtime can watch the socket.
    async fn receive(self: &Arc<Self>, watched: UdpSocket) -> io::Result<()> {
        let watched = socket::watch(watched, Interest::READABLE)?;
        loop {
            let mut readiness = watched.readable().await?;
            match self.receive_batch() {
                Ok(()) => yield_now().await,
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => readiness.clear_ready(),
                Err(cause) => {
                    tracing::debug!(%cause, "cannot read a datagram");
                    yield_now().await;
                }
            }
        }
    }

    /// Fails with `WouldBlock` if the socket ran empty before the batch was full.
    fn receive_batch(self: &Arc<Self>) -> io::Result<()> {
        with_buffer(|buffer| {
            for _ in 0..BATCH_SIZE {
                let (length, key) = self.socket.receive(buffer)?;
                match Datagram::copy_of(&buffer[..length]) {
                    Some(datagram) => self.deliver(key, datagram),
                    None => self.flows.count_drops(DropReason::QueueFull, 1),
                }
            }
            Ok(())
        })
    }

    /// Queues a datagram for its flow, and starts the flow if it is new.
    fn deliver(self: &Arc<Self>, key: FlowKey, datagram: Datagram) {
        match self.flows.enqueue(key, datagram) {
            Ok(Some(inbox)) => self.start_flow(inbox),
            Ok(None) => {}
            Err(reason) => self.flows.count_drops(reason, 1),
        }
    }

    /// Ends a flow's claim on its inbox. Datagrams that are still there begin a new flow.
    fn release(self: &Arc<Self>, inbox: &Arc<Inbox>) {
        if !self.flows.remove_if_empty(inbox) {
            self.start_flow(inbox.clone());
        }
    }

    fn start_flow(self: &Arc<Self>, inbox: Arc<Inbox>) {
        tokio::spawn(flow::serve(self.clone(), inbox));
    }

    /// Wakes the flows after the table has changed, so that idle ones do not hold up a drain.
    async fn announce_tables(&self) {
        let routes = &self.context.engine.routes;
        let mut announced = routes.load().generation;
        loop {
            sleep(TABLE_CHECK_INTERVAL).await;
            let generation = routes.load().generation;
            if generation != announced {
                announced = generation;
                self.wake_flows();
            }
        }
    }

    fn wake_flows(&self) {
        self.flows.wake_on(self.context.listener.address.port());
    }

    fn has_stopped(&self) -> bool {
        self.has_stopped.load(Ordering::SeqCst)
    }
}
