//! Finds the checks that Nomad's own provider would not run.
//!
//! Nomad derives a check's id from its settings, but not from its service's name or port. Of the
//! checks in a group that share an id, it runs only the first.

use serde_json::{Value, json};

use super::{GroupOrTask, Service};

/// The fields of a check that go into its id as they are written.
const ID_FIELDS: [&str; 9] = [
    "Type",
    "PortLabel",
    "AddressMode",
    "Interval",
    "Timeout",
    "Protocol",
    "Path",
    "Method",
    "TLSSkipVerify",
];

/// One of a service's checks, reduced to what decides a collision.
struct Check<'a> {
    service: &'a str,
    name: String,
    /// The inputs of the check's id. Nomad gives checks with equal inputs the same id.
    id: Value,
    /// Where the check is sent, and what it sends that is not in the id.
    target: Value,
}

/// Returns the warnings for each service: first the group's services, then each task's.
pub(super) fn warnings(group: &GroupOrTask) -> Vec<Vec<String>> {
    let of_group = group.services.iter().flatten().map(|one| (one, ""));
    let of_tasks = group.tasks.iter().flatten().flat_map(|task| {
        let services = task.services.iter().flatten();
        services.map(|one| (one, task.name()))
    });
    let mut running: Vec<Check<'_>> = Vec::new();
    let mut all = Vec::new();
    for (service, task) in of_group.chain(of_tasks) {
        let mut warnings = Vec::new();
        let is_native = service.provider.as_deref() == Some("nomad");
        let checks = if is_native {
            service.checks.as_deref().unwrap_or_default()
        } else {
            &[]
        };
        for written in checks {
            let check = Check::new(service, task, written);
            match running.iter().find(|first| first.id == check.id) {
                Some(first) if first.target != check.target => warnings.push(format!(
                    "its check {:?} has the same name and settings as one of service {:?}, so \
                     Nomad runs only that one; give each check a name of its own",
                    check.name, first.service
                )),
                Some(_) => {}
                None => running.push(check),
            }
        }
        all.push(warnings);
    }
    all
}

impl<'a> Check<'a> {
    /// Reads a check, and fills in the defaults that Nomad would.
    fn new(service: &'a Service, task: &str, written: &Value) -> Self {
        let text = |field: &str, inherited: &Option<String>| {
            let choices = [written[field].as_str(), inherited.as_deref()];
            let chosen = choices.into_iter().flatten().find(|text| !text.is_empty());
            chosen.map(str::to_owned)
        };
        let default_name = || format!("service: {:?} check", service.name());
        let name = text("Name", &None).unwrap_or_else(default_name);
        let task = text("TaskName", &service.task_name).unwrap_or_else(|| task.to_owned());
        let on_update = text("OnUpdate", &service.on_update);
        let on_update = on_update.unwrap_or_else(|| "require_healthy".to_owned());
        let port = text("PortLabel", &service.port_label);
        let settings = ID_FIELDS.map(|field| &written[field]);
        Self {
            service: service.name(),
            id: json!([name, task, on_update, settings]),
            target: json!([service.address, port, written["Header"], written["Body"]]),
            name,
        }
    }
}
