//! Words an instance's version, health and faults, for the tables of `pools` and `top`.

use std::time::{Duration, SystemTime};

use crate::admin::views::InstanceView;

/// The instance's short id. An older proxy gives only the whole one.
pub fn name(instance: &InstanceView) -> String {
    or_else(&instance.short_id, &instance.id)
}

pub fn node(instance: &InstanceView) -> String {
    or_else(&instance.node_name, &instance.node)
}

fn or_else(preferred: &str, fallback: &str) -> String {
    if preferred.is_empty() {
        fallback.to_owned()
    } else {
        preferred.to_owned()
    }
}

/// The job's version, as in `v3`. The job is named too, if its name is not that of the service.
pub fn version(instance: &InstanceView, service: &str) -> String {
    let (Some(job), Some(version)) = (&instance.job, instance.job_version) else {
        return String::new();
    };
    if job.eq_ignore_ascii_case(service) {
        format!("v{version}")
    } else {
        format!("{job} v{version}")
    }
}

pub fn health(instance: &InstanceView) -> String {
    let mut health = format!("{:?}", instance.health).to_lowercase();
    let not_serving = instance.health.serves() && !instance.serving && !instance.drained;
    let notes = [
        (not_serving, ", not serving"),
        (instance.drained, ", drained"),
        (instance.stopping, ", stopping"),
        (instance.ejected, ", ejected"),
        (instance.held, ", held"),
    ];
    for (applies, note) in notes {
        if applies {
            health.push_str(note);
        }
    }
    health
}

pub fn failing_check(instance: &InstanceView) -> Option<String> {
    let check = instance.failing_check.as_ref()?;
    let output = or_else(&check.output, "no output");
    Some(format!("check \"{}\": {output}", check.name))
}

/// Why and when the instance was last ejected, even if it has come back since.
pub fn last_ejection(instance: &InstanceView, now: SystemTime) -> Option<String> {
    let ejection = instance.last_ejection.as_ref()?;
    let time = humantime::parse_rfc3339(&ejection.time).ok()?;
    let seconds = now.duration_since(time).unwrap_or_default().as_secs();
    let age = humantime::format_duration(Duration::from_secs(seconds));
    let verb = if instance.ejected {
        "ejected"
    } else {
        "last ejected"
    };
    Some(format!("{verb} {age} ago: {}", ejection.cause))
}
