//! Fabio's route commands, which operators keep in Consul's KV store to override routes from tags.
//!
//! The reconciler parses them again whenever their text or the config changes. The tag cache then
//! applies them to the routes of each instance.

use std::sync::Arc;

use tagway_config::{FabioCommands, FabioKeys, RouteSpec, RoutingSettings};
use tagway_discovery::{Instance, ProblemReporter};

/// The commands' latest text.
#[derive(Default)]
pub struct RouteCommands {
    pub keys: FabioKeys,
    /// How many problems the last `parse` reported, so that the next can withdraw them.
    reported_problems: usize,
}

impl RouteCommands {
    /// Parses the commands, and reports the bad lines in place of those of the last call.
    pub fn parse(
        &mut self,
        settings: &RoutingSettings,
        reporter: &ProblemReporter,
    ) -> FabioCommands {
        let commands = FabioCommands::parse(&self.keys, settings);
        let problems = commands.problems();
        let before = std::mem::replace(&mut self.reported_problems, problems.len());
        for index in 0..before.max(problems.len()) {
            reporter.set(&format!("fabio/{index:03}"), problems.get(index).cloned());
        }
        commands
    }
}

/// Edits `routes` by the commands that match this instance.
pub fn apply_route_commands(
    commands: &FabioCommands,
    registration: &Instance,
    routes: &mut Vec<Arc<RouteSpec>>,
) {
    let Instance {
        service,
        address,
        tags,
        ..
    } = registration;
    commands.apply(service, address, tags, routes);
}
