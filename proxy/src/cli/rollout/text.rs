//! A rollout in words, bars and tables.

use std::time::Duration;

use crate::cli::terminal::{printable, table};
use crate::rollout::{RolloutView, SideView};

const BAR_WIDTH: usize = 24;

/// As in `running at step 2 of 3, canary has 25%: the step at 5% has passed`.
pub fn line(rollout: &RolloutView) -> String {
    format!("{}: {}", standing(rollout), rollout.reason)
}

fn standing(it: &RolloutView) -> String {
    let place = format!("{} at step {} of {}", it.phase, it.step, it.steps.len());
    match it.live {
        true => format!("{place}, {} has {}%", it.candidate.name, it.percent),
        false => place,
    }
}

pub fn report(it: &RolloutView) -> String {
    let step = |(index, percent): (usize, &f64)| match index + 1 == it.step {
        true => format!("[{percent}%]"),
        false => format!("{percent}%"),
    };
    let steps: Vec<_> = it.steps.iter().enumerate().map(step).collect();
    let mut lines = vec![
        format!("{}: {}", it.service, standing(it)),
        String::new(),
        format!("steps     {}", steps.join(" > ")),
    ];
    if it.phase == "running" {
        let (spent, due) = (span(it.seconds.floor()), span(it.interval_seconds));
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
    let sides = [&it.candidate, &it.baseline].into_iter().map(side);
    let evidence = table(["POOL", "REQUESTS", "ERRORS", "P50", "P99"], sides);
    format!("{}\n\n{evidence}", lines.join("\n"))
}

pub fn list(rollouts: Vec<RolloutView>) -> String {
    if rollouts.is_empty() {
        return "No service has had a rollout.".into();
    }
    let rows = rollouts.into_iter().map(|it| {
        let (step, share) = (
            format!("{} of {}", it.step, it.steps.len()),
            format!("{}%", it.percent),
        );
        let share = if it.live { share } else { String::new() };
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

fn side(side: &SideView) -> [String; 5] {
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

fn span(seconds: f64) -> String {
    humantime::format_duration(Duration::from_millis((seconds * 1e3) as u64)).to_string()
}
