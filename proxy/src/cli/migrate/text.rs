//! Formats the report of `tagway migrate` as text.
//!
//! Each service gets a section with its routes, its findings and its native tags. A summary with
//! the flags for the cut-over comes last.

use super::report::{Report, ServiceReport, Translation};
use crate::cli::show::route_table;
use crate::cli::terminal::printable;

pub fn render(report: &Report) -> String {
    let mut lines: Vec<_> = report.services.iter().flat_map(service_lines).collect();
    if !report.files.is_empty() {
        lines.push("The old proxy's files".into());
        let findings = report.files.iter().map(|it| &it.finding);
        lines.extend(findings.map(|it| format!("  {}: {}", it.kind, it.message)));
        lines.push(String::new());
    }
    let summary = &report.summary;
    lines.push("Summary".into());
    let (services, routes) = (summary.services, summary.routes);
    lines.push(format!("  services: {services}, routes: {routes}"));
    if services == 0 {
        lines.push("  No service has tags that tagway reads: check --tags, their prefix, and what the token may read.".into());
    }
    let counts = summary
        .findings
        .iter()
        .map(|(kind, count)| format!("{kind}: {count}"));
    if summary.findings.is_empty() {
        lines.push("  No tag is refused, unsupported or different.".into());
    } else {
        lines.push(format!("  {}", counts.collect::<Vec<_>>().join(", ")));
    }
    lines.extend(
        report
            .problems
            .iter()
            .map(|problem| format!("  {}: {problem}", problem.kind)),
    );
    lines.extend(report.notes.iter().map(|note| format!("  {note}")));
    lines.push(format!(
        "  To cut over, run with: {}",
        report.flags.join(" ")
    ));
    if report.listeners_assumed {
        lines.push("  These listeners are assumed from the tags. Give each the address and kind that it has today.".into());
    }
    let safe = lines.iter().map(|line| printable(line));
    safe.collect::<Vec<_>>().join("\n")
}

fn service_lines(service: &ServiceReport) -> Vec<String> {
    let mut lines = vec![match (service.name.as_str(), service.instances) {
        ("", _) => "The config file".into(),
        (name, 1) => format!("{name} (1 instance)"),
        (name, count) => format!("{name} ({count} instances)"),
    }];
    if service.routes.is_empty() {
        lines.push("  No routes.".into());
    } else {
        lines.extend(indented("  ", &route_table(&service.routes)));
    }
    lines.extend(
        service
            .findings
            .iter()
            .map(|f| format!("  {}: {}", f.kind, f.message)),
    );
    for Translation { instances, native } in &service.native {
        lines.push(match instances.as_slice() {
            all if all.len() == service.instances => "  As native tags:".into(),
            [first, rest @ ..] if !rest.is_empty() => {
                format!("  As native tags, for {first} and {} more:", rest.len())
            }
            one => format!("  As native tags, for {}:", one.concat()),
        });
        lines.extend(native.tags.iter().map(|tag| format!("    {tag}")));
        lines.extend(native.caveats.iter().map(|text| format!("    # {text}")));
        if !native.config.is_empty() {
            lines.push("  With this in the config file:".into());
            lines.extend(indented("    ", &native.config));
        }
    }
    lines.push(String::new());
    lines
}

fn indented(margin: &str, text: &str) -> impl Iterator<Item = String> {
    text.lines()
        .map(move |line| format!("{margin}{line}").trim_end().to_owned())
}
