//! What systemd is told, read from a socket of the test's own.

use tempfile::TempDir;
use tokio::net::UnixDatagram;

use crate::support::{Launch, Signal, Tagway, in_time};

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

    async fn next(&self) -> String {
        let mut message = [0; 256];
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
