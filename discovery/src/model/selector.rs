//! Selects the services in a catalog that a source follows.
//!
//! The consumer builds the [`Selector`] from its settings. A source reads the instances of the
//! selected services only.

use std::collections::BTreeSet;

/// Selects services by name, by tag or by the start of a tag, all in lower case.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Selector {
    pub names: BTreeSet<String>,
    pub tags: BTreeSet<String>,
    /// The empty prefix selects every service, even one with no tags.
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
