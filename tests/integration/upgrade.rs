//! Tests replacing the process while its ports stay open.

use std::os::unix::fs::PermissionsExt;

use reqwest::Method;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};

use crate::shutdown::HoldingApp;
use crate::support::{
    Backend, Consul, Load, Port, Process, Request, Service, Signal, Tagway, Wire, eventually,
    in_time,
};

/// POSTs, which no client would repeat, on kept connections and on new ones.
struct MixedLoad([Load; 2]);

impl MixedLoad {
    async fn on(tagway: &Tagway) -> Self {
        let post = || tagway.request(Method::POST, "/").body("order");
        let load = Self([post(), post().header("connection", "close")].map(Load::start));
        load.advance().await;
        load
    }

    async fn advance(&self) {
        for load in &self.0 {
            load.advance(50).await;
        }
    }

    async fn assert_no_failures(self) {
        self.advance().await;
        for load in self.0 {
            load.finish().await.assert_no_failures();
        }
    }
}

#[tokio::test]
async fn upgrades_under_load_lose_no_request() {
    let waits = ["--shutdown-delay", "1h", "--drain-timeout", "1h"];
    let mut tagway = Tagway::run().args(&waits).start().await;
    let app = HoldingApp::behind(&tagway).await;
    let addresses = (tagway.address(), tagway.admin_address());
    let load = MixedLoad::on(&tagway).await;
    for _ in 0..2 {
        let mut in_flight = app.hold(&tagway).await;
        let mut old = tagway.upgrade(&[]).await;
        assert_eq!((tagway.address(), tagway.admin_address()), addresses);
        load.advance().await;
        app.release();
        in_flight.reply().await.success();
        assert!(old.exited().await.success());
    }
    load.assert_no_failures().await;
    assert!(tagway.problems().await.is_empty());
    let folder = std::fs::metadata(tagway.state_dir().join("handover")).unwrap();
    assert_eq!(folder.permissions().mode() & 0o777, 0o700);
}

#[tokio::test]
async fn a_failed_hand_over_leaves_the_old_process_serving_and_able_to_hand_over() {
    let mut tagway = Tagway::run().start().await;
    let _app = HoldingApp::behind(&tagway).await;
    let load = MixedLoad::on(&tagway).await;
    let failures = async |count| {
        let logged = async || tagway.process.log().matches("hand-over failed").count() == count;
        eventually("the failure to be logged", logged).await;
    };

    // This successor has the sockets when it finds that it cannot bind its new listener.
    let occupant = Backend::start("occupant");
    let mut successor = tagway.spawn_successor(&["--listen", &occupant.address().to_string()]);
    assert_eq!(successor.exited().await.code(), Some(1));
    assert!(successor.log().contains("cannot listen"));
    failures(1).await;

    // These successors die before the sockets are sent, or speak another version.
    let control = tagway.state_dir().join("handover/control.sock");
    for (request, count) in [("tagway-handover 1 7\n", 2), ("tagway-handover 2\n", 3)] {
        let mut caller = UnixStream::connect(&control).await.unwrap();
        caller.write_all(request.as_bytes()).await.unwrap();
        drop(caller);
        failures(count).await;
    }

    tagway.process.signal(Signal::SIGQUIT);
    tagway.wait_for_log("SIGQUIT is ignored").await;
    load.advance().await;

    let mut old = tagway.upgrade(&["--listen", "extra=127.0.0.1:0"]).await;
    assert!(old.exited().await.success());
    Wire::open(tagway.listener("extra"))
        .await
        .get("/")
        .await
        .success();
    load.assert_no_failures().await;
}

#[tokio::test]
async fn a_stop_signal_during_a_hand_over_does_not_seal_the_successors_port() {
    let mut tagway = Tagway::run().start().await;
    let folder = tagway.state_dir().join("handover");
    // Sockets that have been sent stay open in the inbox, as they would in a successor.
    let inbox = UnixListener::bind(folder.join("00000007")).unwrap();
    let mut caller = UnixStream::connect(folder.join("control.sock"))
        .await
        .unwrap();
    caller.write_all(b"tagway-handover 1 7\n").await.unwrap();
    let (delivery, _) = in_time("the sockets", inbox.accept()).await.unwrap();
    delivery.readable().await.unwrap();

    tagway.process.signal(Signal::SIGTERM);
    assert!(tagway.process.exited().await.success());
    in_time("a connection", Wire::open(tagway.address())).await;
}

#[tokio::test]
async fn a_successor_with_no_routes_does_not_take_over() {
    let tagway = Tagway::run().start().await;
    let nobody = Port::reserve();
    let mut successor =
        tagway.spawn_successor(&["--consul", &format!("http://{}", nobody.address())]);
    assert_eq!(successor.exited().await.code(), Some(1));
    assert!(successor.log().contains("the old process stays"));
    tagway.wait_until_ready().await;
}

#[tokio::test]
async fn with_no_old_process_an_upgrade_just_starts() {
    let mut tagway = Tagway::run().args(&["--upgrade"]).start().await;
    // The killed process leaves its control socket behind.
    tagway.restart().await;
    assert_eq!(tagway.answerer("/").await, "404");
    assert!(tagway.problems().await.is_empty());
}

#[tokio::test]
async fn a_state_folder_that_cannot_hold_the_socket_only_disables_hand_over() {
    let launch = Tagway::run();
    std::fs::create_dir(launch.state_dir()).unwrap();
    std::fs::write(launch.state_dir().join("handover"), "in the way").unwrap();
    let tagway = launch.start().await;
    tagway.wait_for_problem(&["no-handover", "--upgrade"]).await;
    assert_eq!(tagway.answerer("/").await, "404");
}

#[tokio::test]
async fn two_processes_share_a_port_and_one_leaves_without_loss() {
    let (consul, backend, port) = (
        Consul::start().await,
        Backend::start("app"),
        Port::reserve(),
    );
    let service = Service::on("app", &backend).tags(&["tagway.route=/"]);
    consul.register(&service).await;
    let sharing = || {
        let launch = Tagway::run().consul(&consul).args(&["--reuse-port"]);
        launch.listen(Some(&port.address().to_string())).start()
    };
    let mut old = sharing().await;
    let load = MixedLoad::on(&old).await;
    let _new = sharing().await;
    load.advance().await;
    old.process.signal(Signal::SIGINT);
    assert!(old.process.exited().await.success());
    load.assert_no_failures().await;
}

#[tokio::test]
async fn a_process_with_no_routes_leaves_a_shared_port_to_the_other_for_as_long_as_that_listens() {
    let (backend, port, no_consul) = (Backend::start("app"), Port::reserve(), Port::reserve());
    let address = port.address().to_string();
    let sharing = || Tagway::run().args(&["--reuse-port"]).listen(Some(&address));
    let mut old = sharing().start().await;
    old.publish("app", &backend, &["tagway.route=/"]).await;
    let unreachable = no_consul.address().to_string();
    let new = sharing().args(&["--consul", &unreachable]);
    let new = Process::spawn(new.command());
    let has_logged = async |text: &str| {
        eventually(text, async || new.log().contains(text)).await;
    };
    has_logged("leaving the shared ports to the other process").await;
    for _ in 0..20 {
        let request = old.get("/").header("connection", "close");
        assert_eq!(request.reply().await.answerer(), "app");
    }
    old.process.kill();
    has_logged("listening although the routes have not loaded").await;
}
