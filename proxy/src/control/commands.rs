//! Fabio's route commands, read again when their text or the config changes.

use tagway_config::{Config, FabioCommands, FabioKeys};
use tagway_discovery::Feed;

#[derive(Default)]
pub struct Commands {
    pub keys: FabioKeys,
    listed_problems: usize,
}

impl Commands {
    /// Lists the bad lines as problems, in place of the last reading's.
    pub fn read(&mut self, config: &Config, feed: &Feed) -> FabioCommands {
        let commands = FabioCommands::parse(&self.keys, &config.routing);
        let problems = commands.problems();
        let before = std::mem::replace(&mut self.listed_problems, problems.len());
        for place in 0..before.max(problems.len()) {
            feed.set_problem(&format!("fabio/{place:03}"), problems.get(place).cloned());
        }
        commands
    }
}
