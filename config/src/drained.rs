//! The list of a service's instances that an operator has drained.
//!
//! The list is stored as the policy key `drain`. People may edit it by hand, so entries ignore
//! letter case, and commas or line ends separate them.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

/// A service's drained instances. Each entry is `ID@NODE`, or a bare `ID` for any node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Drained(BTreeSet<String>);

impl Drained {
    /// The policy key that stores the list.
    pub const KEY: &str = "drain";
    /// The most bytes in the stored list, which is room for about 150 of Nomad's ids.
    pub const MAX_LEN: usize = 16 << 10;

    pub(crate) fn parse(text: &str) -> Self {
        let entries = text.split([',', '\n']).map(|entry| entry.trim());
        Self(
            entries
                .filter(|e| !e.is_empty())
                .map(String::from)
                .collect(),
        )
    }

    /// Formats the entry for an instance.
    pub fn entry(id: &str, node: &str) -> String {
        match node {
            "" => id.to_owned(),
            node => format!("{id}@{node}"),
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    /// Whether an entry matches this instance.
    pub fn contains(&self, id: &str, node: &str) -> bool {
        self.entries().any(|entry| entry_matches(entry, id, node))
    }

    /// Adds an instance. After an error the list must not be stored, since it may be too long.
    pub fn add(&mut self, id: &str, node: &str) -> Result<(), String> {
        let entry = Self::entry(id, node);
        if Self::parse(&entry).entries().ne([entry.as_str()]) {
            return Err(format!(
                "{entry:?} cannot be stored, as it holds a comma or a line end"
            ));
        }
        self.0.insert(entry);
        if self.to_string().len() <= Self::MAX_LEN {
            Ok(())
        } else {
            Err("the service's list of drained instances is full".into())
        }
    }

    /// Removes every entry that matches this instance.
    pub fn remove(&mut self, id: &str, node: &str) {
        self.retain(|entry| !entry_matches(entry, id, node));
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|entry| keep(entry));
    }
}

/// Whether `entry` matches the instance `id` on `node`.
fn entry_matches(entry: &str, id: &str, node: &str) -> bool {
    let on_node =
        |(of, at): (&str, &str)| of.eq_ignore_ascii_case(id) && at.eq_ignore_ascii_case(node);
    entry.eq_ignore_ascii_case(id) || entry.rsplit_once('@').is_some_and(on_node)
}

impl fmt::Display for Drained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.entries()).join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_as_people_type_it_names_instances_with_or_without_their_node() {
        let drained = Drained::parse(" Web-1 ,web@N2\r\n\r\n");
        assert!(drained.contains("web-1", "any") && drained.contains("web", "n2"));
        assert!(!drained.contains("web", "n1") && !drained.contains("web-10", ""));
        assert!(Drained::default().add("a,b", "").is_err());
    }
}
