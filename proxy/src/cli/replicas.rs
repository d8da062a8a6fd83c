//! `tagway replicas`: lists every replica that shares the store with the one that is asked.

use std::time::Duration;

use super::terminal::{printable, table};
use crate::admin::ReplicaView;
use crate::admin::views::SourceView;

pub fn render(replicas: Vec<ReplicaView>) -> String {
    let own = replicas.iter().find(|replica| replica.is_self);
    // Ages count from the answering replica's clock, since this host's may differ.
    let now = own.map_or("", |own| &own.last_seen);
    let row = |replica: &ReplicaView| {
        let sources: Vec<_> = replica.sources.iter().map(describe_source).collect();
        [
            replica.name.clone(),
            replica.version.clone(),
            state(replica).into(),
            policy(replica).into(),
            sources.join(", "),
            replica.problems.to_string(),
            if replica.is_self {
                "now (this one)".into()
            } else {
                ago(&replica.last_seen, now).unwrap_or_default()
            },
        ]
    };
    let header = [
        "REPLICA",
        "VERSION",
        "STATE",
        "POLICY",
        "SOURCES",
        "PROBLEMS",
        "LAST SEEN",
    ];
    let mut text = table(header, replicas.iter().map(row));
    for warning in replicas.iter().flat_map(|replica| &replica.warnings) {
        text += &format!("\n\nwarning: {}", printable(warning));
    }
    text
}

fn state(replica: &ReplicaView) -> &'static str {
    if !replica.responding {
        "not responding"
    } else if replica.ready {
        "ready"
    } else {
        "not ready"
    }
}

fn policy(replica: &ReplicaView) -> &'static str {
    if !replica.policy_known {
        "unknown"
    } else if replica.policy_current {
        "latest"
    } else {
        "behind"
    }
}

fn describe_source(source: &SourceView) -> String {
    let name = &source.name;
    if !source.healthy {
        format!("{name} (out of reach)")
    } else if !source.loaded {
        format!("{name} (loading)")
    } else {
        name.clone()
    }
}

fn ago(time: &str, now: &str) -> Option<String> {
    let parse = |text| humantime::parse_rfc3339(text).ok();
    let age = parse(now)?.duration_since(parse(time)?).unwrap_or_default();
    let age = humantime::format_duration(Duration::from_secs(age.as_secs()));
    Some(format!("{age} ago"))
}
