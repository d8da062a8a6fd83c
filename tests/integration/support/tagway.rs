//! The tagway binary: as a running proxy, and as a command.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use reqwest::{Client, Method, RequestBuilder};
use serde_json::Value;
use tempfile::TempDir;

use super::{Consul, Process, Reply, Request, Service, client};
use super::{eventually, eventually_eq, eventually_some, in_time};

/// How to start a proxy. It gets free ports, a state folder of its own and an empty environment.
#[derive(Debug)]
pub struct Launch {
    subcommand: &'static str,
    listen: Option<String>,
    admin: String,
    args: Vec<String>,
    env: Vec<(String, String)>,
    folder: TempDir,
}

impl Launch {
    pub fn consul(self, consul: &Consul) -> Self {
        self.args(&["--consul", &consul.url()])
    }

    pub fn config(self, text: &str) -> Self {
        let path = self.config_file();
        fs::write(&path, text).unwrap();
        self.args(&["--config", path.to_str().unwrap()])
    }

    /// Replaces the `--listen` flag. With `None`, the config or a variable must give the address.
    pub fn listen(mut self, listen: Option<&str>) -> Self {
        self.listen = listen.map(str::to_owned);
        self
    }

    pub fn admin(mut self, address: &str) -> Self {
        self.admin = address.to_owned();
        self
    }

    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(|&arg| arg.to_owned()));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn state_dir(&self) -> PathBuf {
        self.folder.path().join("state")
    }

    /// Starts the proxy and waits until it is ready.
    pub async fn start(self) -> Tagway {
        let tagway = self.start_unready().await;
        tagway.wait_until_ready().await;
        tagway
    }

    /// Starts the proxy and waits only until its admin listener answers.
    pub async fn start_unready(self) -> Tagway {
        let mut tagway = Tagway {
            process: Process::spawn(self.command()),
            admin: ([127, 0, 0, 1], 0).into(),
            listeners: Vec::new(),
            client: client(),
            launch: self,
        };
        tagway.find_listeners().await;
        tagway
    }

    /// For a start that should end by itself.
    pub async fn outcome(self) -> Outcome {
        Outcome::of(self.command()).await
    }

    fn config_file(&self) -> PathBuf {
        self.folder.path().join("tagway.toml")
    }

    fn command(&self) -> Command {
        let mut command = binary();
        command.args([self.subcommand, "--admin", &self.admin]);
        command.args(self.listen.iter().flat_map(|listen| ["--listen", listen]));
        command.arg("--state-dir").arg(self.state_dir());
        command.args(&self.args).envs(self.env.iter().cloned());
        command
    }
}

#[derive(Debug)]
pub struct Tagway {
    pub process: Process,
    admin: SocketAddr,
    listeners: Vec<(String, SocketAddr)>,
    client: Client,
    launch: Launch,
}

impl Tagway {
    /// `tagway run`
    pub fn run() -> Launch {
        Launch {
            subcommand: "run",
            listen: Some("127.0.0.1:0".into()),
            admin: "127.0.0.1:0".into(),
            args: Vec::new(),
            env: Vec::new(),
            folder: tempfile::tempdir().unwrap(),
        }
    }

    /// `tagway demo`
    pub fn demo() -> Launch {
        Launch {
            subcommand: "demo",
            ..Self::run()
        }
    }

    /// Kills the proxy, and starts it on new ports with the same state folder.
    pub async fn restart(&mut self) {
        self.restart_unready().await;
        self.wait_until_ready().await;
    }

    pub async fn restart_unready(&mut self) {
        self.process.kill();
        self.process = Process::spawn(self.launch.command());
        self.client = client();
        self.find_listeners().await;
    }

    pub async fn wait_until_ready(&self) {
        let status = async || self.admin(Method::GET, "/readyz").reply().await.status;
        eventually_eq("/readyz", status, 200).await;
    }

    pub fn state_dir(&self) -> PathBuf {
        self.launch.state_dir()
    }

    pub fn config_file(&self) -> PathBuf {
        self.launch.config_file()
    }

    /// The first listener.
    pub fn address(&self) -> SocketAddr {
        self.listeners[0].1
    }

    pub fn listener(&self, name: &str) -> SocketAddr {
        let found = self.listeners.iter().find(|(known, _)| known == name);
        found.unwrap_or_else(|| panic!("no listener {name}")).1
    }

    pub fn admin_address(&self) -> SocketAddr {
        self.admin
    }

    /// A request to the first listener. `url` is `HOST/PATH`, `HOST` or `/PATH`, as in a route.
    pub fn request(&self, method: Method, url: &str) -> RequestBuilder {
        let (host, path) = url.split_at(url.find('/').unwrap_or(url.len()));
        let request = self
            .client
            .request(method, format!("http://{}{path}", self.address()));
        match host {
            "" => request,
            host => request.header("host", host),
        }
    }

    pub fn get(&self, url: &str) -> RequestBuilder {
        self.request(Method::GET, url)
    }

    /// The name of the backend that answers `url`, or else the status, as in `"404"`.
    pub async fn answerer(&self, url: &str) -> String {
        self.get(url).reply().await.answerer()
    }

    pub async fn wait_for_answerer(&self, url: &str, expected: &str) {
        eventually_eq(url, async || self.answerer(url).await, expected).await;
    }

    /// A request to the admin listener, with the `TAGWAY_TOKEN` that the proxy was given, if any.
    pub fn admin(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self
            .client
            .request(method, format!("http://{}{path}", self.admin));
        match self.token() {
            Some(token) => request.bearer_auth(token),
            None => request,
        }
    }

    pub async fn read(&self, path: &str) -> Value {
        self.admin(Method::GET, path).reply().await.success().json()
    }

    /// Waits for a listed problem that mentions all of `words`, and returns it.
    pub async fn wait_for_problem(&self, words: &[&str]) -> Value {
        let matches = |problem: &Value| words.iter().all(|word| problem.to_string().contains(word));
        let what = format!("a problem that mentions {words:?}");
        eventually_some(&what, async || {
            self.problems().await.into_iter().find(matches)
        })
        .await
    }

    pub async fn problems(&self) -> Vec<Value> {
        serde_json::from_value(self.read("/v1/problems").await).unwrap()
    }

    pub async fn wait_for_log(&self, text: &str) {
        let what = format!("{text:?} in the log");
        eventually(&what, async || self.process.log().contains(text)).await;
    }

    /// Adds an instance to the built-in registry.
    pub async fn register(&self, service: &Service) {
        let path = format!("/v1/registry/{}/{}", service.name, service.id);
        let request = self.admin(Method::PUT, &path).json(&service.for_registry());
        request.reply().await.success();
    }

    pub async fn deregister(&self, service: &str, id: &str) {
        let path = format!("/v1/registry/{service}/{id}");
        self.admin(Method::DELETE, &path).reply().await.success();
    }

    /// Runs a client command, such as `["promote", "shop"]`, against this proxy.
    pub async fn command(&self, args: &[&str]) -> Outcome {
        let mut command = binary();
        command
            .args(args)
            .env("TAGWAY_ADMIN", self.admin.to_string());
        command.envs(self.token().map(|token| ("TAGWAY_TOKEN", token)));
        Outcome::of(command).await
    }

    fn token(&self) -> Option<&str> {
        let found = self
            .launch
            .env
            .iter()
            .find(|(name, _)| name == "TAGWAY_TOKEN");
        found.map(|(_, token)| token.as_str())
    }

    async fn find_listeners(&mut self) {
        self.admin = eventually_some("the admin listener", async || {
            self.process.assert_running();
            let log = self.process.log();
            let (_, rest) = log.split_once("admin listening address=")?;
            rest.split_once(char::is_whitespace)?.0.parse().ok()
        })
        .await;
        let listener = |listener: &Value| {
            let field = |name| listener[name].as_str().unwrap();
            (field("name").to_owned(), field("address").parse().unwrap())
        };
        let status = self.read("/v1/status").await;
        self.listeners = status["listeners"]
            .as_array()
            .unwrap()
            .iter()
            .map(listener)
            .collect();
    }
}

/// Runs a command that needs no proxy, such as `["check", file]`.
pub async fn run_tagway(args: &[&str]) -> Outcome {
    let mut command = binary();
    command.args(args);
    Outcome::of(command).await
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    async fn of(command: Command) -> Self {
        let mut command = tokio::process::Command::from(command);
        let output = in_time("tagway to exit", command.kill_on_drop(true).output())
            .await
            .unwrap();
        Self {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    /// Asserts exit code 0, and returns standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    /// Asserts exit code 1, with output that mentions all of `words`.
    #[track_caller]
    pub fn assert_failure(&self, words: &[&str]) {
        let mentions = |word: &&str| self.stderr.contains(word) || self.stdout.contains(word);
        assert!(
            self.code == Some(1) && words.iter().all(mentions),
            "{words:?}: {self:?}"
        );
    }
}

fn binary() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tagway"));
    command.env_clear();
    command
}
