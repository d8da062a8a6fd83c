//! Checks a Nomad job for bad tags, and for settings that would lose requests in a deploy.
//!
//! `tagway check` calls this with a job in JSON. Only the fields that matter here are deserialized.

mod collisions;
mod sidecar;

use serde::Deserialize;
use serde_json::Value;

use crate::dialect::shown_if_read;
use crate::{CheckedTags, ConnectSelector, Dialect, RoutingSettings, TAG_PREFIX, check_tags};

/// The result of checking a Nomad job.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobReport {
    /// How many of the job's services tagway would route to.
    pub services: usize,
    /// Messages about tags that tagway would refuse.
    pub errors: Vec<String>,
    /// Messages about settings that are valid but risky, or that could not be checked.
    pub warnings: Vec<String>,
}

/// A Nomad job. Most fields here are optional, since Nomad writes `null` for what a job leaves out.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Job {
    task_groups: Vec<GroupOrTask>,
    update: Option<Update>,
}

/// A job's or a group's `update` block.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Update {
    canary: Option<i64>,
    auto_promote: Option<bool>,
    auto_revert: Option<bool>,
}

/// A group or a task.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct GroupOrTask {
    name: Option<String>,
    /// The delay, in nanoseconds.
    shutdown_delay: Option<i64>,
    lifecycle: Option<Value>,
    services: Option<Vec<Service>>,
    tasks: Option<Vec<GroupOrTask>>,
    update: Option<Update>,
}

/// A `service` block of a group or a task.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Service {
    name: Option<String>,
    provider: Option<String>,
    port_label: Option<String>,
    address: Option<String>,
    on_update: Option<String>,
    task_name: Option<String>,
    tags: Option<Vec<String>>,
    canary_tags: Option<Vec<String>>,
    checks: Option<Vec<Value>>,
    connect: Option<sidecar::Connect>,
}

const NO_DELAY: &str = "there is no shutdown_delay, so a deploy stops it with requests in flight; set one that outlasts its longest request";
const MISPLACED_DELAY: &str = "shutdown_delay is on the group but the service is in a task, so Nomad signals the task before it deregisters it; move the service to the group or the delay to the task (with --nomad, tagway makes up for this in deploys)";
const NO_CHECK: &str =
    "there is no check, so it gets requests before it is ready; add a check block or tagway.check";
const NO_CANARY: &str = "it has tagway.rollout but its group has no canaries, so a deploy replaces it with no trial; set canary = 1 in the update block";
const AUTO_PROMOTE: &str = "it has tagway.rollout and auto_promote, so Nomad promotes its canaries before they are judged; remove auto_promote";
const NO_AUTO_REVERT: &str = "it has tagway.rollout but no auto_revert, so after a failed rollout the job keeps the bad version; set auto_revert = true in the update block";

/// Checks a job. `json` is the output of `nomad job run -output` or `nomad job inspect`. Fails only
/// if the text is not a job.
pub fn check_job(json: &str, settings: &RoutingSettings) -> Result<JobReport, String> {
    let read = || {
        let document: Value = serde_json::from_str(json.trim_start_matches('\u{feff}'))?;
        Job::deserialize(document.get("Job").unwrap_or(&document))
    };
    let mut job = read().map_err(|cause| {
        format!(
            "this is not a job in JSON ({cause}); convert it with `nomad job run -output JOB.hcl`"
        )
    })?;
    let selector = ConnectSelector::new(settings);
    for group in &mut job.task_groups {
        for service in group.services.iter_mut().flatten() {
            service.merge_sidecar_tags(&selector);
        }
    }
    let mut services = Vec::new();
    for group in &job.task_groups {
        let first_of_group = services.len();
        let place = format!("group {:?}", group.name());
        let tasks = group.tasks.iter().flatten();
        let update = group
            .update
            .unwrap_or_default()
            .or(job.update.unwrap_or_default());
        // A sidecar's delay does not keep the main task alive.
        let mut main_tasks = tasks.clone().filter(|task| task.lifecycle.is_none());
        let delayed = group.has_delay() || main_tasks.any(GroupOrTask::has_delay);
        services.extend(group.job_services(&place, update, (!delayed).then_some(NO_DELAY)));
        for task in tasks {
            let warning = if group.has_delay() {
                MISPLACED_DELAY
            } else {
                NO_DELAY
            };
            let place = format!("{place}, task {:?}", task.name());
            services.extend(task.job_services(
                &place,
                update,
                (!task.has_delay()).then_some(warning),
            ));
        }
        let warnings = collisions::warnings(group);
        for (entry, warnings) in services[first_of_group..].iter_mut().zip(warnings) {
            entry.collisions = warnings;
        }
    }
    Ok(JobReport::of(&services, settings))
}

/// A service, with the settings that apply at its location in the job.
struct JobService<'a> {
    service: &'a Service,
    /// The service's group, task and name, for messages.
    place: String,
    update: Update,
    /// The warning about `shutdown_delay`, if one applies.
    delay_warning: Option<&'static str>,
    collisions: Vec<String>,
}

impl Update {
    /// Fills each key that a group leaves out from the job's block.
    fn or(self, job: Self) -> Self {
        Self {
            canary: self.canary.or(job.canary),
            auto_promote: self.auto_promote.or(job.auto_promote),
            auto_revert: self.auto_revert.or(job.auto_revert),
        }
    }

    fn rollout_warnings(self) -> impl Iterator<Item = &'static str> {
        let risks = [
            (self.canary.unwrap_or(0) < 1).then_some(NO_CANARY),
            (self.auto_promote == Some(true)).then_some(AUTO_PROMOTE),
            (self.auto_revert != Some(true)).then_some(NO_AUTO_REVERT),
        ];
        risks.into_iter().flatten()
    }
}

impl GroupOrTask {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    fn has_delay(&self) -> bool {
        self.shutdown_delay.is_some_and(|delay| delay > 0)
    }

    fn job_services(
        &self,
        place: &str,
        update: Update,
        delay_warning: Option<&'static str>,
    ) -> Vec<JobService<'_>> {
        let services = self.services.iter().flatten();
        let entry = services.map(|service| JobService {
            place: format!("{place}, service {:?}", service.name()),
            service,
            update,
            delay_warning,
            collisions: Vec::new(),
        });
        entry.collect()
    }
}

impl Service {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    fn all_tags(&self) -> impl Iterator<Item = &String> {
        self.tags.iter().chain(&self.canary_tags).flatten()
    }

    /// The service's tags and its canary tags, without those that hold a variable. Nomad fills such
    /// tags in only when it places the task.
    fn literal_tags(&self) -> [Vec<String>; 2] {
        [&self.tags, &self.canary_tags].map(|tags| {
            let literal = tags.iter().flatten().filter(|tag| !has_variable(tag));
            literal.cloned().collect()
        })
    }

    /// Whether a tag or a `[[route]]` table gives the service a route.
    fn is_routed(&self, settings: &RoutingSettings) -> bool {
        let name = self.name().to_lowercase();
        let tags: Vec<_> = self.all_tags().cloned().collect();
        (!name.is_empty() && settings.routes.contains_key(&name))
            || settings
                .dialects
                .iter()
                .any(|dialect| dialect.is_used_by(&tags, settings))
            || tags
                .iter()
                .map(|tag| tag.trim().to_ascii_lowercase())
                .any(|tag| tag.starts_with(TAG_PREFIX) || (settings.color_routes && tag == "http"))
    }
}

fn has_variable(tag: &str) -> bool {
    tag.contains("${")
}

impl JobReport {
    fn of(services: &[JobService<'_>], settings: &RoutingSettings) -> Self {
        let literal: Vec<_> = services.iter().map(|p| p.service.literal_tags()).collect();
        let instances: Vec<_> = services
            .iter()
            .zip(&literal)
            .flat_map(|(entry, sets)| sets.iter().map(|tags| (entry.service.name(), &tags[..])))
            .collect();
        let mut report = Self {
            services: 0,
            errors: Vec::new(),
            warnings: Vec::new(),
        };
        let checked = check_tags(&instances, settings);
        for (entry, sets) in services.iter().zip(checked.chunks(2)) {
            report.add(entry, sets, settings);
        }
        report
    }

    /// Adds the messages for one service. `sets` holds the results for its tags and its canary
    /// tags.
    fn add(&mut self, entry: &JobService<'_>, sets: &[CheckedTags], settings: &RoutingSettings) {
        let service = entry.service;
        let at = |text: &str| format!("{}: {text}", entry.place);
        let warnings = sets.iter().flat_map(|set| &set.warnings);
        self.warnings.extend(warnings.map(|text| at(text)));
        if !service.is_routed(settings) {
            return;
        }
        self.services += 1;
        let unknown: Vec<_> = service
            .all_tags()
            .filter(|tag| has_variable(tag))
            .cloned()
            .collect();
        for tag in unknown
            .iter()
            .filter_map(|tag| shown_if_read(tag, settings))
        {
            let tag = crate::mask(tag);
            let text = format!("tag {tag:?} holds a variable, and was not checked");
            self.warnings.push(at(&text));
        }
        // Traefik's tags work together, so leaving one out can make the others look wrong.
        let incomplete = Dialect::Traefik.is_used_by(&unknown, settings);
        for set in sets {
            for error in &set.errors {
                if incomplete && !set.native_errors.contains(error) {
                    self.warnings.push(at(error));
                } else {
                    self.errors.push(at(error));
                }
            }
        }
        let checked = sets.first().is_some_and(|set| set.read.check.is_some())
            || service.checks.as_ref().is_some_and(|c| !c.is_empty());
        let risks = entry
            .delay_warning
            .into_iter()
            .chain((!checked).then_some(NO_CHECK));
        self.warnings.extend(risks.map(at));
        let collisions = entry.collisions.iter().map(|text| at(text));
        self.warnings.extend(collisions);
        if sets.iter().any(|set| set.read.rollout.is_some()) {
            self.warnings
                .extend(entry.update.rollout_warnings().map(at));
        }
    }
}
