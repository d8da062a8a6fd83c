//! The instances as they really are. Each change is passed on to the servers, as their agents would.

use std::collections::BTreeMap;
use std::time::Duration;

use super::models::api::uuid;
use super::models::{consul, nomad};
use super::setup::{API, BUSY_SERVICES, ROLLOUT_PLAN};
use super::world::World;

#[derive(Default)]
pub struct Fleet {
    /// By the id of the registration. Those that have left stay here.
    pub instances: BTreeMap<String, Instance>,
    pub deploys_under_way: usize,
}

#[derive(Debug, Clone)]
pub struct Instance {
    pub id: String,
    /// For the trace, such as `shop-7`.
    pub name: String,
    pub service: usize,
    pub node: String,
    pub allocation: String,
    pub stage: Stage,
    pub stage_since: Duration,
    pub left_at: Option<Duration>,
    pub version: Version,
    number: u16,
}

#[derive(Debug, Clone, Default)]
pub struct Version {
    pub color: Option<&'static str>,
    pub is_canary: bool,
    /// A broken version passes its check, and answers every request with an error.
    pub is_broken: bool,
    pub deployment: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Registered, but not yet running.
    Placed,
    Booting,
    Healthy,
    /// Deregistered, and waiting out its `shutdown_delay`.
    Leaving,
    Exited,
}

impl World {
    /// Returns the new instance's id.
    pub fn place(&self, service: usize, version: Version, stage: Stage) -> String {
        let mut fleet = self.fleet.lock();
        let number = fleet.instances.len() as u16 + 1;
        let service_name = &self.setup.services[service].name;
        let name = format!("{service_name}-{number}");
        let allocation = uuid(number.into(), 0);
        let id = match self.nomad {
            Some(_) => format!("_nomad-task-{allocation}-group-web-{name}"),
            None => name.clone(),
        };
        let instance = Instance {
            id: id.clone(),
            name,
            service,
            node: format!("node{}", number % 4),
            allocation,
            stage,
            stage_since: self.now(),
            left_at: None,
            version,
            number,
        };
        self.log(format_args!("{} is {stage:?}", instance.describe()));
        self.announce(&instance);
        fleet.instances.insert(id.clone(), instance);
        id
    }

    pub fn set_stage(&self, id: &str, stage: Stage) {
        let mut fleet = self.fleet.lock();
        let instance = fleet.instances.get_mut(id).unwrap();
        (instance.stage, instance.stage_since) = (stage, self.now());
        if stage == Stage::Leaving {
            instance.left_at = Some(self.now());
        }
        if matches!(stage, Stage::Healthy | Stage::Leaving) {
            self.log(format_args!("{} is {stage:?}", instance.name));
        }
        self.announce(instance);
    }

    pub fn retag_as_stable(&self, id: &str) {
        let mut fleet = self.fleet.lock();
        let instance = fleet.instances.get_mut(id).unwrap();
        instance.version.is_canary = false;
        self.log(format_args!("{} is promoted", instance.name));
        self.announce(instance);
    }

    /// Registers everything again, as the agents do when the servers have lost their state.
    pub fn resync(&self) {
        let fleet = self.fleet.lock();
        self.log("the agents register everything again");
        for instance in fleet.instances.values() {
            self.announce(instance);
        }
    }

    /// The service's instances that have not begun to leave.
    pub fn registered(&self, service: usize) -> Vec<Instance> {
        let fleet = self.fleet.lock();
        let instances = fleet.instances.values();
        let registered = instances.filter(|it| it.service == service && it.stage < Stage::Leaving);
        registered.cloned().collect()
    }

    /// Nomad's word counts even before the instance has been retagged.
    pub fn is_canary(&self, instance: &Instance) -> bool {
        let is_promoted = |store: &nomad::Store| {
            let allocation = store.allocation(&instance.allocation);
            allocation.is_some_and(|allocation| !allocation.is_canary)
        };
        instance.version.is_canary && !self.nomad.iter().any(|it| it.read(is_promoted))
    }

    fn announce(&self, instance: &Instance) {
        let is_registered = instance.stage < Stage::Leaving;
        if let Some(nomad) = &self.nomad {
            let allocation = self.allocation_of(instance);
            nomad.write(|store| store.put_allocation(allocation));
        }
        match (&self.consul, &self.nomad) {
            (Some(consul), _) if is_registered => {
                consul.write(|store| store.register(self.consul_registration(instance)));
            }
            (Some(consul), _) => consul.write(|store| store.deregister(&instance.id)),
            (_, Some(nomad)) if is_registered => {
                nomad.write(|store| store.register(self.nomad_registration(instance)));
            }
            (_, Some(nomad)) => nomad.write(|store| store.deregister(&instance.id)),
            (None, None) => unreachable!("every platform has a server"),
        }
    }

    /// Where Nomad says which instances are canaries, only every other one has the tag too.
    fn tags(&self, instance: &Instance) -> Vec<String> {
        let host = &self.setup.services[instance.service].host;
        let mut tags = vec![format!("tagway.route={host}")];
        tags.extend(instance.version.color.map(String::from));
        if instance.version.is_canary && (self.nomad.is_none() || instance.number % 2 == 1) {
            tags.push("canary".into());
        }
        if instance.service == API && self.setup.tags_rollouts {
            tags.push(format!("tagway.rollout={ROLLOUT_PLAN}"));
        }
        tags
    }

    fn consul_registration(&self, instance: &Instance) -> consul::Registration {
        let (status, output) = match instance.stage {
            Stage::Placed => ("critical", ""),
            Stage::Booting => ("critical", "connection refused"),
            _ => ("passing", "200 OK"),
        };
        let check = consul::Check {
            status: status.into(),
            output: output.into(),
        };
        consul::Registration {
            node: instance.node.clone(),
            id: instance.id.clone(),
            service: self.setup.services[instance.service].name.clone(),
            tags: self.tags(instance),
            address: instance.address(),
            port: instance.port(),
            check: self.has_check(instance.service).then_some(check),
        }
    }

    /// Every other quiet service has none, so that the list of all checks says nothing of it.
    pub fn has_check(&self, service: usize) -> bool {
        service < BUSY_SERVICES || service % 2 == 1
    }

    fn nomad_registration(&self, instance: &Instance) -> nomad::Registration {
        let service = &self.setup.services[instance.service];
        nomad::Registration {
            id: instance.id.clone(),
            namespace: service.namespace.into(),
            service: service.name.clone(),
            allocation: instance.allocation.clone(),
            node: instance.node.clone(),
            tags: self.tags(instance),
            address: instance.address(),
            port: instance.port(),
        }
    }

    fn allocation_of(&self, instance: &Instance) -> nomad::Allocation {
        let service = &self.setup.services[instance.service];
        let (client_status, desired_status, check_status) = match instance.stage {
            Stage::Placed => ("pending", "run", "pending"),
            Stage::Booting => ("running", "run", "failure"),
            Stage::Healthy => ("running", "run", "success"),
            Stage::Leaving => ("running", "stop", "success"),
            Stage::Exited => ("complete", "stop", "failure"),
        };
        nomad::Allocation {
            id: instance.allocation.clone(),
            namespace: service.namespace.into(),
            node: instance.node.clone(),
            service: service.name.clone(),
            deployment: instance.version.deployment.clone(),
            is_canary: self.is_canary(instance),
            client_status,
            desired_status,
            check_status,
        }
    }
}

impl Instance {
    /// From the range for documentation. Nothing connects to it.
    fn address(&self) -> String {
        format!("192.0.2.{}", self.number % 4)
    }

    fn port(&self) -> u16 {
        20_000 + self.number
    }

    fn describe(&self) -> String {
        let version = &self.version;
        let traits = [
            version.color,
            version.is_broken.then_some("broken"),
            version.is_canary.then_some("canary"),
        ];
        let words = traits.into_iter().flatten().chain([self.name.as_str()]);
        words.collect::<Vec<_>>().join(" ")
    }
}
