//! The instances of a service that an operator has taken out by hand.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

/// Each entry is `ID@NODE`, or an `ID` on whatever node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Drained(BTreeSet<String>);

impl Drained {
    pub const KEY: &str = "drain";
    /// Room for about 150 of Nomad's ids.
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

    /// How an instance is written.
    pub fn entry(id: &str, node: &str) -> String {
        match node {
            "" => id.to_owned(),
            node => format!("{id}@{node}"),
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    pub fn contains(&self, id: &str, node: &str) -> bool {
        self.entries().any(|entry| names(entry, id, node))
    }

    pub fn add(&mut self, id: &str, node: &str) -> Result<(), String> {
        let entry = Self::entry(id, node);
        if Self::parse(&entry).entries().ne([entry.as_str()]) {
            return Err(format!(
                "{entry:?} cannot be stored, as it holds a comma or a line end"
            ));
        }
        self.0.insert(entry);
        match self.to_string().len() <= Self::MAX_LEN {
            true => Ok(()),
            false => Err("the service's list of drained instances is full".into()),
        }
    }

    pub fn remove(&mut self, id: &str, node: &str) {
        self.retain(|entry| !names(entry, id, node));
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|entry| keep(entry));
    }
}

fn names(entry: &str, id: &str, node: &str) -> bool {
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
