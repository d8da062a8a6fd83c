//! Tests the notifications that tagway sends to systemd, by reading them from the test's own
//! socket.

use std::process::Command;

use nix::sys::signal::kill;
use nix::unistd::Pid;
use tempfile::TempDir;
use tokio::net::UnixDatagram;

use crate::support::{Backend, Launch, Load, Port, Process, Signal, Tagway, in_time};

struct Supervisor {
    socket: UnixDatagram,
    folder: TempDir,
}

impl Supervisor {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let socket = UnixDatagram::bind(folder.path().join("notify")).unwrap();
        Self { socket, folder }
    }

    fn launch(&self) -> Launch {
        let path = self.folder.path().join("notify");
        Tagway::run().env("NOTIFY_SOCKET", path.to_str().unwrap())
    }

    /// The next notification that is not a status line.
    async fn next(&self) -> String {
        loop {
            let message = self.receive().await;
            if !message.starts_with("STATUS=") {
                return message;
            }
        }
    }

    /// Returns the notifications up to the first that has `text`, which is the last of them.
    async fn until(&self, text: &str) -> Vec<String> {
        let mut messages = Vec::<String>::new();
        in_time(text, async {
            while !messages.last().is_some_and(|last| last.contains(text)) {
                messages.push(self.receive().await);
            }
        })
        .await;
        messages
    }

    async fn receive(&self) -> String {
        let mut message = [0; 4096];
        let len = in_time("a notification", self.socket.recv(&mut message)).await;
        String::from_utf8_lossy(&message[..len.unwrap()]).into()
    }
}

#[tokio::test]
async fn it_hears_of_the_start_each_reload_and_the_stop() {
    let systemd = Supervisor::new();
    let mut tagway = systemd.launch().config("h2c = true").start_unready().await;
    assert_eq!(systemd.next().await, "READY=1\n");
    assert_eq!(tagway.read("/v1/status").await["ready"], true);

    for config in ["[[route]]\nmatch = 'a.test'\nrespond = 204", "not TOML"] {
        tagway.replace_config(config);
        tagway.process.signal(Signal::SIGHUP);
        let reloading = systemd.next().await;
        assert!(
            reloading.starts_with("RELOADING=1\nMONOTONIC_USEC="),
            "{reloading}"
        );
        assert_eq!(systemd.next().await, "READY=1\n");
        assert_eq!(tagway.answerer("a.test").await, "204");
    }

    tagway.process.signal(Signal::SIGTERM);
    assert_eq!(systemd.next().await, "STOPPING=1\n");
    assert!(tagway.process.exited().await.success());
}

#[tokio::test]
async fn a_proxy_with_no_table_never_says_that_it_is_ready() {
    let systemd = Supervisor::new();
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let consul = format!("http://{}", silent.local_addr().unwrap());
    let launch = systemd.launch().args(&["--consul", &consul]);
    let mut tagway = launch.config("h2c = true").start_unready().await;
    // Only SIGHUP loads an empty file, so the log shows that the signal was handled.
    tagway.replace_config("");
    tagway.process.signal(Signal::SIGHUP);
    tagway.wait_for_log("config reloaded").await;
    tagway.process.signal(Signal::SIGTERM);
    assert_eq!(systemd.next().await, "STOPPING=1\n");
}

#[tokio::test]
async fn the_status_says_why_a_start_waits() {
    let (systemd, nobody) = (Supervisor::new(), Port::reserve());
    let launch = systemd
        .launch()
        .args(&["--consul", &nobody.address().to_string()]);
    let _tagway = launch.start_unready().await;
    let status = systemd.until("cannot reach Consul").await.pop().unwrap();
    assert!(status.starts_with("STATUS=Waiting"), "{status}");
    assert!(status.contains("no saved catalog"), "{status}");
    assert_eq!(status.lines().count(), 1);
}

#[tokio::test]
async fn a_successor_becomes_the_main_process_and_goes_on_pinging() {
    let systemd = Supervisor::new();
    let mut tagway = systemd
        .launch()
        .env("WATCHDOG_USEC", "400000")
        .start()
        .await;
    systemd.until("WATCHDOG=1").await;
    systemd.until("STATUS=Serving 0 services").await;

    // systemd names the process that it started, and so no successor finds the watchdog meant for it.
    let old_pid = tagway.process.id().to_string();
    let successor = tagway.spawn_successor_with(&[("WATCHDOG_PID", &old_pid)]);
    let mut heard = systemd
        .until(&format!("MAINPID={}\n", successor.id()))
        .await;
    heard.extend(systemd.until("READY=1").await);
    assert!(tagway.process.exited().await.success());
    let mut queued = [0; 4096];
    while let Ok(len) = systemd.socket.try_recv(&mut queued) {
        heard.push(String::from_utf8_lossy(&queued[..len]).into());
    }
    for _ in 0..3 {
        heard.extend(systemd.until("WATCHDOG=1").await);
    }
    assert!(!heard.concat().contains("STOPPING"), "{heard:?}");
}

/// The binary at its installed path, and the process that a reload has started from it.
struct Installation {
    folder: TempDir,
    last_successor: Option<u32>,
}

impl Installation {
    /// Renames a new file over the binary, as a package manager does.
    fn install(&self) {
        let draft = self.folder.path().join("draft");
        // A file that this process wrote could still be open in another test's forked child.
        let mut copy = Command::new("cp");
        copy.arg(env!("CARGO_BIN_EXE_tagway")).arg(&draft);
        assert!(copy.status().unwrap().success());
        std::fs::rename(draft, self.folder.path().join("tagway")).unwrap();
    }

    /// Runs the shipped unit's last `ExecReload`, and returns the new main process or the error.
    async fn reload(&mut self, systemd: &Supervisor, main: u32) -> Result<u32, String> {
        let unit = include_str!("../../deploy/systemd/tagway.service");
        let mut lines = unit.lines().rev();
        let args = lines.find_map(|line| line.strip_prefix("ExecReload=/usr/bin/tagway "));
        let args = args.unwrap().replace("$MAINPID", &main.to_string());
        let mut command = Command::new(self.folder.path().join("tagway"));
        command.args(args.split(' ')).arg("--json").env_clear();
        command.env("NOTIFY_SOCKET", systemd.folder.path().join("notify"));
        let mut process = Process::spawn(command);
        if !process.exited().await.success() {
            return Err(process.log());
        }
        let log = process.log();
        let report = log.lines().find(|line| line.starts_with('{')).unwrap();
        let report: serde_json::Value = serde_json::from_str(report).unwrap();
        let pid = u32::try_from(report["pid"].as_u64().unwrap()).unwrap();
        assert_eq!(report["handed_over"], pid != main);
        // A successor makes the one before it exit.
        self.last_successor = Some(pid);
        Ok(pid)
    }
}

impl Drop for Installation {
    fn drop(&mut self) {
        if let Some(pid) = self.last_successor {
            kill(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL).ok();
        }
    }
}

#[tokio::test]
async fn a_reload_from_a_shell_never_drops_the_admin_token() {
    let launch = Tagway::run().env("TAGWAY_ADMIN_TOKEN", "a-secret");
    let tagway = launch.start().await;
    let installation = Installation {
        folder: tempfile::tempdir().unwrap(),
        last_successor: None,
    };
    installation.install();
    let mut command = Command::new(installation.folder.path().join("tagway"));
    let pid = tagway.process.id().to_string();
    command.args(["reload", &pid]).env_clear();
    let mut process = Process::spawn(command);
    assert!(!process.exited().await.success());
    let log = process.log();
    assert!(log.contains("TAGWAY_ADMIN_TOKEN"), "{log}");
    assert!(!log.contains("a-secret"), "{log}");
}

#[tokio::test]
async fn a_reload_hands_over_to_a_new_binary_and_keeps_the_old_one_if_that_fails() {
    let (systemd, backend) = (Supervisor::new(), Backend::start("app"));
    let mut tagway = systemd.launch().config("h2c = true").start().await;
    tagway.publish("app", &backend, &["tagway.route=/"]).await;
    let load = Load::start(tagway.get("/").header("connection", "close"));
    let mut installation = Installation {
        folder: tempfile::tempdir().unwrap(),
        last_successor: None,
    };
    installation.install();
    let first = tagway.process.id();

    let taken = format!("listen_tcp = ['{}']", backend.address());
    for (config, cause) in [("not TOML", "tagway.toml"), (&taken, "cannot listen")] {
        tagway.replace_config(config);
        let error = installation.reload(&systemd, first).await.unwrap_err();
        assert!(error.contains(cause), "{error}");
        load.advance(20).await;
    }
    let error = installation.reload(&systemd, std::process::id()).await;
    assert!(error.unwrap_err().contains("is not `tagway run`"));

    tagway.replace_config("h2c = true");
    let second = installation.reload(&systemd, first).await.unwrap();
    systemd.until(&format!("MAINPID={second}\n")).await;
    systemd.until("READY=1").await;
    assert!(tagway.process.exited().await.success());

    // The binary is unchanged, so only the config is reloaded.
    assert_eq!(installation.reload(&systemd, second).await, Ok(second));
    systemd.until("RELOADING=1").await;

    installation.install();
    let third = installation.reload(&systemd, second).await.unwrap();
    assert_ne!(third, second);
    systemd.until(&format!("MAINPID={third}\n")).await;
    load.advance(50).await;
    load.finish().await.assert_no_failures();
}
