//! A child process whose output is kept, and shown if the test fails.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use super::eventually_some;

const LINES_SHOWN: usize = 60;

/// Finds a program where `make test` installs it, or else on PATH.
pub fn tool(name: &str) -> PathBuf {
    let installed = Path::new(env!("CARGO_MANIFEST_DIR")).join(".tools/bin");
    let path = env::var_os("PATH").unwrap_or_default();
    std::iter::once(installed)
        .chain(env::split_paths(&path))
        .map(|folder| folder.join(name))
        .find(|program| program.is_file())
        .unwrap_or_else(|| {
            panic!("{name} is not in .tools/bin or on PATH: `make test` installs it")
        })
}

/// A child process whose output goes to a temporary file. Dropping it kills the process.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(mut command: Command) -> Self {
        let name = command.get_program().display().to_string();
        let log = NamedTempFile::new().unwrap();
        let output = || log.as_file().try_clone().unwrap();
        let spawned = command
            .stdin(Stdio::null())
            .stdout(output())
            .stderr(output())
            .spawn();
        let child = spawned.unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        Self { name, child, log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The most memory that the process has had resident.
    pub fn peak_memory(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let (_, rest) = status.split_once("VmHWM:").unwrap();
        let kibibytes: usize = rest.split_whitespace().next().unwrap().parse().unwrap();
        kibibytes << 10
    }

    /// Standard output and standard error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap()).into_owned()
    }

    pub fn signal(&mut self, signal: Signal) {
        self.assert_running();
        kill(Pid::from_raw(self.id().try_into().unwrap()), signal).unwrap();
    }

    /// Has each write to a file fail from this size on, as on a full disk. That includes the log.
    pub fn limit_file_size(&self, bytes: Option<u64>) {
        let limit = bytes.map_or("unlimited".to_owned(), |bytes| bytes.to_string());
        let mut prlimit = Command::new(tool("prlimit"));
        prlimit.args([format!("--pid={}", self.id()), format!("--fsize={limit}:")]);
        assert!(prlimit.status().unwrap().success());
    }

    pub fn assert_running(&mut self) {
        if let Some(status) = self.child.try_wait().unwrap() {
            panic!("{} has ended with {status}", self.name);
        }
    }

    pub async fn exited(&mut self) -> ExitStatus {
        let what = format!("{} to exit", self.name);
        eventually_some(&what, async || self.child.try_wait().unwrap()).await
    }

    /// Does nothing if the process has ended already.
    pub fn kill(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let last = &lines[lines.len().saturating_sub(LINES_SHOWN)..];
            eprintln!(
                "---- the end of the log of {}\n{}",
                self.name,
                last.join("\n")
            );
        }
    }
}
