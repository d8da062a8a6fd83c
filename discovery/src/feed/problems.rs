//! The problems that sources and other parts of tagway report, each under a key of its own.
//!
//! A part that only reports problems takes a [`ProblemReporter`] instead of the whole feed.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tagway_config::Problem;

/// Lists and withdraws problems in one [`Feed`](super::Feed). All clones share one list.
#[derive(Debug, Clone, Default)]
pub struct ProblemReporter(Arc<Mutex<BTreeMap<String, Problem>>>);

impl ProblemReporter {
    /// Lists `problem` under `key`, or with `None` withdraws it. Logs each new problem once.
    pub fn set(&self, key: &str, problem: Option<Problem>) {
        let mut problems = self.0.lock();
        let Some(problem) = problem else {
            problems.remove(key);
            return;
        };
        if problems.get(key) != Some(&problem) {
            tracing::warn!(kind = problem.kind, "{problem}");
            problems.insert(key.to_owned(), problem);
        }
    }

    pub(super) fn list(&self) -> Vec<Problem> {
        self.0.lock().values().cloned().collect()
    }
}
