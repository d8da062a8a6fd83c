//! Runs from tagway the checks that Nomad does not run, or whose results it cannot reach.
//!
//! Each instance that needs probes has one task, which reports its first result and each change.

use std::io::ErrorKind;
use std::time::Duration;

use futures::future::join_all;
use reqwest::Method;
use tagway_config::Address;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::job::{CheckSpec, Service, has_variable};
use crate::api::root_cause;
use crate::model::FailingCheck;
use crate::sources::prober::Prober;

/// A check's own interval and timeout are kept within these.
const MIN_DURATION: Duration = Duration::from_secs(1);
const MAX_DURATION: Duration = Duration::from_secs(5);

/// A check that tagway sends to an instance's own address.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Probe {
    /// The name of the job's check. Empty if the service has none.
    name: String,
    /// The HTTP check to send. Without one, the probe only connects.
    request: Option<CheckSpec>,
    interval: Duration,
    timeout: Duration,
    /// Whether the probe tests all that the job's check tests.
    pub is_exact: bool,
    /// Whether a refused connection passes, since it shows that the machine is up.
    allows_refusal: bool,
}

impl Probe {
    /// The probe for a service with no check. One whose tags have a UDP route may take no TCP at all.
    pub fn connect(tags: &[String]) -> Self {
        let is_for_udp = |tag: &String| {
            let tag = tag.to_ascii_lowercase();
            tag.contains("proto=udp")
                || tag.contains(".udp.routers.")
                || tag.contains(".udp.services.")
        };
        Self {
            name: String::new(),
            request: None,
            interval: MIN_DURATION,
            timeout: Duration::from_secs(2),
            is_exact: true,
            allows_refusal: tags.iter().any(is_for_udp),
        }
    }

    /// The probe for a job's check. A check over TLS, on another port or with a variable in it
    /// becomes a plain connection.
    pub fn of(service: &Service, check: &CheckSpec) -> Self {
        let identity = &check.identity;
        let is_http = identity.r#type.eq_ignore_ascii_case("http");
        let headers = check.header.values().flatten().flatten();
        let mut texts = headers.chain([&identity.path, &identity.method, &check.body]);
        let is_exact = service.port_of(check) == service.port_label
            && !identity.protocol.eq_ignore_ascii_case("https")
            && !texts.any(|text| has_variable(text));
        Self {
            name: identity.name.clone(),
            request: (is_http && is_exact).then(|| check.clone()),
            interval: Duration::from_nanos(identity.interval).clamp(MIN_DURATION, MAX_DURATION),
            timeout: Duration::from_nanos(identity.timeout).clamp(MIN_DURATION, MAX_DURATION),
            is_exact,
            allows_refusal: false,
        }
    }

    /// Runs the probe once. The error says why it fails.
    async fn run(&self, prober: &Prober, address: &Address) -> Result<(), String> {
        let ask = async {
            match &self.request {
                Some(check) => run_http(prober, address, check).await,
                None => match TcpStream::connect((address.host(), address.port())).await {
                    Err(error)
                        if self.allows_refusal && error.kind() == ErrorKind::ConnectionRefused =>
                    {
                        Ok(())
                    }
                    connected => connected.map(drop).map_err(|error| error.to_string()),
                },
            }
        };
        let outcome = timeout(self.timeout, ask).await;
        outcome.unwrap_or_else(|_| Err(format!("no answer in {:?}", self.timeout)))
    }

    fn failure(&self, cause: &str) -> FailingCheck {
        let name = if self.name.is_empty() {
            "tcp"
        } else {
            &self.name
        };
        FailingCheck::new(name, &format!("tagway's own probe: {cause}"))
    }
}

/// Like Nomad, takes any status below 400 for a success.
async fn run_http(prober: &Prober, address: &Address, check: &CheckSpec) -> Result<(), String> {
    let method = Method::from_bytes(check.identity.method.as_bytes()).unwrap_or(Method::GET);
    let path = check.identity.path.trim_start_matches('/');
    let mut request = prober.request(method, &format!("http://{address}/{path}"));
    for (name, values) in &check.header {
        for value in values.iter().flatten() {
            request = request.header(name, value);
        }
    }
    if !check.body.is_empty() {
        request = request.body(check.body.clone());
    }
    match request.send().await {
        Ok(response) if response.status().as_u16() < 400 => Ok(()),
        Ok(response) => Err(format!("answered {}", response.status())),
        Err(error) => Err(root_cause(&error.without_url())),
    }
}

/// The first result of a [`RunningProbes`], or one that differs from the last.
pub(super) struct ProbeOutcome {
    pub allocation: String,
    pub registration: String,
    pub serial: u64,
    /// The first probe that fails, if any does.
    pub failure: Option<FailingCheck>,
}

/// The probes of one instance. Dropping it stops them.
pub(super) struct RunningProbes {
    pub address: Address,
    pub probes: Vec<Probe>,
    /// Tells these probes' outcomes from those of the probes that they replaced.
    pub serial: u64,
    _task: JoinSet<()>,
}

/// Starts probes, and collects their outcomes.
pub(super) struct ProbeRunner {
    prober: Prober,
    started: u64,
    sender: mpsc::UnboundedSender<ProbeOutcome>,
    outcomes: mpsc::UnboundedReceiver<ProbeOutcome>,
}

impl ProbeRunner {
    pub fn new() -> Self {
        let (sender, outcomes) = mpsc::unbounded_channel();
        Self {
            prober: Prober::default(),
            started: 0,
            sender,
            outcomes,
        }
    }

    pub fn start(
        &mut self,
        allocation: &str,
        registration: &str,
        address: Address,
        probes: Vec<Probe>,
    ) -> RunningProbes {
        self.started += 1;
        let serial = self.started;
        let (allocation, registration) = (allocation.to_owned(), registration.to_owned());
        let (prober, sender) = (self.prober.clone(), self.sender.clone());
        let (target, own_probes) = (address.clone(), probes.clone());
        let interval = probes.iter().map(|probe| probe.interval).min();
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut last = Vec::new();
            loop {
                let runs = own_probes.iter().map(|probe| probe.run(&prober, &target));
                let results = join_all(runs).await;
                if results != last {
                    let failure = own_probes
                        .iter()
                        .zip(&results)
                        .find_map(|(probe, result)| Some(probe.failure(result.as_ref().err()?)));
                    last = results;
                    let outcome = ProbeOutcome {
                        allocation: allocation.clone(),
                        registration: registration.clone(),
                        serial,
                        failure,
                    };
                    if sender.send(outcome).is_err() {
                        return;
                    }
                }
                sleep(interval.unwrap_or(MAX_DURATION)).await;
            }
        });
        RunningProbes {
            address,
            probes,
            serial,
            _task: task,
        }
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Option<ProbeOutcome> {
        self.outcomes.recv().await
    }
}
