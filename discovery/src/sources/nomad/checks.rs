//! Reads the results of an allocation's checks, and works out the status of each of its
//! registrations.
//!
//! Nomad runs only one of two checks in a group that have the same name and settings, and has no
//! results for a disconnected node. The [`Assessment`] then names the probes that tagway must send
//! itself.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::client::Client;
use super::job::{AllocationWithJob, CheckSpec, Group, Service, has_variable};
use super::probes::Probe;
use super::records::{Registration, TaskRun};
use crate::api::ApiError;
use crate::model::FailingCheck;

/// The status of a registration's checks. The variants run from best to worst, so the status of
/// several checks is their maximum.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum CheckStatus {
    /// The service has no check, so it passes while its tasks run.
    NoChecks,
    Passing,
    /// A check has yet to run.
    Pending,
    Failing,
}

impl CheckStatus {
    pub fn serves(self) -> bool {
        self <= Self::Passing
    }
}

/// A check's result. Its `Mode` is left out: a readiness check does not count in a deployment, but
/// does for traffic.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct CheckResult {
    check: String,
    service: String,
    task: String,
    status: String,
    output: String,
    /// Zero unless an HTTP check got a response.
    status_code: u16,
    /// In seconds.
    timestamp: i64,
}

/// The inputs of one poll of an allocation.
#[derive(Clone)]
pub(super) struct CheckQuery {
    pub namespace: String,
    /// The allocation's node is out of the servers' reach, so only its job can be read.
    pub disconnected: bool,
    /// The job must be read, to tell the allocation's main tasks from the others.
    pub needs_tasks: bool,
    /// The service name of each of its followed registrations.
    pub services: Vec<String>,
    /// The last report, whose job is reused while the allocation has the same checks.
    pub previous: Option<Arc<CheckReport>>,
}

/// The result of one poll of an allocation.
#[derive(Debug, Default)]
pub(super) struct CheckReport {
    /// By the check's id.
    results: BTreeMap<String, CheckResult>,
    disconnected: bool,
    /// The allocation's group in its job, if that was needed.
    pub group: Option<Arc<Group>>,
}

/// A report's findings on one registration.
#[derive(Debug, Default)]
pub(super) struct Assessment {
    /// The status of the checks that Nomad runs. `None` while the node is disconnected.
    pub check_status: Option<CheckStatus>,
    /// The worst of those checks, unless all pass.
    pub failing_check: Option<FailingCheck>,
    /// The probes that tagway must send to the instance itself.
    pub probes: Vec<Probe>,
    pub collision: Option<Collision>,
}

/// A check that Nomad does not run, because it takes it for that of another service.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Collision {
    pub check: String,
    pub other_service: String,
}

impl CheckResult {
    fn check_status(&self, run: TaskRun) -> CheckStatus {
        match self.status.as_str() {
            // A success from before a restart is that of a process that has gone.
            "success" if Some(self.timestamp) > run.restarted_at => CheckStatus::Passing,
            "pending" => CheckStatus::Pending,
            _ => CheckStatus::Failing,
        }
    }

    /// `None` if the check passes.
    fn failure(&self, run: TaskRun) -> Option<FailingCheck> {
        let output = match self.check_status(run) {
            CheckStatus::NoChecks | CheckStatus::Passing => return None,
            CheckStatus::Pending => "it has yet to run".to_owned(),
            _ if self.status == "success" => "it has not run since the task restarted".to_owned(),
            _ if self.status_code == 0 => self.output.clone(),
            _ if self.output.trim().is_empty() => format!("answered {}", self.status_code),
            _ => format!("answered {}: {}", self.status_code, self.output),
        };
        Some(FailingCheck::new(&self.check, &output))
    }

    fn is_for(&self, registration: &Registration) -> bool {
        // Nomad leaves a task's own variables in the name.
        if has_variable(&self.service) {
            registration.is_of_task(&self.task)
        } else {
            self.service == registration.service_name
        }
    }
}

impl CheckReport {
    /// Polls an allocation. Call it only once the allocation runs: before that, an empty result may
    /// mean that its checks are not set up yet.
    pub async fn read(client: &Client, id: &str, query: CheckQuery) -> Result<Self, ApiError> {
        let mut report = Self {
            disconnected: query.disconnected,
            ..Self::default()
        };
        if !query.disconnected {
            let path = ["client", "allocation", id, "checks"];
            report.results = client.get_in(&query.namespace, &path).await?.json()?;
        }
        // A check can only have collided if there is a result that may be another service's.
        let may_be_foreign = |result: &CheckResult| query.services != [result.service.as_str()];
        if query.needs_tasks || query.disconnected || report.results.values().any(may_be_foreign) {
            let previous = query.previous.as_ref();
            let unchanged = previous.filter(|last| last.results.keys().eq(report.results.keys()));
            report.group = unchanged.and_then(|last| last.group.clone());
            if report.group.is_none() {
                let response = client.get_in(&query.namespace, &["allocation", id]).await?;
                report.group = Some(Arc::new(response.json::<AllocationWithJob>()?.into_group()));
            }
        }
        Ok(report)
    }

    pub fn assess(&self, registration: &Registration, run: TaskRun) -> Assessment {
        let group = self.group.as_deref();
        let service = group.and_then(|group| group.service_of(registration));
        let mut assessment = Assessment::default();
        if self.disconnected {
            if let Some(service) = service {
                let checks = service.checks.iter();
                assessment.probes = checks.map(|check| Probe::of(service, check)).collect();
            }
            if assessment.probes.is_empty() {
                assessment.probes.push(Probe::connect(&registration.tags));
            }
            return assessment;
        }
        let own = self.results.values().filter(|one| one.is_for(registration));
        let mut results: Vec<_> = own.collect();
        let mut least_status = CheckStatus::NoChecks;
        if let (Some(group), Some(service)) = (group, service) {
            for check in &service.checks {
                let Some((other, duplicate)) =
                    self.run_instead(group, registration, service, check)
                else {
                    continue;
                };
                let same_port = other.port_of(duplicate) == service.port_of(check);
                let is_same_check =
                    same_port && other.address == service.address && duplicate == check;
                let probe = Probe::of(service, check);
                if is_same_check || (same_port && !probe.is_exact) {
                    let shared: Vec<_> = self.results_of(other, duplicate).collect();
                    if shared.is_empty() {
                        least_status = CheckStatus::Pending;
                    }
                    results.extend(shared);
                } else {
                    assessment.probes.push(probe);
                }
                if !is_same_check {
                    assessment.collision = Some(Collision {
                        check: check.identity.name.clone(),
                        other_service: other.name.clone(),
                    });
                }
            }
        }
        let worst = results.into_iter().max_by_key(|one| one.check_status(run));
        let status = worst.map_or(least_status, |one| one.check_status(run).max(least_status));
        assessment.check_status = Some(status);
        assessment.failing_check = worst.and_then(|one| one.failure(run));
        assessment
    }

    /// The check of another service that Nomad runs in place of `check`, if it does.
    fn run_instead<'a>(
        &self,
        group: &'a Group,
        registration: &Registration,
        service: &Service,
        check: &CheckSpec,
    ) -> Option<(&'a Service, &'a CheckSpec)> {
        let duplicate_in = |other: &'a Service| {
            let mut checks = other.checks.iter();
            let duplicate = checks.find(|duplicate| duplicate.identity == check.identity)?;
            Some((other, duplicate))
        };
        let duplicates: Vec<_> = group.services().filter_map(duplicate_in).collect();
        // Nomad runs the duplicate that it met first, which after an update in place may be any. A
        // result names its service, so only the order tells services of one name apart.
        let mut own = self.results_of(service, check);
        let has_result = own.any(|result| result.is_for(registration));
        let is_itself = |other: &Service| std::ptr::eq(other, service);
        let running = duplicates.into_iter().find(|(other, duplicate)| {
            if has_result {
                other.name == service.name
            } else {
                !is_itself(other) && self.results_of(other, duplicate).next().is_some()
            }
        });
        running.filter(|(other, _)| !is_itself(other))
    }

    fn results_of(
        &self,
        service: &Service,
        check: &CheckSpec,
    ) -> impl Iterator<Item = &CheckResult> {
        let fits = |written: &str, shown: &str| written == shown || has_variable(written);
        self.results.values().filter(move |result| {
            fits(&service.name, &result.service) && fits(&check.identity.name, &result.check)
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// `results` are the service and the status of checks named `alive`.
    fn report(results: &[(&str, &str)], services: Value) -> CheckReport {
        let result = |(id, (service, status)): (usize, &(&str, &str))| {
            let result =
                json!({"Check": "alive", "Service": service, "Status": status, "Timestamp": 50});
            (id.to_string(), CheckResult::deserialize(result).unwrap())
        };
        let group = Group::deserialize(json!({"Services": services})).unwrap();
        CheckReport {
            results: results.iter().enumerate().map(result).collect(),
            disconnected: false,
            group: Some(Arc::new(group)),
        }
    }

    fn registration(name: &str, port: &str) -> Registration {
        let id = format!("_nomad-task-a1-group-g-{name}-{port}");
        Registration::deserialize(json!({"ID": id, "ServiceName": name})).unwrap()
    }

    #[test]
    fn a_service_is_judged_by_its_own_checks_since_the_last_restart() {
        let results = [
            ("a", "success"),
            ("b", "success"),
            ("b", "pending"),
            ("c", "failure"),
            ("c", "pending"),
        ];
        let report = report(&results, json!([]));
        let check_status = |name, restarted_at| {
            let mut run = TaskRun::default();
            run.restarted_at = restarted_at;
            let assessment = report.assess(&registration(name, "http"), run);
            assessment.check_status.unwrap()
        };
        assert_eq!(check_status("a", None), CheckStatus::Passing);
        assert_eq!(check_status("a", Some(49)), CheckStatus::Passing);
        assert_eq!(check_status("a", Some(50)), CheckStatus::Failing);
        assert_eq!(check_status("b", None), CheckStatus::Pending);
        assert_eq!(check_status("c", None), CheckStatus::Failing);
        assert_eq!(check_status("unchecked", None), CheckStatus::NoChecks);
    }

    #[test]
    fn a_check_that_nomad_does_not_run_is_shared_or_probed() {
        let service = |name, port| {
            let check = json!({"Name": "alive", "Type": "tcp", "Header": null});
            json!({"Name": name, "PortLabel": port, "Checks": [check]})
        };
        let services = json!([
            service("added-later", "rpc"),
            service("shop", "http"),
            service("alias", "http"),
            service("shop", "admin"),
            service("${NOMAD_JOB_NAME}", "metrics"),
        ]);
        let report = report(&[("shop", "failure")], services);
        for (name, port, check_status, probed) in [
            ("shop", "http", CheckStatus::Failing, false),
            ("alias", "http", CheckStatus::Failing, false),
            ("added-later", "rpc", CheckStatus::NoChecks, true),
            ("shop", "admin", CheckStatus::Failing, true),
            ("job", "metrics", CheckStatus::NoChecks, true),
        ] {
            let assessment = report.assess(&registration(name, port), TaskRun::default());
            assert_eq!(assessment.check_status, Some(check_status), "{name} {port}");
            assert_eq!(
                assessment.probes.len(),
                usize::from(probed),
                "{name} {port}"
            );
            let other = assessment.collision.map(|one| one.other_service);
            assert_eq!(other.as_deref(), probed.then_some("shop"), "{name} {port}");
        }
    }
}
