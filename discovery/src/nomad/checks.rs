//! The results of an allocation's checks, and what they say of one of its registrations.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::client::{Client, Error};
use super::records::{Registration, Run};
use crate::endpoint::or_default;

/// Ordered from best to worst, so the verdict of several checks is their maximum.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Verdict {
    /// The service has no check, so it passes while its tasks run.
    NoChecks,
    Passing,
    /// A check has yet to run.
    Pending,
    Failing,
}

/// Its `Mode` is left out: a readiness check does not count in a deployment, but does for traffic.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Check {
    service: String,
    task: String,
    status: String,
    /// In seconds.
    timestamp: i64,
}

#[derive(Debug, Default)]
pub(super) struct Report {
    checks: Vec<Check>,
    /// The tasks with no `lifecycle` block, if they were asked for.
    pub main_tasks: Option<BTreeSet<String>>,
}

impl Report {
    /// Ask only once the allocation runs. Before that, no checks may mean none set up yet.
    pub async fn read(
        client: &Client,
        id: &str,
        namespace: &str,
        with_tasks: bool,
    ) -> Result<Self, Error> {
        let query = [("namespace", namespace)];
        let mut report = Self::default();
        if with_tasks {
            let reply = client.get(client.url(["allocation", id], &query)).await?;
            report.main_tasks = Some(reply.json::<Placed>()?.main_tasks());
        }
        let url = client.url(["client", "allocation", id, "checks"], &query);
        let checks: BTreeMap<String, Check> = client.get(url).await?.json()?;
        report.checks = checks.into_values().collect();
        Ok(report)
    }

    pub fn verdict(&self, registration: &Registration, run: Run) -> Verdict {
        let concerns = |check: &&Check| match check.service.contains("${") {
            // Nomad leaves a task's own variables in the name.
            true => registration.is_of_task(&check.task),
            false => check.service == registration.service_name,
        };
        let verdict = |check: &Check| match check.status.as_str() {
            // A success from before a restart is that of a process that has gone.
            "success" if Some(check.timestamp) > run.restarted_at => Verdict::Passing,
            "pending" => Verdict::Pending,
            _ => Verdict::Failing,
        };
        let verdicts = self.checks.iter().filter(concerns).map(verdict);
        verdicts.max().unwrap_or(Verdict::NoChecks)
    }
}

/// An allocation with its job.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Placed {
    task_group: String,
    #[serde(deserialize_with = "or_default")]
    job: Job,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Job {
    #[serde(deserialize_with = "or_default")]
    task_groups: Vec<Group>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Group {
    name: String,
    #[serde(deserialize_with = "or_default")]
    tasks: Vec<Task>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Task {
    name: String,
    lifecycle: Option<serde::de::IgnoredAny>,
}

impl Placed {
    fn main_tasks(self) -> BTreeSet<String> {
        (self.job.task_groups.into_iter())
            .filter(|group| group.name == self.task_group)
            .flat_map(|group| group.tasks)
            .filter_map(|task| task.lifecycle.is_none().then_some(task.name))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_service_is_judged_by_its_own_checks_since_the_last_restart() {
        let check =
            |service, status| json!({"Service": service, "Status": status, "Timestamp": 50});
        let checks = json!([
            check("a", "success"),
            check("b", "success"),
            check("b", "pending"),
            check("c", "failure"),
            check("c", "pending")
        ]);
        let report = Report {
            checks: Vec::deserialize(checks).unwrap(),
            main_tasks: None,
        };
        let verdict = |name, restarted_at| {
            let mut run = Run::default();
            run.restarted_at = restarted_at;
            let registration = Registration::deserialize(json!({"ServiceName": name})).unwrap();
            report.verdict(&registration, run)
        };
        assert_eq!(verdict("a", None), Verdict::Passing);
        assert_eq!(verdict("a", Some(49)), Verdict::Passing);
        assert_eq!(verdict("a", Some(50)), Verdict::Failing);
        assert_eq!(verdict("b", None), Verdict::Pending);
        assert_eq!(verdict("c", None), Verdict::Failing);
        assert_eq!(verdict("unchecked", None), Verdict::NoChecks);
    }
}
