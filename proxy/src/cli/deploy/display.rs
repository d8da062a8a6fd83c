//! Shows a deploy: as a view that is redrawn on a terminal, and as a line for each change in a pipe.
//!
//! With `--json` the lines go to standard error, and standard output gets only the final report.

use std::collections::{BTreeMap, HashMap};
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use serde_json::json;
use tagway_discovery::AllocationProgress;

use super::status::{DeployStatus, Verdict, short};
use crate::cli::progress::Progress;
use crate::cli::rollout::text;
use crate::cli::terminal::{print, printable, table};
use crate::rollout::EventDeduper;

/// A quiet wait repeats its status this often, since CI systems end a job that prints nothing.
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);
/// The live view must fit on a screen.
const MAX_ALLOCATION_ROWS: usize = 8;

pub fn warn(text: &str) {
    eprintln!("warning: {}", printable(&text.replace('\n', "; ")));
}

/// The output of one wait.
pub struct Display {
    json: bool,
    live_view: Option<Progress>,
    /// The last line about each subject.
    said: HashMap<String, String>,
    rollouts: HashMap<String, EventDeduper>,
    last_line: Instant,
}

impl Display {
    pub fn new(json: bool) -> Self {
        Self {
            json,
            live_view: None,
            said: HashMap::new(),
            rollouts: HashMap::new(),
            last_line: Instant::now(),
        }
    }

    pub fn say(&mut self, line: &str) -> anyhow::Result<()> {
        self.last_line = Instant::now();
        if self.json {
            eprintln!("{}", printable(line));
            return Ok(());
        }
        print(printable(line))
    }

    /// Takes the live view off the screen, so that other text can be printed.
    pub fn clear(&mut self) {
        self.live_view = None;
    }

    pub fn show(&mut self, status: &DeployStatus) -> anyhow::Result<()> {
        let headline = format!("{}: {}", status.title(), status.summary());
        // The live view is drawn on standard error.
        if std::io::stdout().is_terminal() && std::io::stderr().is_terminal() {
            let view = self.live_view.get_or_insert_with(|| Progress::start(""));
            view.draw(live_view(&headline, status));
            return Ok(());
        }
        if self.last_line.elapsed() >= REMINDER_INTERVAL {
            self.said.remove("status");
            self.rollouts.clear();
        }
        if !status.progress.state.is_over() {
            self.say_if_new("status", headline)?;
        }
        for it in new_allocations(status) {
            let (id, state) = (short(&it.id), allocation_state(it));
            let line = format!("allocation {id} of {} on {}: {state}", it.group, it.node);
            self.say_if_new(&it.id, line)?;
        }
        for it in &status.progress.groups {
            let line = format!(
                "group {}: {} of {} healthy",
                it.name, it.healthy, it.desired
            );
            self.say_if_new(&format!("group {}", it.name), line)?;
        }
        for (service, rollout) in status.rollouts.iter().filter(|(_, it)| it.live) {
            if self
                .rollouts
                .entry(service.clone())
                .or_default()
                .update(rollout)
            {
                let evidence = [&rollout.candidate, &rollout.baseline]
                    .map(|it| format!("{} failed {} of {}", it.name, it.errors, it.requests));
                let (line, evidence) = (text::line(rollout), evidence.join(", "));
                self.say(&format!("{service}: {line} ({evidence})"))?;
            }
        }
        Ok(())
    }

    fn say_if_new(&mut self, subject: &str, line: String) -> anyhow::Result<()> {
        if self.said.get(subject) != Some(&line) {
            self.say(&line)?;
            self.said.insert(subject.to_owned(), line);
        }
        Ok(())
    }

    /// Prints the evidence and what serves now. The caller prints a verdict other than success, as
    /// its error.
    pub fn finish(
        &mut self,
        status: &DeployStatus,
        verdict: Verdict,
        reason: &str,
    ) -> anyhow::Result<()> {
        self.clear();
        if self.json {
            let progress = &status.progress;
            let report = json!({
                "verdict": verdict,
                "reason": reason,
                "job": progress.target.job,
                "namespace": progress.target.namespace,
                "version": progress.version,
                "deployment": progress.target.deployment,
                "allocations": progress.allocations,
                "rollouts": Vec::from_iter(status.rollouts.values()),
                "serving": status.serving(),
            });
            return print(format!("{report:#}"));
        }
        for rollout in status.rollouts.values() {
            print(format!("\n{}\n", text::report(rollout)))?;
        }
        for line in serving_lines(status) {
            self.say(&line)?;
        }
        if verdict == Verdict::Succeeded {
            self.say(&format!("{} succeeded: {reason}", status.title()))?;
        }
        Ok(())
    }
}

fn live_view(headline: &str, status: &DeployStatus) -> String {
    let mut parts = vec![printable(headline)];
    if !status.progress.groups.is_empty() {
        let rows = status.progress.groups.iter().map(|it| {
            let [desired, placed, healthy, unhealthy] =
                [it.desired, it.placed, it.healthy, it.unhealthy].map(|count| count.to_string());
            [it.name.clone(), desired, placed, healthy, unhealthy]
        });
        parts.push(table(
            ["GROUP", "DESIRED", "PLACED", "HEALTHY", "UNHEALTHY"],
            rows,
        ));
    }
    let mut allocations = Vec::from_iter(new_allocations(status));
    allocations.sort_by_key(|it| it.status == "healthy");
    if !allocations.is_empty() {
        let rows = allocations.into_iter().take(MAX_ALLOCATION_ROWS).map(|it| {
            let id = short(&it.id).to_owned();
            [id, it.group.clone(), it.node.clone(), allocation_state(it)]
        });
        parts.push(table(["ALLOCATION", "GROUP", "NODE", "STATE"], rows));
    }
    parts.extend(status.rollouts.values().map(text::report));
    parts.join("\n\n")
}

fn new_allocations(status: &DeployStatus) -> impl Iterator<Item = &AllocationProgress> {
    let allocations = status.progress.allocations.iter();
    allocations.filter(|it| status.is_new(it))
}

fn allocation_state(allocation: &AllocationProgress) -> String {
    let mut state = allocation.status.clone();
    if allocation.canary {
        state += " (canary)";
    }
    state.extend(allocation.fault.iter().map(|fault| format!("; {fault}")));
    state
}

/// What each service sends traffic to. If tagway shows no service, what Nomad runs.
fn serving_lines(status: &DeployStatus) -> Vec<String> {
    let list = |parts: Vec<String>| {
        if parts.is_empty() {
            return "nothing".to_owned();
        }
        parts.join(", ")
    };
    if status.services.is_empty() {
        let mut counts = BTreeMap::new();
        for allocation in status.progress.allocations.iter().filter(|it| it.runs) {
            *counts.entry(allocation.version).or_insert(0) += 1;
        }
        let parts = counts.into_iter();
        let parts =
            parts.map(|(version, count)| format!("{count} allocation(s) of version {version}"));
        return vec![format!("now running: {}", list(parts.collect()))];
    }
    let serving = status.serving();
    let line = |service: &str| {
        let parts = serving.iter().filter(|it| it.service == service).map(|it| {
            let version = it.job_version.map(|it| format!(" of version {it}"));
            let (count, version) = (it.instances, version.unwrap_or_default());
            format!(
                "{count} instance(s){version} ({}, {}%)",
                it.pool, it.percent
            )
        });
        format!("now serving {service}: {}", list(parts.collect()))
    };
    status.services.iter().map(|it| line(&it.name)).collect()
}
