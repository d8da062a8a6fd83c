//! An app in a process of its own, which a test or Nomad can kill.
//!
//! The process is this test binary, run again with `App::command_line` and these variables:
//!
//! | Variable | |
//! |---|---|
//! | `APP_NAME`, `APP_PORT` | Required. The name is on every reply; the port is on loopback. |
//! | `APP_POST_LOG` | The file of a `PostLog`. |
//! | `APP_LISTEN_DELAY_MS` | How long it takes to open its port. |
//! | `APP_IDLE_TIMEOUT_MS` | When it closes an idle connection. |
//! | `APP_HEALTH_STATUS` | The status of `/health`. |
//! | `APP_FAIL_PERCENT` | The share of other requests that get 500. |
//! | `APP_SITE` | The version of the `hashed_site` to serve under `/site` and `/assets`. |
//!
//! `/chat` is a WebSocket that echoes. The app has no graceful shutdown: a signal ends it with its requests in flight.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::str::FromStr;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::routing::get;
use futures::StreamExt;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tempfile::NamedTempFile;
use tokio::net::TcpListener;
use tokio::time::sleep;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::backend::NAME_HEADER;
use super::{Load, Port, Process, Reply, Service, Tally, client, eventually, hashed_site};

/// A request header: for how many milliseconds the app works on the request.
pub const DELAY_HEADER: &str = "x-delay-ms";
/// A request header: the id that the app writes to its `PostLog`.
pub(super) const POST_ID_HEADER: &str = "x-post-id";
const ENTRY_POINT: &str = "support::app::an_app_records_posts_and_dies_on_a_signal";
/// Ends an app whose test was killed before it could clean up.
const LIFETIME: Duration = Duration::from_secs(600);

/// An app in its own process, which a test can kill. The port stays reserved after the kill.
#[derive(Debug)]
pub struct App {
    pub process: Process,
    name: String,
    port: Port,
}

impl App {
    /// The program and its arguments.
    pub fn command_line() -> (String, [&'static str; 3]) {
        let program = std::env::current_exe().unwrap().display().to_string();
        (program, ["--exact", ENTRY_POINT, "--nocapture"])
    }

    /// Returns once the app answers.
    pub async fn start(name: &str, env: &[(&str, &str)]) -> Self {
        let mut app = Self::spawn(name, env);
        let health = format!("http://{}/health", app.address());
        let client = client();
        eventually("the app to listen", async || {
            app.process.assert_running();
            Reply::to(client.get(&health)).await.is_ok()
        })
        .await;
        app
    }

    pub fn spawn(name: &str, env: &[(&str, &str)]) -> Self {
        let (port, (program, args)) = (Port::reserve(), Self::command_line());
        let mut command = Command::new(program);
        command.args(args).env_clear().envs(env.iter().copied());
        command.env("APP_NAME", name);
        command.env("APP_PORT", port.number().to_string());
        Self {
            process: Process::spawn(command),
            name: name.to_owned(),
            port,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// An instance of `service`, whose id is the app's name.
    pub fn instance_of(&self, service: &str) -> Service {
        Service::at(service, &self.name, self.address())
    }
}

/// The ids of the POSTs that apps have begun work on. Several apps may share one, and it outlives them.
#[derive(Debug)]
pub struct PostLog(NamedTempFile);

impl PostLog {
    pub fn create() -> Self {
        Self(NamedTempFile::new().unwrap())
    }

    /// The variable that makes an app write here.
    pub fn variable(&self) -> (&'static str, &str) {
        ("APP_POST_LOG", self.0.path().to_str().unwrap())
    }

    /// Every POST that succeeded was delivered, and no POST was delivered twice.
    #[track_caller]
    pub fn assert_delivered_once(&self, tally: &Tally) {
        let (text, mut seen) = (fs::read_to_string(&self.0).unwrap(), BTreeSet::new());
        let doubled: Vec<_> = text.lines().filter(|id| !seen.insert(*id)).collect();
        assert!(doubled.is_empty(), "delivered twice: {doubled:?}");
        assert!(!tally.posts.is_empty(), "no POST succeeded");
        let lost = tally.posts.iter().find(|id| !seen.contains(id.as_str()));
        assert_eq!(lost, None, "answered but never delivered");
    }
}

/// This test is also the app's `main`, because `cargo test --test integration` would not build a
/// separate binary.
#[tokio::test]
async fn an_app_records_posts_and_dies_on_a_signal() {
    use super::Signal::{SIGINT, SIGTERM};

    if let Some(name) = variable("APP_NAME") {
        // A shell starts background jobs with SIGINT ignored, which children inherit.
        tokio::select! {
            () = serve(name) => {}
            () = sleep(LIFETIME) => {}
            _ = tokio::signal::ctrl_c() => {}
        }
        std::process::exit(1);
    }
    for signal in [SIGINT, SIGTERM] {
        let posts = PostLog::create();
        let mut app = App::start("a", &[posts.variable()]).await;
        let load = Load::mixed(client().get(format!("http://{}/", app.address())));
        load.advance(50).await;
        app.process.signal(signal);
        assert!(!app.process.exited().await.success());
        let tally = load.finish().await;
        assert!(tally.count("a") >= 50 && !tally.failures.is_empty());
        posts.assert_delivered_once(&tally);
    }
}

async fn serve(name: String) {
    let milliseconds = |name| variable(name).map(Duration::from_millis);
    let health = variable("APP_HEALTH_STATUS").unwrap_or(StatusCode::OK);
    let site = variable::<String>("APP_SITE").map(|version| hashed_site::routes(&version));
    let routes = site
        .unwrap_or_default()
        .route("/health", get(health))
        .route("/chat", get(chat))
        .fallback(async move |headers: HeaderMap, _: Bytes| work(name, headers).await);
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(milliseconds("APP_IDLE_TIMEOUT_MS"));

    sleep(milliseconds("APP_LISTEN_DELAY_MS").unwrap_or_default()).await;
    let port: u16 = variable("APP_PORT").expect("APP_PORT");
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    let listener = listener.unwrap();
    loop {
        let (stream, _) = listener.accept().await.unwrap();
        stream.set_nodelay(true).ok();
        let (http, service) = (http.clone(), TowerToHyperService::new(routes.clone()));
        tokio::spawn(async move {
            // The idle timeout is for the time between requests, not before the first.
            stream.readable().await.ok();
            let connection = http.serve_connection(TokioIo::new(stream), service);
            connection.with_upgrades().await
        });
    }
}

async fn work(name: String, headers: HeaderMap) -> impl IntoResponse {
    let header = |name| headers.get(name).map(|value| value.to_str().unwrap());
    if let Some((id, log)) = header(POST_ID_HEADER).zip(variable::<String>("APP_POST_LOG")) {
        // The line goes out in one write, so that the lines of several apps never mix.
        let mut log = File::options().append(true).open(log).unwrap();
        log.write_all(format!("{id}\n").as_bytes()).unwrap();
    }
    if let Some(delay) = header(DELAY_HEADER) {
        sleep(Duration::from_millis(delay.parse().unwrap())).await;
    }
    let status = if fastrand::u8(..100) < variable("APP_FAIL_PERCENT").unwrap_or(0) {
        StatusCode::INTERNAL_SERVER_ERROR
    } else {
        StatusCode::OK
    };
    (status, [(NAME_HEADER, name.clone())], name)
}

/// A WebSocket that echoes.
async fn chat(request: Request) -> impl IntoResponse {
    let key = derive_accept_key(request.headers()["sec-websocket-key"].as_bytes());
    tokio::spawn(async {
        let stream = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
        let socket = WebSocketStream::from_raw_socket(stream, Role::Server, None).await;
        let (replies, messages) = socket.split();
        messages.forward(replies).await
    });
    let upgrade = [("connection", "upgrade"), ("upgrade", "websocket")];
    let accept = [("sec-websocket-accept", key)];
    (StatusCode::SWITCHING_PROTOCOLS, upgrade, accept)
}

fn variable<T: FromStr>(name: &str) -> Option<T> {
    let parsed = std::env::var(name).ok()?.parse();
    Some(parsed.unwrap_or_else(|_| panic!("{name} is malformed")))
}
