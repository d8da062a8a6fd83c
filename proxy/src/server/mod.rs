//! The running process: its parts, its sockets, and its life from start to shutdown.
//!
//! `tagway run` and `tagway demo` call [`Server::start`] (in `start.rs`) and then
//! [`Server::run_until_stopped`] (in `shutdown.rs`). Requests are served on a runtime of their own,
//! so that no catalog change, scrape or reload can delay them.

mod certificates;
mod consul_registration;
mod control_plane;
mod engine_hooks;
mod handover;
mod input_watch;
mod listeners;
mod liveness;
mod reload;
mod shutdown;
mod signals;
mod sockets;
mod sources;
mod start;
mod state_folder;
mod state_transfer;
mod systemd;
mod traces;
mod udp_handover;
mod udp_sockets;

use std::sync::Arc;
use std::time::Duration;

use tagway_config::Config;
use tagway_engine::listener::Signal;
use tagway_engine::telemetry::Log;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use handover::state_folder_owner;
pub use reload::ConfigSource;
pub use sources::Sources;
pub use tagway_engine::tls::install_default_crypto_provider;

use crate::admin::Admin;
use consul_registration::ConsulRegistration;
use handover::Handover;
use signals::StopSignals;
use sockets::Sockets;
use state_folder::StateFolder;
use state_transfer::StateSender;
use systemd::Systemd;

/// How long a process that starts beside another waits for its routes. Without routes, it would
/// serve clients worse than the other process does.
const ROUTES_LOAD_TIMEOUT: Duration = Duration::from_secs(10);

/// A started proxy, with everything that is needed to stop it in order.
pub struct Server {
    pub admin: Arc<Admin>,
    /// The tasks that must run for the life of the process. If one ends, the process exits.
    tasks: JoinSet<()>,
    signals: StopSignals,
    sockets: Sockets,
    handover: Handover,
    state_sender: StateSender,
    state_folder: StateFolder,
    consul_registration: Option<ConsulRegistration>,
    systemd: Arc<Systemd>,
    /// Sends GOAWAY to HTTP/2 clients, so that they reconnect elsewhere.
    goaway: Arc<Signal>,
    /// Makes this replica give up the leadership of rollouts.
    stop_leading: CancellationToken,
    stop_accepting: Arc<Signal>,
    /// Tracks the accept loops and their client connections.
    connections: TaskTracker,
    stop_admin: CancellationToken,
    /// Tracks the admin listener and its connections.
    admin_connections: TaskTracker,
}

/// Starts the log and both runtimes. `main` runs on the control plane's runtime, and receives a
/// handle to the data plane's.
pub fn with_runtimes(
    config: &Config,
    main: impl AsyncFnOnce(Handle) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let _log = Log::start(config.startup.log.format)?;
    let threads = config
        .startup
        .threads
        .map_or_else(std::thread::available_parallelism, Ok)?;
    let runtime = |name, threads| {
        Builder::new_multi_thread()
            .thread_name(name)
            .worker_threads(threads)
            .enable_all()
            .build()
    };
    let control = runtime("control", 2)?;
    let data = runtime("data", threads.get())?;
    let result = control.block_on(main(data.handle().clone()));
    data.shutdown_background();
    control.shutdown_background();
    result
}
