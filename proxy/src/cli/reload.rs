//! `tagway reload`: brings a running proxy up to date with its config file and its binary.
//!
//! systemd runs this for `systemctl reload`. A successor that starts from here is within the unit,
//! with the unit's user, sandbox and environment, and the exit code tells systemd how it went.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use clap::{Args, Parser, value_parser};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use tokio::time::sleep;

use super::terminal::print;
use super::{Command, run};
use crate::server::state_folder_owner;

/// Longer than a successor waits for its routes, and shorter than systemd waits for a reload.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const OWN_PROCESS: &str = "/proc/self";
const SETTING_PREFIXES: [&str; 7] = [
    "TAGWAY_", "CONSUL_", "NOMAD_", "OTEL_", "VAULT_", "RFC2136_", "EXEC_",
];

#[derive(Args)]
pub struct ReloadArgs {
    /// The process id of `tagway run`
    #[arg(value_parser = value_parser!(i32).range(1..))]
    pid: i32,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

/// A process of `tagway run`.
struct Proxy {
    pid: i32,
    /// The process's folder in `/proc`.
    folder: PathBuf,
    /// The command line, with the program first.
    args: Vec<OsString>,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: ReloadArgs) -> anyhow::Result<()> {
    let proxy = Proxy::find(args.pid)?;
    let state_dir = proxy.check_config()?;
    let has_new_binary = binary(&proxy.folder)? != binary(Path::new(OWN_PROCESS))?;
    let (pid, text) = if has_new_binary {
        let replaced = proxy.replace(state_dir.as_deref()).await;
        let pid = replaced.context("the new binary did not take over")?;
        (pid, format!("Process {pid} runs the new binary."))
    } else {
        let pid = proxy.pid;
        kill(Pid::from_raw(pid), Signal::SIGHUP)?;
        (pid, format!("Process {pid} reloads its config."))
    };
    if args.json {
        return print(json!({"pid": pid, "handed_over": has_new_binary}).to_string());
    }
    print(text)
}

impl Proxy {
    /// Also enters the process's working directory, since its flags may hold relative paths.
    fn find(pid: i32) -> anyhow::Result<Self> {
        let folder = PathBuf::from(format!("/proc/{pid}"));
        let line = std::env::set_current_dir(folder.join("cwd"))
            .and_then(|()| fs::read(folder.join("cmdline")))
            .with_context(|| format!("cannot inspect process {pid}"))?;
        let args = line.strip_suffix(b"\0").unwrap_or(&line);
        let args = args.split(|byte| *byte == 0).map(OsStr::from_bytes);
        let args = args.map(OsString::from).collect();
        Ok(Self { pid, folder, args })
    }

    /// Loads the config with the proxy's own flags, and returns its state folder.
    fn check_config(&self) -> anyhow::Result<Option<PathBuf>> {
        let Ok(Command::Run(flags)) = Command::try_parse_from(&self.args) else {
            let pid = self.pid;
            bail!("process {pid} is not `tagway run`, or has a flag that this version lacks");
        };
        let config = flags.into_source(run::default_state_dir()).load()?;
        Ok(config.startup.state_dir)
    }

    /// Fails if a successor would lack one of the proxy's settings, such as its admin token.
    fn check_environment(&self) -> anyhow::Result<()> {
        let environment = fs::read(self.folder.join("environ"))?;
        let environment = String::from_utf8_lossy(&environment);
        let names = environment
            .split('\0')
            .filter_map(|it| it.split('=').next());
        let is_setting = |name: &&str| SETTING_PREFIXES.iter().any(|it| name.starts_with(it));
        let is_lost = |name: &&str| *name != "TAGWAY_UPGRADE" && std::env::var_os(name).is_none();
        let lost = Vec::from_iter(names.filter(is_setting).filter(is_lost)).join(", ");
        ensure!(
            lost.is_empty(),
            "it would lack variables that the old process has: set {lost} for this command"
        );
        Ok(())
    }

    /// Starts this binary with the proxy's flags, and returns its process id once it has taken over.
    async fn replace(&self, state_dir: Option<&Path>) -> anyhow::Result<i32> {
        ensure!(
            user_and_cgroup(&self.folder)? == user_and_cgroup(Path::new(OWN_PROCESS))?,
            "it would run as another user or outside the service: use `systemctl reload`, or `tagway run --upgrade`"
        );
        // systemd gives a reload the unit's current environment, so there a change is meant.
        if std::env::var_os("NOTIFY_SOCKET").is_none() {
            self.check_environment()?;
        }
        let state_dir = state_dir.context("a handover needs a state folder")?;
        ensure!(
            state_folder_owner(state_dir).await == Some(self.pid),
            "process {} offers no handover in {}: see `tagway problems`",
            self.pid,
            state_dir.display()
        );
        // The variable stands for `--upgrade`, which the flags may hold already.
        let mut successor = process::Command::new(std::env::current_exe()?)
            .args(&self.args[1..])
            .env("TAGWAY_UPGRADE", "true")
            .stdin(Stdio::null())
            .spawn()?;
        let pid = i32::try_from(successor.id())?;
        let deadline = Instant::now() + TAKEOVER_TIMEOUT;
        loop {
            sleep(POLL_INTERVAL).await;
            if let Some(status) = successor.try_wait()? {
                bail!("it ended with {status}, and its log says why");
            }
            let owner = state_folder_owner(state_dir).await;
            let is_overdue = Instant::now() >= deadline;
            if is_overdue && owner == Some(self.pid) {
                successor.kill()?;
                bail!("it was stopped after {TAKEOVER_TIMEOUT:?}");
            }
            // Once the old process has let go, the successor is the only one that serves.
            if is_overdue || owner == Some(pid) {
                return Ok(pid);
            }
        }
    }
}

/// Identifies the file that a process runs, even if another has since replaced it at its path.
fn binary(process: &Path) -> anyhow::Result<(u64, u64)> {
    let file = fs::metadata(process.join("exe")).context("cannot inspect the running binary")?;
    Ok((file.dev(), file.ino()))
}

fn user_and_cgroup(process: &Path) -> std::io::Result<(u32, Vec<u8>)> {
    let user = fs::metadata(process)?.uid();
    Ok((user, fs::read(process.join("cgroup"))?))
}
