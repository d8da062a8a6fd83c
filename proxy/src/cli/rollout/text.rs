//! Formats a rollout for the terminal: as one line, as a full report, or as a row of the list.
//!
//! `tagway rollout`, `tagway events` and `tagway pools` use it.

use std::time::Duration;

use crate::cli::terminal::{printable, table};
use crate::rollout::{RolloutView, SideView};

const BAR_WIDTH: usize = 24;

/// The rollout in one line, as in `running at step 2 of 3, canary has 25%: the step at 5% has
/// passed`.
pub fn line(rollout: &RolloutView) -> String {
    format!("{}: {}", progress_summary(rollout), rollout.reason)
}

fn progress_summary(it: &RolloutView) -> String {
    let position = format!("{} at step {} of {}", it.phase, it.step, it.steps.len());
    if !it.live {
        return position;
    }
    format!("{position}, {} has {}%", it.candidate.name, it.percent)
}

/// The steps, the progress of the present one, and a table that compares the two sides.
pub fn report(it: &RolloutView) -> String {
    let step = |(index, percent): (usize, &f64)| {
        if index + 1 == it.step {
            format!("[{percent}%]")
        } else {
            format!("{percent}%")
        }
    };
    let steps: Vec<_> = it.steps.iter().enumerate().map(step).collect();
    let mut lines = vec![
        format!("{}: {}", it.service, progress_summary(it)),
        String::new(),
        format!("steps     {}", steps.join(" > ")),
    ];
    if it.phase == "running" {
        let (spent, due) = (
            format_seconds(it.seconds.floor()),
            format_seconds(it.interval_seconds),
        );
        let (served, wanted) = (it.step_requests, it.min_requests);
        lines.extend([
            format!(
                "time      {}  {spent} of {due}",
                bar(it.seconds / it.interval_seconds)
            ),
            format!(
                "requests  {}  {served} of {wanted}",
                bar(served as f64 / wanted as f64)
            ),
        ]);
    }
    lines.push(format!("reason    {}", it.reason));
    let lines: Vec<_> = lines.iter().map(|line| printable(line)).collect();
    let sides = [&it.candidate, &it.baseline].into_iter().map(side_row);
    let evidence = table(["POOL", "REQUESTS", "ERRORS", "P50", "P99"], sides);
    format!("{}\n\n{evidence}", lines.join("\n"))
}

pub fn list(rollouts: Vec<RolloutView>) -> String {
    if rollouts.is_empty() {
        return "No service has had a rollout.".into();
    }
    let rows = rollouts.into_iter().map(|it| {
        let step = format!("{} of {}", it.step, it.steps.len());
        let share = if it.live {
            format!("{}%", it.percent)
        } else {
            String::new()
        };
        [
            it.service,
            it.candidate.name,
            it.phase,
            step,
            share,
            it.reason,
        ]
    });
    table(
        ["SERVICE", "POOL", "PHASE", "STEP", "SHARE", "REASON"],
        rows,
    )
}

fn side_row(side: &SideView) -> [String; 5] {
    let latency = |millis: Option<f64>| millis.map_or("-".into(), |it| format!("{it:.1} ms"));
    let rate = 100.0 * side.errors as f64 / side.requests.max(1) as f64;
    [
        side.name.clone(),
        side.requests.to_string(),
        format!("{} ({rate:.1}%)", side.errors),
        latency(side.p50_ms),
        latency(side.p99_ms),
    ]
}

fn bar(fraction: f64) -> String {
    let full = (fraction.min(1.0) * BAR_WIDTH as f64) as usize;
    "█".repeat(full) + &"░".repeat(BAR_WIDTH - full)
}

fn format_seconds(seconds: f64) -> String {
    humantime::format_duration(Duration::from_millis((seconds * 1e3) as u64)).to_string()
}
