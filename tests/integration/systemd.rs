//! Tests the notifications that tagway sends to systemd, by reading them from the test's own
//! socket.

use tempfile::TempDir;
use tokio::net::UnixDatagram;

use crate::support::{Launch, Port, Signal, Tagway, in_time};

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
