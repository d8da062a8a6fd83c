//! Runs the operator's program to add or remove a TXT record, with lego's arguments.
//!
//! The program gets no shell and no input. It leads a process group of its own, so that a timeout
//! also ends whatever it has started.

use std::io;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use humantime::format_duration;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::{Action, TxtRecord};

/// How many of the last bytes of output are kept for an error message.
const MAX_OUTPUT_LEN: usize = 500;
/// How long output is read after the program's end. A process that it left may keep the pipe open.
const LAST_READ_TIMEOUT: Duration = Duration::from_millis(100);

/// A running program. Dropping it before its end kills its process group.
struct Program {
    child: Child,
    /// The standard output and the standard error, in one pipe.
    pipe: Receiver,
    output: Vec<u8>,
}

pub async fn run(
    path: &Path,
    action: Action,
    record: &TxtRecord,
    limit: Duration,
) -> anyhow::Result<()> {
    let name = path.display();
    let program = Program::start(path, [&action.to_string(), &record.name, &record.value]);
    let mut program = program.with_context(|| format!("cannot run {name}"))?;
    let outcome = match timeout(limit, program.wait()).await {
        Ok(status) => match status? {
            status if status.success() => return Ok(()),
            status => format!("ended with {status}"),
        },
        Err(_) => format!("timed out after {}, and was killed", format_duration(limit)),
    };
    let output = String::from_utf8_lossy(&program.output).replace(char::is_control, " ");
    let output = tagway_config::mask(output.trim());
    if output.is_empty() {
        bail!("`{name} {action}` {outcome}");
    }
    bail!("`{name} {action}` {outcome}: {output}")
}

impl Program {
    fn start(path: &Path, args: [&str; 3]) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let pipe = Receiver::from_owned_fd(reader.into())?;
        let child = Command::new(path)
            .args(args)
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .process_group(0)
            .spawn()?;
        Ok(Self {
            child,
            pipe,
            output: Vec::new(),
        })
    }

    async fn wait(&mut self) -> io::Result<ExitStatus> {
        let reading = keep_last_output(&mut self.pipe, &mut self.output);
        tokio::pin!(reading);
        tokio::select! {
            () = &mut reading => self.child.wait().await,
            status = self.child.wait() => {
                timeout(LAST_READ_TIMEOUT, reading).await.ok();
                status
            }
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // The child has an id only until it is reaped, so the id cannot be another process's.
        if let Some(id) = self.child.id() {
            killpg(Pid::from_raw(id.cast_signed()), Signal::SIGKILL).ok();
        }
    }
}

/// Reads the pipe to its end, so that the program never blocks on it.
async fn keep_last_output(pipe: &mut Receiver, output: &mut Vec<u8>) {
    let mut buffer = vec![0; 16 << 10];
    while let Ok(len @ 1..) = pipe.read(&mut buffer).await {
        output.extend_from_slice(&buffer[..len]);
        output.drain(..output.len().saturating_sub(MAX_OUTPUT_LEN));
    }
}
