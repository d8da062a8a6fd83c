//! A real Nomad agent, server and client in one, that runs tasks with `raw_exec`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::kill;
use nix::unistd::Pid;
use reqwest::{Certificate, Client, Method, RequestBuilder};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::sleep;

use super::certificates::write_certificates;
use super::port::PortRange;
use super::{Consul, Job, Port, Process, Reply, Request, Signal};
use super::{client, eventually, eventually_eq, eventually_some, tool};

const POLL_PAUSE: Duration = Duration::from_millis(100);
const MANAGEMENT_TOKEN: &str = "9b1d6c0e-52a7-4f38-8c14-7e3a5d20f6b9";

/// The settings with which a `Nomad` starts.
#[derive(Debug, Clone, Default)]
pub struct NomadOptions {
    /// The `HOST:PORT` of a Consul agent, for the Consul provider. Each Nomad needs its own. This
    /// runs Nomad 1.6, the last that places services on the Consul that the tests use.
    pub consul: Option<String>,
    /// Denies by default. The helpers use a management token; `Nomad::token` makes others.
    pub acl: bool,
    /// Serves HTTPS instead of HTTP.
    pub tls: bool,
    /// `dc1` by default.
    pub datacenter: Option<&'static str>,
    /// More agent configuration, as HCL.
    pub hcl: String,
    /// The RPC port of the server to join, as a client only. See `Nomad::add_client`.
    pub server: Option<u16>,
}

/// A running Nomad agent, with methods that call its API. Dropping it kills the agent and its
/// tasks.
pub struct Nomad {
    process: Process,
    options: NomadOptions,
    ports: Ports,
    client: Client,
    folder: TempDir,
}

/// The ports that are reserved for the agent, so that a restart can use the same ones.
struct Ports {
    http: Port,
    rpc: Port,
    serf: Port,
    /// Nomad always looks for a Consul. Without one, it looks here.
    no_consul: Port,
    tasks: PortRange,
}

impl Nomad {
    pub async fn start() -> Self {
        Self::start_with(NomadOptions::default()).await
    }

    pub async fn start_on(consul: &Consul) -> Self {
        Self::start_with(NomadOptions {
            consul: Some(format!("127.0.0.1:{}", consul.port())),
            ..NomadOptions::default()
        })
        .await
    }

    pub async fn start_with(options: NomadOptions) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let ports = Ports {
            http: Port::reserve(),
            rpc: Port::reserve(),
            serf: Port::reserve(),
            no_consul: Port::reserve(),
            tasks: PortRange::reserve(),
        };
        configure(folder.path(), &ports, &options);
        let mut nomad = Self {
            process: spawn(folder.path(), &options),
            client: client_for(folder.path(), &options),
            options,
            ports,
            folder,
        };
        nomad.wait_until_ready().await;
        nomad
    }

    /// A second node, in a datacenter of its own so that a job can choose it.
    pub async fn add_client(&self, datacenter: &'static str) -> Self {
        Self::start_with(NomadOptions {
            datacenter: Some(datacenter),
            server: Some(self.ports.rpc.number()),
            ..NomadOptions::default()
        })
        .await
    }

    /// Kills the agent. Its tasks run on, and its ports stay reserved for `restart`.
    pub fn stop(&mut self) {
        self.process.kill();
    }

    pub async fn restart(&mut self) {
        self.stop();
        self.client = client_for(self.folder.path(), &self.options);
        self.process = spawn(self.folder.path(), &self.options);
        self.wait_until_ready().await;
    }

    /// SIGSTOP makes a hung agent, and SIGCONT revives it.
    pub fn signal(&mut self, signal: Signal) {
        self.process.signal(signal);
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    pub fn port(&self) -> u16 {
        self.ports.http.number()
    }

    /// The port that a client joins.
    pub fn rpc_port(&self) -> u16 {
        self.ports.rpc.number()
    }

    pub fn url(&self) -> String {
        let scheme = if self.options.tls { "https" } else { "http" };
        format!("{scheme}://{}", self.ports.http.address())
    }

    /// The authority behind the agent's certificate.
    pub fn ca_file(&self) -> PathBuf {
        self.folder.path().join("ca.pem")
    }

    /// The `nomad` command, with every right on this agent.
    pub fn command(&self) -> Command {
        let mut command = Command::new(program(&self.options));
        command.env_clear().env("NOMAD_ADDR", self.url());
        command.envs(
            self.options
                .acl
                .then_some(("NOMAD_TOKEN", MANAGEMENT_TOKEN)),
        );
        command.envs(self.options.tls.then(|| ("NOMAD_CACERT", self.ca_file())));
        command
    }

    /// A request with every right, for a `path` such as `/v1/jobs`.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.client.request(method, self.url() + path);
        if self.options.acl {
            request.header("x-nomad-token", MANAGEMENT_TOKEN)
        } else {
            request
        }
    }

    pub async fn get(&self, path: &str) -> Value {
        let reply = self.request(Method::GET, path).reply().await;
        reply.success().json()
    }

    /// `get` for a loop. Nomad's replies are large, and a tight loop would starve its tasks.
    pub async fn poll(&self, path: &str) -> Value {
        sleep(POLL_PAUSE).await;
        self.get(path).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> Reply {
        let request = self.request(Method::POST, path).json(body);
        request.reply().await.success()
    }

    pub async fn create_namespace(&self, name: &str) {
        self.post("/v1/namespace", &json!({"Name": name})).await;
    }

    /// The secret of a new token whose policy has these HCL `rules`.
    pub async fn token(&self, rules: &str) -> String {
        let name = format!("policy-{}", fastrand::u64(..));
        let policy = json!({"Name": name, "Rules": rules});
        self.post(&format!("/v1/acl/policy/{name}"), &policy).await;
        let token = json!({"Type": "client", "Policies": [name]});
        let token = self.post("/v1/acl/token", &token).await.json();
        token["SecretID"].as_str().unwrap().to_owned()
    }

    /// Submits a job, or a new version of it. Returns the id of the deployment that this starts.
    pub async fn run(&self, job: &Job) -> String {
        let submitted = self.post("/v1/jobs", &json!({"Job": job.json()})).await;
        let index = submitted.json()["JobModifyIndex"].as_u64().unwrap();
        eventually_some("a deployment to start", async || {
            let latest = self.poll(&job.path("/deployment")).await;
            let id = latest["ID"].as_str()?.to_owned();
            (latest["JobSpecModifyIndex"] == index).then_some(id)
        })
        .await
    }

    /// Runs a job, and waits until its deployment has succeeded.
    pub async fn deploy(&self, job: &Job) {
        let deployment = self.run(job).await;
        self.wait_for_deployment(&deployment, "successful").await;
    }

    /// Does not wait for the job's tasks to end.
    pub async fn stop_job(&self, job: &Job) {
        let request = self.request(Method::DELETE, &job.path(""));
        request.reply().await.success();
    }

    /// `status` is `running`, `successful`, `failed` or `cancelled`.
    pub async fn wait_for_deployment(&self, id: &str, status: &str) {
        let observe = async || self.deployment(id).await["Status"].take();
        eventually_eq("the deployment", observe, status).await;
    }

    /// Waits until the deployment could be promoted.
    pub async fn wait_for_canaries(&self, id: &str) {
        let healthy =
            |group: &Value| group["HealthyAllocs"].as_u64() >= group["DesiredCanaries"].as_u64();
        eventually("the canaries to be healthy", async || {
            let deployment = self.deployment(id).await;
            let groups = deployment["TaskGroups"].as_object().unwrap();
            groups.values().all(healthy)
        })
        .await;
    }

    /// Promotes the canaries as soon as they are healthy.
    pub async fn promote(&self, id: &str) {
        self.wait_for_canaries(id).await;
        let all = json!({"DeploymentID": id, "All": true});
        self.post(&format!("/v1/deployment/promote/{id}"), &all)
            .await;
    }

    /// Returns the job's allocations, including those that have ended.
    pub async fn allocations(&self, job: &Job) -> Vec<Value> {
        serde_json::from_value(self.poll(&job.path("/allocations")).await).unwrap()
    }

    /// The ids of the job's allocations that run.
    pub async fn running(&self, job: &Job) -> Vec<String> {
        self.allocations(job)
            .await
            .iter()
            .filter(|allocation| allocation["ClientStatus"] == "running")
            .map(|allocation| allocation["ID"].as_str().unwrap().to_owned())
            .collect()
    }

    pub async fn wait_for_running(&self, job: &Job, count: usize) {
        let running = async || self.running(job).await.len();
        eventually_eq("the number of running allocations", running, count).await;
    }

    async fn deployment(&self, id: &str) -> Value {
        self.poll(&format!("/v1/deployment/{id}")).await
    }

    async fn wait_until_ready(&mut self) {
        eventually("Nomad to start", async || {
            self.process.assert_running();
            if self.options.acl {
                // Nomad refuses a second bootstrap, which does no harm.
                let url = self.url() + "/v1/acl/bootstrap";
                let secret = json!({"BootstrapSecret": MANAGEMENT_TOKEN});
                Reply::to(self.client.post(url).json(&secret)).await.ok();
            }
            let reply = Reply::to(self.request(Method::GET, "/v1/nodes")).await;
            reply.is_ok_and(|reply| reply.status == 200 && reply.json()[0]["Status"] == "ready")
        })
        .await;
    }
}

/// Tasks, their executors, mounts and cgroups are built to outlive the agent.
impl Drop for Nomad {
    fn drop(&mut self) {
        self.stop();
        let folder = self.folder.path().canonicalize().unwrap();
        // The loop repeats, since an executor may be starting its task at this moment.
        while let offspring @ [_, ..] = &processes_in(&folder)[..] {
            for &process in offspring {
                kill(process, Signal::SIGKILL).ok();
            }
        }
        let mounts = fs::read_to_string("/proc/mounts").unwrap_or_default();
        let points = mounts.lines().filter_map(|line| line.split(' ').nth(1));
        for point in points.filter(|point| Path::new(point).starts_with(&folder)) {
            Command::new("umount").args(["-l", point]).status().ok();
        }
        let allocations = fs::read_dir(folder.join("data/alloc"));
        for allocation in allocations.into_iter().flatten().flatten() {
            let name = format!("{}.*", allocation.file_name().display());
            let cgroups = ["/sys/fs/cgroup", "-type", "d", "-name", &name, "-delete"];
            Command::new("find").args(cgroups).output().ok();
        }
    }
}

/// Every process that the agent starts has its working directory in the agent's private folder, and
/// no other process does.
fn processes_in(folder: &Path) -> Vec<Pid> {
    let inside = |entry: fs::DirEntry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        let working = fs::read_link(entry.path().join("cwd")).ok()?;
        working.starts_with(folder).then(|| Pid::from_raw(id))
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(inside).collect()
}

fn program(options: &NomadOptions) -> PathBuf {
    tool(match options.consul {
        Some(_) => "nomad-1.6",
        None => "nomad",
    })
}

fn spawn(folder: &Path, options: &NomadOptions) -> Process {
    let mut command = Command::new(program(options));
    command.env_clear().current_dir(folder);
    command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command.args(["agent", "-config=agent.hcl", "-config=more.hcl"]);
    match options.server {
        Some(port) => command.args(["-client", &format!("-servers=127.0.0.1:{port}")]),
        None => command.arg("-dev"),
    };
    Process::spawn(command)
}

fn client_for(folder: &Path, options: &NomadOptions) -> Client {
    let plain = client();
    if !options.tls {
        return plain;
    }
    let authority = Certificate::from_pem(&fs::read(folder.join("ca.pem")).unwrap()).unwrap();
    let builder = Client::builder().no_proxy().tls_certs_only([authority]);
    builder.build().unwrap()
}

/// Keeps the agent on loopback, and from calling home, cloud metadata services or Docker.
fn configure(folder: &Path, ports: &Ports, options: &NomadOptions) {
    let [http, rpc, serf] = [&ports.http, &ports.rpc, &ports.serf].map(Port::number);
    let (first_port, last_port) = ports.tasks.bounds();
    let no_consul = ports.no_consul.address().to_string();
    let consul = options.consul.as_ref().unwrap_or(&no_consul);
    let datacenter = options.datacenter.unwrap_or("dc1");
    let NomadOptions { acl, tls, .. } = options;
    let path = folder.display();
    let mut config = format!(
        r#"
name                 = "agent"
datacenter           = "{datacenter}"
bind_addr            = "127.0.0.1"
data_dir             = "{path}/data"
log_level            = "INFO"
disable_update_check = true
ports {{ http = {http}, rpc = {rpc}, serf = {serf} }}
advertise {{ http = "127.0.0.1", rpc = "127.0.0.1", serf = "127.0.0.1" }}
acl {{ enabled = {acl} }}
vault {{ enabled = false }}
consul {{
  address          = "{consul}"
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}}
client {{
  network_interface       = "lo"
  min_dynamic_port        = {first_port}
  max_dynamic_port        = {last_port}
  cpu_total_compute       = 4000
  memory_total_mb         = 16384
  gc_disk_usage_threshold = 100
  options = {{
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,vault"
    "driver.allowlist"     = "raw_exec"
  }}
}}
plugin "raw_exec" {{ config {{ enabled = true }} }}
plugin "docker" {{ config {{ endpoint = "unix://{path}/no-docker.sock" }} }}
"#
    );
    if *tls {
        write_certificates(folder);
        config += r#"tls { http = true, ca_file = "ca.pem", cert_file = "agent.pem", key_file = "agent.key" }"#;
    }
    // Nomad 1.6 refuses these keys.
    if options.consul.is_none() {
        config += "\nreporting { license { enabled = false } }\n";
        config = config.replace(
            "client {\n",
            "client {\n  preferred_address_family = \"ipv4\"\n",
        );
    } else {
        // Nomad would give the cgroups random names, which cannot be told from another agent's.
        config = config.replace("config { enabled", "config { no_cgroups = true, enabled");
    }
    fs::write(folder.join("agent.hcl"), config).unwrap();
    fs::write(folder.join("more.hcl"), &options.hcl).unwrap();
}
