//! Takes typed values out of one table of the static file.
//!
//! An error or a listing names the key's whole path and its line, and never quotes its value.

use std::time::Duration;

use crate::foreign::{Node, NodeValue, Translation};
use crate::{Networks, parse_duration};

pub(super) const NO_EFFECT: &str = "it does not concern how tagway serves requests";

/// A table of the static file, and the translation that its keys go into.
pub(super) struct Keys<'a> {
    node: &'a mut Node,
    path: String,
    pub out: &'a mut Translation,
}

impl<'a> Keys<'a> {
    pub fn root(node: &'a mut Node, out: &'a mut Translation) -> Self {
        let path = String::new();
        Self { node, path, out }
    }

    /// Reads the table at `key` with `read`, unless it is absent or `false`.
    pub fn within(
        &mut self,
        key: &str,
        read: impl FnOnce(&mut Keys) -> Result<(), String>,
    ) -> Result<(), String> {
        let Some(mut node) = self.take(key) else {
            return Ok(());
        };
        match (&node.value, node.text().and_then(boolean)) {
            (NodeValue::Map(_), _) => {}
            (_, Some(true)) => node = Node::empty(node.line),
            (_, Some(false)) => return Ok(()),
            _ if node.text() == Some("") => node = Node::empty(node.line),
            _ => return Err(self.error(node.line, key, "write a table of keys")),
        }
        self.read_table(key, node, read)
    }

    /// Reads `node`, which was at `key`, and lists the keys that `read` leaves in it.
    pub fn read_table(
        &mut self,
        key: &str,
        mut node: Node,
        read: impl FnOnce(&mut Keys) -> Result<(), String>,
    ) -> Result<(), String> {
        let path = self.path_of(key);
        read(&mut Keys {
            node: &mut node,
            path: path.clone(),
            out: &mut *self.out,
        })?;
        self.out.list_leftovers(&path, &node);
        Ok(())
    }

    pub fn take(&mut self, key: &str) -> Option<Node> {
        self.node.take(key)
    }

    /// The keys that have not been taken.
    pub fn rest(&self) -> &Node {
        self.node
    }

    pub fn line(&self) -> usize {
        self.node.line
    }

    /// The key's line, or the table's if it is absent.
    pub fn line_of(&self, key: &str) -> usize {
        self.node.get(key).unwrap_or(self.rest()).line
    }

    /// Takes a value and parses it. A blank one counts as absent.
    pub fn parsed<T>(
        &mut self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let Some(node) = self.take(key).filter(|node| !node.is_empty()) else {
            return Ok(None);
        };
        let value = match node.text().map(str::trim) {
            Some("") => Ok(None),
            Some(text) => parse(text).map(Some),
            None => Err("write a single value".to_owned()),
        };
        value.map_err(|cause| self.error(node.line, key, &cause))
    }

    pub fn text(&mut self, key: &str) -> Result<Option<String>, String> {
        self.parsed(key, |text| Ok(text.to_owned()))
    }

    pub fn flag(&mut self, key: &str) -> Result<Option<bool>, String> {
        self.parsed(key, |text| {
            boolean(text).ok_or("write true or false".into())
        })
    }

    pub fn number(&mut self, key: &str) -> Result<Option<i64>, String> {
        self.parsed(key, |it| {
            it.parse().map_err(|_| "write a whole number".into())
        })
    }

    /// A bare number counts seconds, as in Traefik.
    pub fn duration(&mut self, key: &str) -> Result<Option<Duration>, String> {
        self.parsed(key, |text| match text.parse::<u64>() {
            Ok(seconds) => parse_duration(&format!("{seconds}s")),
            Err(_) => parse_duration(text),
        })
    }

    pub fn list(&mut self, key: &str) -> Result<Vec<String>, String> {
        let Some(node) = self.take(key) else {
            return Ok(Vec::new());
        };
        // A dropped item might be a guard.
        if node
            .clone()
            .into_items()
            .iter()
            .any(|it| it.text().is_none())
        {
            return Err(self.error(node.line, key, "write a list of single values"));
        }
        Ok(node.texts().iter().map(|it| it.trim().to_owned()).collect())
    }

    pub fn networks(&mut self, key: &str) -> Result<Vec<String>, String> {
        let line = self.line_of(key);
        let networks = self.list(key)?;
        Networks::try_from(networks.clone()).map_err(|cause| self.error(line, key, &cause))?;
        Ok(networks)
    }

    /// Lists each of `keys` that is present as a harmless difference.
    pub fn differ(&mut self, keys: &[&str], effect: &str) {
        for key in keys {
            if let Some(node) = self.take(key) {
                self.difference(node.line, key, effect);
            }
        }
    }

    /// Lists each of `keys` that is present and not `false` as unsupported.
    pub fn refuse(&mut self, keys: &[&str], effect: &str) {
        for key in keys {
            let is_on = |node: &Node| node.text().and_then(boolean) != Some(false);
            if let Some(node) = self.take(key).filter(is_on) {
                self.unsupported(node.line, key, effect);
            }
        }
    }

    /// Drops keys that another listing covers.
    pub fn discard(&mut self, keys: &[&str]) {
        for key in keys {
            self.take(key);
        }
    }

    pub fn discard_if_empty(&mut self, key: &str) {
        if self.node.get(key).is_some_and(Node::is_empty) {
            self.take(key);
        }
    }

    pub fn unsupported(&mut self, line: usize, key: &str, effect: impl Into<String>) {
        let path = self.path_of(key);
        self.out.unsupported(line, &path, effect);
    }

    pub fn difference(&mut self, line: usize, key: &str, effect: impl Into<String>) {
        let path = self.path_of(key);
        self.out.difference(line, &path, effect);
    }

    pub fn error(&self, line: usize, key: &str, cause: &str) -> String {
        let path = self.path_of(key);
        format!(
            "{}:{line}: {}: {cause}",
            self.out.file(),
            path.escape_debug()
        )
    }

    fn path_of(&self, key: &str) -> String {
        let path = format!("{}.{key}", self.path);
        path.trim_matches('.').to_owned()
    }
}

fn boolean(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "t" | "1" | "yes" | "on" => Some(true),
        "false" | "f" | "0" | "no" | "off" => Some(false),
        _ => None,
    }
}
