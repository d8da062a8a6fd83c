//! A Nomad job in which each group's one task runs an `App`.

use std::time::Duration;

use serde_json::{Value, json};

use super::App;

/// Where Nomad registers a service.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Provider {
    Nomad,
    Consul,
}

/// A builder for a Nomad job. By default the job has one instance of version `v1`, with a checked
/// service on the group and no delays.
#[derive(Debug, Clone)]
pub struct Job {
    /// The name of the job and of its service.
    pub name: String,
    namespace: String,
    service_on_task: bool,
    service: Value,
    group: Value,
    task: Value,
    other_groups: Vec<Value>,
}

impl Job {
    pub fn new(name: &str) -> Self {
        let (program, args) = App::command_line();
        let check = json!({
            "Name": "health",
            "Type": "http",
            "Path": "/health",
            "Interval": seconds(1),
            "Timeout": seconds(10),
        });
        let job = Self {
            name: name.to_owned(),
            namespace: "default".into(),
            service_on_task: false,
            service: json!({"Name": name, "PortLabel": "http", "Checks": [check]}),
            group: json!({
                "Name": "web",
                "Count": 1,
                "Networks": [{"DynamicPorts": [{"Label": "http"}]}],
                "EphemeralDisk": {"SizeMB": 10},
                "RestartPolicy": {"Attempts": 10, "Delay": seconds(1)},
                "Update": {"MaxParallel": 1, "MinHealthyTime": seconds(1)},
            }),
            task: json!({
                "Name": "app",
                "Driver": "raw_exec",
                "Config": {"command": program, "args": args},
                "Env": {"APP_PORT": "${NOMAD_PORT_http}"},
                "Resources": {"CPU": 20, "MemoryMB": 256},
                "LogConfig": {"MaxFiles": 1, "MaxFileSizeMB": 1},
            }),
            other_groups: Vec::new(),
        };
        job.provider(Provider::Nomad).version("v1")
    }

    /// Each app answers as `VERSION-ALLOCATION`, with the allocation's whole id.
    pub fn version(self, version: &str) -> Self {
        self.env("APP_NAME", &format!("{version}-${{NOMAD_ALLOC_ID}}"))
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.task["Env"][name] = json!(value);
        self
    }

    pub fn provider(mut self, provider: Provider) -> Self {
        self.service["Provider"] = json!(match provider {
            Provider::Nomad => "nomad",
            Provider::Consul => "consul",
        });
        self
    }

    /// See `Nomad::create_namespace`.
    pub fn namespace(mut self, namespace: &str) -> Self {
        self.namespace = namespace.to_owned();
        self
    }

    pub fn count(mut self, count: usize) -> Self {
        self.group["Count"] = json!(count);
        self
    }

    pub fn tags(mut self, tags: &[&str]) -> Self {
        self.service["Tags"] = json!(tags);
        self
    }

    pub fn canary_tags(mut self, tags: &[&str]) -> Self {
        self.service["CanaryTags"] = json!(tags);
        self
    }

    pub fn without_check(mut self) -> Self {
        self.service["Checks"] = json!([]);
        self
    }

    pub fn service_on_task(mut self) -> Self {
        self.service_on_task = true;
        self
    }

    pub fn group_delay(mut self, shutdown_delay: Duration) -> Self {
        self.group["ShutdownDelay"] = json!(shutdown_delay.as_nanos());
        self
    }

    pub fn task_delay(mut self, shutdown_delay: Duration) -> Self {
        self.task["ShutdownDelay"] = json!(shutdown_delay.as_nanos());
        self
    }

    pub fn canaries(self, count: usize) -> Self {
        self.update("Canary", json!(count))
    }

    /// Fails and reverts a deployment that is not healthy within `deadline`.
    pub fn auto_revert_after(self, deadline: Duration) -> Self {
        self.update("AutoRevert", json!(true))
            .update("HealthyDeadline", json!(deadline.as_nanos()))
            .update("ProgressDeadline", json!(deadline.as_nanos() + 1))
    }

    /// Sets a key of the `update` block, as the API names it.
    pub fn update(mut self, key: &str, value: Value) -> Self {
        self.group["Update"][key] = value;
        self
    }

    /// Adds the group of `other`, so that one deployment covers both.
    pub fn beside(mut self, other: &Self) -> Self {
        let mut group = other.whole_group();
        group["Name"] = json!(other.name);
        self.other_groups.push(group);
        self
    }

    /// The job as the API takes it, under the key `Job`.
    pub fn json(&self) -> Value {
        let groups = [&[self.whole_group()][..], &self.other_groups].concat();
        json!({
            "ID": self.name,
            "Namespace": self.namespace,
            "Datacenters": ["*"],
            "TaskGroups": groups,
        })
    }

    fn whole_group(&self) -> Value {
        let (mut group, mut task) = (self.group.clone(), self.task.clone());
        if self.service_on_task {
            task["Services"] = json!([self.service]);
        } else {
            group["Services"] = json!([self.service]);
        }
        group["Tasks"] = json!([task]);
        group
    }

    /// The job's path in the API, with `rest` added, as in `/allocations`.
    pub fn path(&self, rest: &str) -> String {
        format!("/v1/job/{}{rest}?namespace={}", self.name, self.namespace)
    }
}

fn seconds(count: u64) -> u128 {
    Duration::from_secs(count).as_nanos()
}
