//! Passes the listening sockets to a new process for `--upgrade`, over a Unix socket in the state
//! folder. The old process uses [`Handover`], and its successor uses [`Predecessor`].
//!
//! 1. The successor sends `REQUEST` and the number of its inbox, a socket on which it waits.
//! 2. The old process sends its listeners to the inbox, and goes on serving.
//! 3. The successor starts to serve, and sends `SERVING`.
//! 4. The old process gives up the control socket, hangs up, and drains.
//!
//! Registrations and UDP sockets travel separately: see [`super::state_transfer`] and
//! [`super::udp_handover`].

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use tagway_config::Problem;
use tagway_discovery::ProblemReporter;
use tagway_engine::listener::descriptors::{receive, send};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::sockets::{Inheritance, Sockets};
use super::state_transfer::{STATE_SOCKET, StateSender};
use super::udp_handover::{self, UdpInbox};

pub const FOLDER: &str = "handover";
const CONTROL_SOCKET: &str = "control.sock";
/// The start of a successor's request. The number is the version of the protocol.
const REQUEST: &str = "tagway-handover 1 ";
const SERVING: &str = "serving\n";
const MAX_LINE_LEN: u64 = 64;
const READ_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The serving process's side of a hand-over.
pub struct Handover {
    folder: Option<PathBuf>,
    problems: ProblemReporter,
    state: StateSender,
    control: Option<UnixListener>,
    /// Whether the sockets have been sent to a successor that has not given up.
    sockets_are_shared: bool,
}

impl Handover {
    pub fn new(state_dir: Option<&Path>, problems: ProblemReporter, state: StateSender) -> Self {
        Self {
            folder: state_dir.map(|state_dir| state_dir.join(FOLDER)),
            problems,
            state,
            control: None,
            sockets_are_shared: false,
        }
    }

    /// Stops accepting successors. Returns true if another process may be holding our sockets.
    pub fn close(self) -> bool {
        self.sockets_are_shared
    }

    /// Waits until a successor is serving, and returns its process id if that is known. After a
    /// failed hand-over, the wait goes on for the next successor.
    pub async fn completed(&mut self, sockets: &Sockets) -> Option<u32> {
        loop {
            let accepted = match &self.control {
                Some(control) => control.accept().await.ok(),
                None => None,
            };
            let Some((peer, _)) = accepted else {
                sleep(RETRY_INTERVAL).await;
                self.listen().await;
                continue;
            };
            let mut peer = BufReader::new(peer);
            match self.serve_request(&mut peer, sockets).await {
                Ok(true) => {
                    // Close the control socket first: hanging up tells the successor that it may
                    // bind the socket.
                    self.control = None;
                    let pid = peer.get_ref().peer_cred().ok()?.pid()?;
                    // The id is 0 if the successor is in another PID namespace.
                    return u32::try_from(pid).ok().filter(|pid| *pid > 0);
                }
                Ok(false) => {}
                Err(cause) => tracing::warn!("a hand-over failed, so serving goes on: {cause:#}"),
            }
            self.sockets_are_shared = false;
        }
    }

    /// Listens on the control and state sockets, or reports why it cannot as a problem.
    pub async fn listen(&mut self) {
        let Some(folder) = &self.folder else {
            return;
        };
        if self.control.is_some() {
            return;
        }
        let control = bind_sockets(folder).await;
        let problem = control.as_ref().err().map(|cause| {
            let folder = folder.display();
            let message = format!("--upgrade cannot replace this process: {folder}: {cause}");
            Problem::new("no-handover", message)
        });
        self.problems.set("handover", problem);
        if let Ok((control, state)) = control {
            self.control = Some(control);
            tokio::spawn(self.state.clone().serve(state));
        }
    }

    /// Sends the sockets, and returns true once the successor serves. Returns false if the peer
    /// sent nothing, as [`Predecessor::exists`] does.
    async fn serve_request(
        &mut self,
        peer: &mut BufReader<UnixStream>,
        sockets: &Sockets,
    ) -> anyhow::Result<bool> {
        let request = timeout(READ_TIMEOUT, read_line(peer)).await??;
        if request.is_empty() {
            return Ok(false);
        }
        let Some(folder) = &self.folder else {
            return Ok(false);
        };
        let inbox = request
            .strip_prefix(REQUEST)
            .and_then(|number| number.trim_end().parse().ok())
            .context("the request is of an unknown version")?;
        let inbox = inbox_path(folder, inbox)?;
        let sockets = sockets.duplicate()?;
        self.sockets_are_shared = true;
        udp_handover::send(&sockets.udp, &inbox).context("cannot send the UDP sockets")?;
        let sent = spawn_blocking(move || send(&sockets.tcp, &inbox));
        // This read has no deadline. A successor that dies hangs up, and a slow one must not be
        // left serving beside this process.
        let confirmation = read_line(peer);
        let sent = async { sent.await?.context("cannot send the sockets") };
        let serving = async {
            ensure!(confirmation.await? == SERVING, "the new process gave up");
            Ok(())
        };
        tokio::try_join!(sent, serving)?;
        Ok(true)
    }
}

/// The old process, as its successor sees it.
pub struct Predecessor(BufReader<UnixStream>);

impl Predecessor {
    /// Whether a running process listens on this state folder's control socket.
    pub async fn exists(state_dir: &Path) -> bool {
        connect(&state_dir.join(FOLDER)).await.is_ok()
    }

    /// Fetches the listening sockets. The old process goes on serving on them.
    pub async fn ask_for_sockets(state_dir: &Path) -> anyhow::Result<(Self, Inheritance)> {
        let folder = state_dir.join(FOLDER);
        let number = fastrand::u32(..);
        let inbox = inbox_path(&folder, number)?;
        let mut control = BufReader::new(connect(&folder).await?);
        let udp_inbox = UdpInbox::open(&inbox)?;
        let received = spawn_blocking(move || receive(&inbox));
        let request = format!("{REQUEST}{number}\n");
        control.write_all(request.as_bytes()).await?;
        let tcp = received.await??;
        let udp = udp_inbox.take().context("cannot receive the UDP sockets")?;
        Ok((Self(control), Inheritance { tcp, udp }))
    }

    /// Tells the old process to drain, and waits for it to hang up. Errors are ignored, since an
    /// old process that has died needs no telling.
    pub async fn tell_to_drain(mut self) {
        let _ = self.0.write_all(SERVING.as_bytes()).await;
        let _ = timeout(READ_TIMEOUT, read_line(&mut self.0)).await;
    }
}

/// The id of the process that a successor with this state folder would replace.
pub async fn state_folder_owner(state_dir: &Path) -> Option<i32> {
    let control = connect(&state_dir.join(FOLDER)).await.ok()?;
    control.peer_cred().ok()?.pid()
}

async fn connect(folder: &Path) -> std::io::Result<UnixStream> {
    UnixStream::connect(folder.join(CONTROL_SOCKET)).await
}

/// Binds the control socket and the state socket, and returns them in that order.
async fn bind_sockets(folder: &Path) -> anyhow::Result<(UnixListener, UnixListener)> {
    // The folder is private, since anyone who can enter it can take the ports.
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o700))?;
    let in_use = connect(folder).await.is_ok();
    ensure!(!in_use, "another tagway uses this state folder");
    // Remove the sockets of earlier processes, and the inbox of any that crashed. If a socket
    // cannot be removed, binding fails below.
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

/// Reads one line. The line is empty if the peer has hung up.
async fn read_line(stream: &mut BufReader<UnixStream>) -> std::io::Result<String> {
    let mut line = String::new();
    stream.take(MAX_LINE_LEN).read_line(&mut line).await?;
    Ok(line)
}

/// Returns the path of a successor's inbox. The path is no longer than the control socket's, which
/// is known to fit in a socket address.
fn inbox_path(folder: &Path, number: u32) -> anyhow::Result<String> {
    let folder = folder.to_str().context("the state folder is not UTF-8")?;
    Ok(format!("{folder}/{number:08x}"))
}
