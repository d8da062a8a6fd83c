//! A group of problems that is replaced as a whole.
//!
//! The certificate tasks work out all their problems afresh in each round. `ProblemSet` reports the
//! new ones, and withdraws the ones that have gone.

use tagway_config::Problem;
use tagway_discovery::ProblemReporter;

/// The problems that one task has reported.
pub struct ProblemSet {
    reporter: ProblemReporter,
    /// Keeps this set's keys apart from those of other tasks.
    key_prefix: &'static str,
    keys: Vec<String>,
}

impl ProblemSet {
    pub fn new(reporter: ProblemReporter, key_prefix: &'static str) -> Self {
        Self {
            reporter,
            key_prefix,
            keys: Vec::new(),
        }
    }

    pub fn replace(&mut self, problems: impl IntoIterator<Item = Problem>) {
        let old_keys = std::mem::take(&mut self.keys);
        for problem in problems {
            let key = format!("{}/{}", self.key_prefix, problem.message);
            self.reporter.set(&key, Some(problem));
            self.keys.push(key);
        }
        for resolved in old_keys.iter().filter(|key| !self.keys.contains(key)) {
            self.reporter.set(resolved, None);
        }
    }
}
