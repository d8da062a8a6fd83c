//! The report for people.

use super::report::{Report, ServiceReport, Translation};
use crate::cli::show::route_table;
use crate::cli::terminal::printable;

pub fn render(report: &Report) -> String {
    let mut lines: Vec<_> = report.services.iter().flat_map(service).collect();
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
    lines.push(match counts.collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => "  Nothing is refused, unsupported or different.".into(),
        counts => format!("  {counts}"),
    });
    lines.extend(
        report
            .problems
            .iter()
            .map(|problem| format!("  {}: {problem}", problem.kind)),
    );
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

fn service(service: &ServiceReport) -> Vec<String> {
    let mut lines = vec![match (service.name.as_str(), service.instances) {
        ("", _) => "The config file".into(),
        (name, 1) => format!("{name} (1 instance)"),
        (name, count) => format!("{name} ({count} instances)"),
    }];
    match service.routes.is_empty() {
        true => lines.push("  No routes.".into()),
        false => lines.extend(indented("  ", &route_table(&service.routes))),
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
