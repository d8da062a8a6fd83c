//! A parsed YAML, TOML or properties document, with a line number for each value.
//!
//! Anchors and merge keys are already resolved, and null is an empty map. Keys match in any letter
//! case, as they do in Traefik and Fabio.

use crate::text::split_list;

/// A value of a document.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Node {
    /// The line of the value's key, or of the value itself in a list.
    pub line: usize,
    pub value: NodeValue,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum NodeValue {
    /// Text, a number or a boolean.
    Scalar(String),
    List(Vec<Node>),
    /// The entries in the order of the file, with their keys as written.
    Map(Vec<(String, Node)>),
}

impl Node {
    pub fn empty(line: usize) -> Self {
        let value = NodeValue::Map(Vec::new());
        Self { line, value }
    }

    /// Whether this is null or a map without entries.
    pub fn is_empty(&self) -> bool {
        matches!(&self.value, NodeValue::Map(entries) if entries.is_empty())
    }

    /// Returns the value at a dotted path. A key that holds dots itself matches the path's end.
    pub fn get(&self, path: &str) -> Option<&Node> {
        let NodeValue::Map(entries) = &self.value else {
            return None;
        };
        if let Some(index) = position(entries, path) {
            return Some(&entries[index].1);
        }
        let (first, rest) = path.split_once('.')?;
        entries[position(entries, first)?].1.get(rest)
    }

    /// Removes the value at a dotted path. A map on the way that this leaves empty is removed too,
    /// so that it is not listed as left over.
    pub fn take(&mut self, path: &str) -> Option<Node> {
        let NodeValue::Map(entries) = &mut self.value else {
            return None;
        };
        if let Some(index) = position(entries, path) {
            return Some(entries.remove(index).1);
        }
        let (first, rest) = path.split_once('.')?;
        let index = position(entries, first)?;
        let taken = entries[index].1.take(rest)?;
        if entries[index].1.is_empty() {
            entries.remove(index);
        }
        Some(taken)
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            NodeValue::Scalar(text) => Some(text),
            _ => None,
        }
    }

    /// Returns the scalars of a list, or the parts of a scalar between its commas.
    pub fn texts(&self) -> Vec<String> {
        match &self.value {
            NodeValue::Scalar(text) => split_list(text).map(str::to_owned).collect(),
            NodeValue::List(items) => {
                let texts = items.iter().filter_map(Node::text);
                texts.map(str::to_owned).collect()
            }
            NodeValue::Map(_) => Vec::new(),
        }
    }

    /// Returns a map's entries. Any other value has none.
    pub fn into_entries(self) -> Vec<(String, Node)> {
        match self.value {
            NodeValue::Map(entries) => entries,
            _ => Vec::new(),
        }
    }

    /// Returns a list's items. Null has none, and any other value is its own only item.
    pub fn into_items(self) -> Vec<Node> {
        match self.value {
            NodeValue::List(items) => items,
            _ if self.is_empty() => Vec::new(),
            _ => vec![self],
        }
    }

    /// Returns the path, text and line of each scalar, as in `servers[0].url`. An empty map or list
    /// below this node is a leaf with no text.
    pub fn leaves(&self) -> Vec<(String, String, usize)> {
        let mut leaves = Vec::new();
        self.collect_leaves("", &mut leaves);
        leaves
    }

    fn collect_leaves(&self, path: &str, leaves: &mut Vec<(String, String, usize)>) {
        match &self.value {
            NodeValue::Scalar(text) => leaves.push((path.to_owned(), text.clone(), self.line)),
            NodeValue::List(items) if !items.is_empty() => {
                for (index, item) in items.iter().enumerate() {
                    item.collect_leaves(&format!("{path}[{index}]"), leaves);
                }
            }
            NodeValue::Map(entries) if !entries.is_empty() => {
                for (key, node) in entries {
                    node.collect_leaves(&join(path, key), leaves);
                }
            }
            _ if path.is_empty() => {}
            _ => leaves.push((path.to_owned(), String::new(), self.line)),
        }
    }
}

/// Joins two parts of a dotted path, of which either may be empty.
pub(super) fn join(start: &str, end: &str) -> String {
    if start.is_empty() || end.is_empty() || end.starts_with('[') {
        format!("{start}{end}")
    } else {
        format!("{start}.{end}")
    }
}

/// Finds a key. The exact spelling comes first, since names such as a router's may differ by case.
fn position(entries: &[(String, Node)], key: &str) -> Option<usize> {
    let keys = || entries.iter().map(|(written, _)| written);
    keys()
        .position(|written| written == key)
        .or_else(|| keys().position(|written| written.eq_ignore_ascii_case(key)))
}
