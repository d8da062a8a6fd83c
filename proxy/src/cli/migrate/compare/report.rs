//! The result of a comparison: the document that `--json` prints, and its form for people.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::judge::Field;
use crate::cli::terminal::printable;

#[derive(Default, Serialize)]
pub struct Report {
    pub compared: Vec<Compared>,
    pub differences: Vec<Difference>,
    /// For each reason, the fields that differed and were ignored.
    pub ignored: BTreeMap<&'static str, BTreeSet<String>>,
    /// The routes that were compared in part or not at all.
    pub not_compared: BTreeSet<Gap>,
    /// Why an empty list of differences would prove nothing.
    pub inconclusive: Vec<String>,
}

/// One use of `--compare`.
#[derive(Serialize)]
pub struct Compared {
    pub old: String,
    pub new: String,
    pub listeners: Vec<String>,
    /// How many different requests each proxy got.
    pub samples: usize,
}

/// A request that the proxies answer differently.
#[derive(Serialize)]
pub struct Difference {
    pub route: String,
    pub method: String,
    pub url: String,
    pub headers: BTreeMap<String, String>,
    pub fields: Vec<Field>,
    pub curl_old: String,
    pub curl_new: String,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Gap {
    pub route: String,
    pub reason: String,
}

impl Report {
    pub fn render(&self) -> String {
        let mut by_route = BTreeMap::<_, Vec<_>>::new();
        for difference in &self.differences {
            let of_route = by_route.entry(&difference.route).or_default();
            of_route.push(difference);
        }
        let mut lines = Vec::new();
        for (&route, differences) in &by_route {
            lines.push(route.clone());
            lines.extend(route_lines(differences));
            lines.push(String::new());
        }
        if !self.not_compared.is_empty() {
            lines.push("Not compared, or only in part".into());
            let gaps = self.not_compared.iter();
            lines.extend(gaps.map(|gap| format!("  {}: {}", gap.route, gap.reason)));
            lines.push(String::new());
        }
        lines.push("Ignored".into());
        for (reason, names) in &self.ignored {
            let names = Vec::from_iter(names.iter().map(String::as_str)).join(", ");
            lines.push(format!("  {names}: {reason}"));
        }
        lines.push("  Bodies are not compared, and certificates are not checked.".into());
        lines.extend([String::new(), "Summary".into()]);
        for pair in &self.compared {
            let (samples, listeners) = (pair.samples, pair.listeners.join(", "));
            lines.push(format!(
                "  {} and {}: samples: {samples}, listeners: {listeners}",
                pair.old, pair.new
            ));
        }
        lines.extend(
            self.inconclusive
                .iter()
                .map(|it| format!("  Inconclusive: {it}.")),
        );
        if !self.differences.is_empty() {
            let (samples, routes) = (self.differences.len(), by_route.len());
            lines.push(format!(
                "  samples that differ: {samples}, routes: {routes}"
            ));
        } else if self.inconclusive.is_empty() {
            lines.push("  No differences.".into());
        }
        Vec::from_iter(lines.iter().map(|line| printable(line))).join("\n")
    }
}

/// Lists the requests that differ in the same way together, with curl commands for the first.
fn route_lines(differences: &[&Difference]) -> Vec<String> {
    let mut groups = Vec::<Vec<&Difference>>::new();
    for &difference in differences {
        match groups
            .iter_mut()
            .find(|it| it[0].fields == difference.fields)
        {
            Some(group) => group.push(difference),
            None => groups.push(vec![difference]),
        }
    }
    let shown = |value: &Option<String>| value.clone().unwrap_or_else(|| "(none)".into());
    let mut lines = Vec::new();
    for group in groups {
        for request in &group {
            let headers = request.headers.iter();
            let headers = headers.map(|(name, value)| format!(" [{name}: {value}]"));
            let headers: String = headers.collect();
            lines.push(format!("  {} {}{headers}", request.method, request.url));
        }
        for Field { name, old, new } in &group[0].fields {
            lines.push(format!("    {name}: {} -> {}", shown(old), shown(new)));
        }
        lines.push(format!("    old: {}", group[0].curl_old));
        lines.push(format!("    new: {}", group[0].curl_new));
    }
    lines
}
