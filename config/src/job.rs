//! Checks a Nomad job for what would lose requests in a deploy.

use serde::Deserialize;
use serde_json::Value;

use crate::{InstanceTags, RoutingSettings, TAG_PREFIX};

#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobReport {
    /// How many of the job's services tagway would route to.
    pub services: usize,
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

// Nomad writes `null` for whatever the job leaves out.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Job {
    task_groups: Vec<Part>,
}

/// A group or a task.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Part {
    name: Option<String>,
    /// In nanoseconds.
    shutdown_delay: Option<i64>,
    lifecycle: Option<Value>,
    services: Option<Vec<Service>>,
    tasks: Option<Vec<Part>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Service {
    name: Option<String>,
    tags: Option<Vec<String>>,
    canary_tags: Option<Vec<String>>,
    checks: Option<Vec<Value>>,
}

const NO_DELAY: &str = "there is no shutdown_delay, so a deploy stops it with requests in flight; set one that outlasts its longest request";
const MISPLACED_DELAY: &str = "shutdown_delay is on the group but the service is in a task, so Nomad signals the task before it deregisters it; move the service to the group or the delay to the task (with --nomad, tagway makes up for this in deploys)";
const NO_CHECK: &str =
    "there is no check, so it gets requests before it is ready; add a check block or tagway.check";

/// `json` is the output of `nomad job run -output` or `nomad job inspect`.
pub fn check_job(json: &str, settings: &RoutingSettings) -> Result<JobReport, String> {
    let read = || {
        let document: Value = serde_json::from_str(json.trim_start_matches('\u{feff}'))?;
        Job::deserialize(document.get("Job").unwrap_or(&document))
    };
    let job = read().map_err(|cause| {
        format!(
            "this is not a job in JSON ({cause}); convert it with `nomad job run -output JOB.hcl`"
        )
    })?;
    let mut report = JobReport {
        services: 0,
        errors: Vec::new(),
        warnings: Vec::new(),
    };
    for group in &job.task_groups {
        let (place, tasks) = (
            format!("group {:?}", group.name()),
            group.tasks.iter().flatten(),
        );
        // A sidecar's delay does not keep the main task alive.
        let mut main_tasks = tasks.clone().filter(|task| task.lifecycle.is_none());
        let delayed = group.has_delay() || main_tasks.any(Part::has_delay);
        report.check(group, &place, (!delayed).then_some(NO_DELAY), settings);
        for task in tasks {
            let fault = if group.has_delay() {
                MISPLACED_DELAY
            } else {
                NO_DELAY
            };
            let place = format!("{place}, task {:?}", task.name());
            report.check(task, &place, (!task.has_delay()).then_some(fault), settings);
        }
    }
    Ok(report)
}

impl Part {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    fn has_delay(&self) -> bool {
        self.shutdown_delay.is_some_and(|delay| delay > 0)
    }
}

impl Service {
    fn is_routed(&self, settings: &RoutingSettings) -> bool {
        let name = self.name.as_deref().unwrap_or_default().to_lowercase();
        let tags = self.tags.iter().chain(&self.canary_tags).flatten();
        (!name.is_empty() && settings.routes.contains_key(&name))
            || (tags.map(|tag| tag.trim().to_ascii_lowercase()))
                .any(|tag| tag.starts_with(TAG_PREFIX) || (settings.color_routes && tag == "http"))
    }
}

impl JobReport {
    fn check(
        &mut self,
        part: &Part,
        place: &str,
        delay_fault: Option<&str>,
        settings: &RoutingSettings,
    ) {
        for service in part
            .services
            .iter()
            .flatten()
            .filter(|s| s.is_routed(settings))
        {
            self.services += 1;
            let name = service.name.as_deref().unwrap_or_default();
            let at = |text: &str| format!("{place}, service {name:?}: {text}");
            let [tags, _] = [&service.tags, &service.canary_tags].map(|tags| {
                // Nomad fills these in only when it places the task.
                let (unknown, tags): (Vec<_>, Vec<_>) = tags
                    .iter()
                    .flatten()
                    .cloned()
                    .partition(|tag| tag.contains("${"));
                let ours = unknown
                    .iter()
                    .filter(|tag| tag.to_ascii_lowercase().contains(TAG_PREFIX));
                (self.warnings).extend(ours.map(|tag| {
                    at(&format!(
                        "tag {tag:?} holds a variable, and was not checked"
                    ))
                }));
                let parsed = InstanceTags::parse(&tags, &settings.known);
                self.errors
                    .extend(parsed.errors.iter().map(|error| at(&error.to_string())));
                parsed
            });
            let checked =
                tags.check.is_some() || service.checks.as_ref().is_some_and(|c| !c.is_empty());
            self.warnings.extend(
                delay_fault
                    .into_iter()
                    .chain((!checked).then_some(NO_CHECK))
                    .map(at),
            );
        }
    }
}
