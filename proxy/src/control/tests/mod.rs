//! Tests the control plane from catalog changes to routing decisions, with no network.
//!
//! A [`World`] holds a model and a clock that the test moves. `World::answers` sends 1,000 requests
//! through the route table, and says who got them.

mod budgets;
mod dialects;
mod guards;
mod history;
mod maintenance;
mod nomad;
mod routes;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_config::{Action, Config, Overrides};
use tagway_discovery::{Changes, Health, Instance, Placement, Source, Usage};
use tagway_engine::routing::{Dispatch, HashKey, Request, dispatch};
use tagway_engine::upstream::{Attempts, Picker};

use super::Snapshot;
use super::model::Model;

pub struct World {
    model: Model,
    pub snapshot: Snapshot,
    now: Instant,
}

/// `"7 blue;route=a.com"` is the instance registered seventh; a tag `down` makes it critical.
/// Other tags stand for what Nomad says (`marked`, `unknown`, `stopping`) and for datacenters.
fn instance(service: &str, text: &str) -> Instance {
    let (id, tags) = text.split_once(' ').unwrap();
    let mut instance = Instance::new(Source::Consul, service, id, "127.0.0.1:1".parse().unwrap());
    let tag = |tag: &str| {
        if tag.contains('=') && !tag.starts_with("traefik.") && !tag.starts_with("urlprefix-") {
            format!("tagway.{tag}")
        } else {
            tag.into()
        }
    };
    instance.tags = tags.split(';').map(tag).collect();
    instance.registered = id.parse().unwrap();
    if tags.contains("down") {
        instance.health = Health::Critical;
    }
    instance.stopping = tags.contains("stopping");
    instance.datacenter = ["east", "west"]
        .into_iter()
        .find(|dc| tags.ends_with(dc))
        .unwrap_or("home")
        .into();
    instance.placement = match tags {
        _ if tags.contains("marked") => Placement::Canary,
        _ if tags.contains("unknown") => Placement::Unclassified,
        _ => Placement::Regular,
    };
    instance
}

impl World {
    pub fn new(config: &str) -> Self {
        let config = Config::parse("", config, &Overrides::default()).unwrap();
        let mut model = Model::new(Arc::new(config), Usage::default());
        let now = Instant::now();
        let snapshot = model.rebuild(now).snapshot;
        Self {
            model,
            snapshot,
            now,
        }
    }

    pub fn set(&mut self, service: &str, instances: &[impl AsRef<str>]) {
        let mut changes = Changes::default();
        let instances = instances
            .iter()
            .map(|text| instance(service, text.as_ref()));
        changes
            .instances
            .insert((service.into(), Source::Consul), instances.collect());
        self.model.apply(changes);
        self.wait(0);
    }

    fn remove(&mut self, service: &str) {
        self.set(service, &[""; 0]);
    }

    pub fn policy(&mut self, service: &str, key: &str, value: &str) {
        let mut changes = Changes::default();
        changes
            .policies
            .insert(service.into(), [(key.into(), value.into())].into());
        self.model.apply(changes);
        self.wait(0);
    }

    pub fn service(&self, name: &str) -> Arc<super::Service> {
        self.snapshot.services[name].clone()
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.snapshot = self.model.rebuild(self.now).snapshot;
    }

    fn send(&self, url: &str, hash_key: u64) -> Option<Dispatch> {
        let (host, path) = url.split_at(url.find('/').unwrap());
        let headers = tagway_wire::Headers::default();
        let request = Request::sample(host, path, &headers);
        let picker = &mut Picker {
            attempts: &Attempts::default(),
            settings: &self.snapshot.config.upstream,
            now: self.now,
            rng: fastrand::Rng::with_seed(hash_key),
        };
        dispatch(
            &self.snapshot.table,
            &request,
            None,
            HashKey(hash_key),
            picker,
        )
    }

    /// Who gets the requests for `url`, each with a percentage to the nearest ten unless one gets
    /// all.
    pub fn answers(&self, url: &str) -> String {
        let mut counts = BTreeMap::<String, u32>::new();
        for hash_key in 0..1000 {
            let answer = match self.send(url, hash_key) {
                None => "404".into(),
                Some(Dispatch {
                    instance: Ok(picked),
                    ..
                }) => format!("#{}", picked.endpoint.key.id),
                Some(sent) if sent.target.spec.action == Action::Shut => "shut".into(),
                Some(sent) if sent.target.wait_until > Some(self.now) => "wait".into(),
                Some(_) => "503".into(),
            };
            *counts.entry(answer).or_default() += 1;
        }
        let show = |(answer, count): (String, u32)| match count {
            1000 => answer,
            _ => format!("{answer}:{}", (count + 50) / 100 * 10),
        };
        counts.into_iter().map(show).collect::<Vec<_>>().join(" ")
    }

    pub fn problems(&self) -> Vec<&str> {
        self.snapshot
            .problems()
            .map(|problem| problem.kind.as_str())
            .collect()
    }
}
