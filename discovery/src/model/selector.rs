//! Which of a catalog's services are worth following.

use std::collections::BTreeSet;

/// Names and tags are in lower case.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Selector {
    pub names: BTreeSet<String>,
    pub tags: BTreeSet<String>,
    /// The empty one selects every service, even one with no tags.
    pub tag_prefixes: BTreeSet<String>,
}

impl Selector {
    /// `tags` are those of all the service's instances together.
    pub fn selects(&self, service: &str, tags: &[String]) -> bool {
        self.names.contains(service)
            || self.tag_prefixes.contains("")
            || tags.iter().any(|tag| {
                let tag = tag.trim().to_ascii_lowercase();
                self.tags.contains(&tag) || self.tag_prefixes.iter().any(|p| tag.starts_with(p))
            })
    }
}
