//! A running tagway process, with methods to send it traffic and to use its admin API.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use reqwest::{Client, Method, RequestBuilder};
use serde_json::Value;

use super::command::binary;
use super::{Backend, Launch, Outcome, Process, Request, Service, client};
use super::{eventually, eventually_eq, eventually_some};

/// A running tagway process. Start one with `Tagway::run()`. Dropping it kills the process.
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
        Launch::new("run")
    }

    /// `tagway demo`
    pub fn demo() -> Launch {
        Launch::new("demo")
    }

    pub(super) async fn spawn(launch: Launch) -> Self {
        let mut tagway = Self {
            process: Process::spawn(launch.command()),
            admin: ([127, 0, 0, 1], 0).into(),
            listeners: Vec::new(),
            client: client(),
            launch,
        };
        tagway.find_listeners().await;
        tagway
    }

    /// Kills the proxy, and starts it on new ports with the same state folder.
    pub async fn restart(&mut self) {
        self.restart_unready().await;
        self.wait_until_ready().await;
    }

    pub async fn restart_unready(&mut self) {
        self.restart_as(self.launch.command()).await;
    }

    /// Restarts under a soft and a hard limit on open files.
    pub async fn restart_with_open_files(&mut self, soft: usize, hard: usize) {
        let (tagway, mut shell) = (self.launch.command(), Command::new("/bin/sh"));
        let script = format!("ulimit -Sn {soft} && ulimit -Hn {hard} && exec \"$@\"");
        shell.env_clear().args(["-c", &script, "sh"]);
        shell.arg(tagway.get_program()).args(tagway.get_args());
        self.restart_as(shell).await;
        self.wait_until_ready().await;
    }

    /// Starts the same command again with `--upgrade` and `args`, and does not wait for it.
    pub fn spawn_successor(&self, args: &[&str]) -> Process {
        let mut command = self.launch.command();
        command.arg("--upgrade").args(args);
        Process::spawn(command)
    }

    /// As `spawn_successor`, with more variables in place of more flags.
    pub fn spawn_successor_with(&self, variables: &[(&str, &str)]) -> Process {
        let mut command = self.launch.command();
        command.arg("--upgrade").envs(variables.iter().copied());
        Process::spawn(command)
    }

    /// Has a successor take over, and returns the old process.
    pub async fn upgrade(&mut self, args: &[&str]) -> Process {
        let successor = self.spawn_successor(args);
        let old = std::mem::replace(&mut self.process, successor);
        self.wait_for_log("took over").await;
        self.client = client();
        self.find_listeners().await;
        old
    }

    /// The value of a series, as in `tagway_ready` or `tagway_source_up{source="consul"}`.
    pub async fn series(&self, series: &str) -> Option<f64> {
        let text = self.admin(Method::GET, "/metrics").reply().await.body;
        let value = |line: &str| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok();
        text.lines().find_map(value)
    }

    async fn restart_as(&mut self, command: Command) {
        self.process.kill();
        self.process = Process::spawn(command);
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

    /// Renames a new config file over the old one, as editors and deploy tools do.
    pub fn replace_config(&self, text: &str) {
        let draft = self.config_file().with_extension("draft");
        fs::write(&draft, text).unwrap();
        fs::rename(draft, self.config_file()).unwrap();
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

    /// A request to the admin listener, with the token that the proxy was given, if any.
    pub fn admin(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self
            .client
            .request(method, format!("http://{}{path}", self.admin));
        match self.launch.token() {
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

    /// Returns the service's instances, or none for an unknown service.
    pub async fn instances(&self, service: &str) -> Vec<Value> {
        let reply = self
            .admin(Method::GET, &format!("/v1/services/{service}"))
            .reply()
            .await;
        if reply.status == 404 {
            return Vec::new();
        }
        let service = reply.success().json();
        let pools = service["pools"].as_array().unwrap().iter();
        pools
            .flat_map(|pool| pool["instances"].as_array().unwrap().clone())
            .collect()
    }

    pub async fn wait_for_instances(&self, service: &str, count: usize) {
        let listed = async || self.instances(service).await.len();
        eventually_eq("the number of instances", listed, count).await;
    }

    /// The pools that get traffic, as in `{"blue": 90.0, "green": 10.0}`.
    pub async fn shares(&self, service: &str) -> Value {
        let service = self.read(&format!("/v1/services/{service}")).await;
        let share =
            |pool: &Value| Some((pool["name"].as_str()?.to_owned(), pool["percent"].as_f64()?));
        let shares = service["pools"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(share);
        shares.filter(|(_, percent)| *percent > 0.0).collect()
    }

    /// The sum of the series of `tagway_NAME` that have all of `labels`, such as `pool="blue"`.
    pub async fn metric_sum(&self, name: &str, labels: &[&str]) -> f64 {
        let scrape = self.admin(Method::GET, "/metrics").reply().await.body;
        let value = |line: &str| {
            let (series, value) = line.rsplit_once(' ')?;
            let wanted = series.split('{').next()?.strip_prefix("tagway_")? == name
                && labels.iter().all(|label| series.contains(label));
            wanted.then(|| value.parse::<f64>().unwrap())
        };
        scrape.lines().filter_map(value).sum()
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

    /// Registers `backend` as an instance of `service`, and waits until the routes include it.
    pub async fn publish(&self, service: &str, backend: &Backend, tags: &[&str]) {
        self.register(&Service::on(service, backend).tags(tags))
            .await;
        let listed = async || {
            self.instances(service)
                .await
                .iter()
                .any(|i| i["id"] == backend.name())
        };
        eventually("the instance to be listed", listed).await;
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
        command.envs(self.launch.token().map(|token| ("TAGWAY_TOKEN", token)));
        Outcome::of(command).await
    }

    async fn find_listeners(&mut self) {
        self.admin = eventually_some("the admin listener", async || {
            self.process.assert_running();
            let log = self.process.log();
            // The log may be text or JSON.
            let (_, rest) = log.split_once("admin listening")?.1.split_once("address")?;
            let rest = rest.trim_start_matches(['=', '"', ':']);
            rest.split_once([' ', '\n', '"'])?.0.parse().ok()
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
