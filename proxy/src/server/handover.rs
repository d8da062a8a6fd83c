//! Passing the listening sockets to a new process, over a socket in the state folder.
//!
//! 1. The successor sends `REQUEST` and the number of a socket on which it waits.
//! 2. The old process sends its listeners there, and goes on serving.
//! 3. The successor starts to serve, and sends `SERVING`.
//! 4. The old process gives up the control socket, hangs up, and drains.
//!
//! Registrations take a way of their own: see [`super::state_transfer`].

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use tagway_config::Problem;
use tagway_discovery::Feed;
use tagway_engine::listener::descriptors::{NamedSockets, receive, send};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::sockets::Sockets;
use super::state_transfer::{STATE_SOCKET, StateSender};

pub const FOLDER: &str = "handover";
const CONTROL_SOCKET: &str = "control.sock";
/// The number is the version of this exchange.
const REQUEST: &str = "tagway-handover 1 ";
const SERVING: &str = "serving\n";
const MAX_LINE_LEN: u64 = 64;
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// The side of the process that serves.
pub struct Handover {
    folder: Option<PathBuf>,
    feed: Feed,
    state: StateSender,
    control: Option<UnixListener>,
    sockets_are_lent: bool,
}

impl Handover {
    pub fn new(state_dir: Option<&Path>, feed: Feed, state: StateSender) -> Self {
        Self {
            folder: state_dir.map(|state_dir| state_dir.join(FOLDER)),
            feed,
            state,
            control: None,
            sockets_are_lent: false,
        }
    }

    /// Hands over no more. True if another process may be holding our sockets.
    pub fn close(self) -> bool {
        self.sockets_are_lent
    }

    /// Returns once a successor is serving, with its process id. No failure ends the wait.
    pub async fn completed(&mut self, sockets: &Sockets) -> Option<u32> {
        loop {
            let caller = async { self.control.as_ref()?.accept().await.ok() };
            let Some((caller, _)) = caller.await else {
                sleep(RETRY_PAUSE).await;
                self.claim().await;
                continue;
            };
            let mut caller = BufReader::new(caller);
            match self.answer(&mut caller, sockets).await {
                Ok(true) => {
                    // Before hanging up, which tells the successor that the socket is free.
                    self.control = None;
                    let pid = caller.get_ref().peer_cred().ok()?.pid()?;
                    // The id is 0 if the successor is in another PID namespace.
                    return u32::try_from(pid).ok().filter(|pid| *pid > 0);
                }
                Ok(false) => {}
                Err(cause) => tracing::warn!("a hand-over failed, so serving goes on: {cause:#}"),
            }
            self.sockets_are_lent = false;
        }
    }

    /// Listens on the control socket, or lists why it cannot.
    pub async fn claim(&mut self) {
        let (Some(folder), None) = (&self.folder, &self.control) else {
            return;
        };
        let control = listen(folder).await;
        let problem = control.as_ref().err().map(|cause| {
            let folder = folder.display();
            let message = format!("--upgrade cannot replace this process: {folder}: {cause}");
            Problem::new("no-handover", message)
        });
        self.feed.set_problem("handover", problem);
        if let Ok((control, state)) = control {
            self.control = Some(control);
            tokio::spawn(self.state.clone().serve(state));
        }
    }

    /// False for a caller that only looked whether anybody is here.
    async fn answer(
        &mut self,
        caller: &mut BufReader<UnixStream>,
        sockets: &Sockets,
    ) -> anyhow::Result<bool> {
        let request = timeout(PATIENCE, read_line(caller)).await??;
        let (Some(folder), false) = (&self.folder, request.is_empty()) else {
            return Ok(false);
        };
        let inbox = request
            .strip_prefix(REQUEST)
            .and_then(|number| number.trim_end().parse().ok())
            .context("the request is of an unknown version")?;
        let (inbox, sockets) = (inbox_path(folder, inbox)?, sockets.duplicate()?);
        self.sockets_are_lent = true;
        let sent = spawn_blocking(move || send(&sockets, &inbox));
        // No deadline: a successor that dies hangs up, and one that is slow must not be left
        // serving beside us.
        let answer = read_line(caller);
        let sent = async { sent.await?.context("cannot send the sockets") };
        let serving = async {
            ensure!(answer.await? == SERVING, "the new process gave up");
            Ok(())
        };
        tokio::try_join!(sent, serving)?;
        Ok(true)
    }
}

/// The old process, as its successor sees it.
pub struct Predecessor(BufReader<UnixStream>);

impl Predecessor {
    pub async fn exists(state_dir: &Path) -> bool {
        call(&state_dir.join(FOLDER)).await.is_ok()
    }

    pub async fn ask_for_sockets(state_dir: &Path) -> anyhow::Result<(Self, NamedSockets)> {
        let (folder, number) = (state_dir.join(FOLDER), fastrand::u32(..));
        let inbox = inbox_path(&folder, number)?;
        let mut control = BufReader::new(call(&folder).await?);
        let received = spawn_blocking(move || receive(&inbox));
        let request = format!("{REQUEST}{number}\n");
        control.write_all(request.as_bytes()).await?;
        Ok((Self(control), received.await??))
    }

    /// Tells it to leave. If it has died meanwhile, that is as good.
    pub async fn relieve(mut self) {
        let _ = self.0.write_all(SERVING.as_bytes()).await;
        let _ = timeout(PATIENCE, read_line(&mut self.0)).await;
    }
}

async fn call(folder: &Path) -> std::io::Result<UnixStream> {
    UnixStream::connect(folder.join(CONTROL_SOCKET)).await
}

/// Returns the control socket and the state socket.
async fn listen(folder: &Path) -> anyhow::Result<(UnixListener, UnixListener)> {
    // Whoever can enter the folder can take the ports.
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o700))?;
    let in_use = call(folder).await.is_ok();
    ensure!(!in_use, "another tagway uses this state folder");
    // Earlier processes leave their sockets, and one that crashes leaves its inbox too.
    // If a socket cannot be removed, binding says so.
    for entry in fs::read_dir(folder)?.flatten() {
        let name = entry.file_name();
        let is_socket = entry.file_type().is_ok_and(|kind| kind.is_socket());
        if is_socket || name == CONTROL_SOCKET || name == STATE_SOCKET {
            let _ = fs::remove_file(entry.path());
        }
    }
    let state = UnixListener::bind(folder.join(STATE_SOCKET))?;
    Ok((UnixListener::bind(folder.join(CONTROL_SOCKET))?, state))
}

/// Empty once the other side has hung up.
async fn read_line(stream: &mut BufReader<UnixStream>) -> std::io::Result<String> {
    let mut line = String::new();
    stream.take(MAX_LINE_LEN).read_line(&mut line).await?;
    Ok(line)
}

/// No longer than the control socket's path, which is known to fit a socket address.
fn inbox_path(folder: &Path, number: u32) -> anyhow::Result<String> {
    let folder = folder.to_str().context("the state folder is not UTF-8")?;
    Ok(format!("{folder}/{number:08x}"))
}
