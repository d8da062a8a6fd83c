//! A set of problems that is replaced as a whole.

use tagway_config::Problem;
use tagway_discovery::Feed;

pub struct ProblemSet {
    feed: Feed,
    owner: &'static str,
    keys: Vec<String>,
}

impl ProblemSet {
    pub fn new(feed: Feed, owner: &'static str) -> Self {
        let keys = Vec::new();
        Self { feed, owner, keys }
    }

    pub fn replace(&mut self, problems: impl IntoIterator<Item = Problem>) {
        let old = std::mem::take(&mut self.keys);
        for problem in problems {
            let key = format!("{}/{}", self.owner, problem.message);
            self.feed.set_problem(&key, Some(problem));
            self.keys.push(key);
        }
        for mended in old.iter().filter(|key| !self.keys.contains(key)) {
            self.feed.set_problem(mended, None);
        }
    }
}
