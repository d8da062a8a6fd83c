//! What another proxy's files say in tagway's own keys, and what could not be said.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::node::join;
use super::{Finding, Node};
use crate::InputFiles;

/// A part of the translation. It takes the keys that it knows out of the document.
///
/// An error refuses the whole config. It should begin with `FILE:LINE: `, and is given the file's
/// name if it does not.
type Part = fn(&mut Node, &mut Translation) -> Result<(), String>;

/// The translation so far.
#[derive(Default)]
pub(crate) struct Translation {
    pub table: Table,
    pub findings: Vec<Finding>,
    pub inputs: InputFiles,
    /// Each entry point that redirects to another by name, with that name.
    pub redirect_targets: Vec<(String, String)>,
    /// The name and content of each file, of which the last is being translated.
    files: Vec<(String, Node)>,
    /// For each path of `table` that was written, the index of the file that caused it.
    origins: BTreeMap<Vec<String>, usize>,
}

impl Translation {
    /// Sets one of tagway's keys, and creates the tables on the way to it.
    pub fn set(&mut self, path: &[&str], value: impl Into<Value>) {
        *self.slot(path) = value.into();
    }

    /// Appends to the array at `path`, which is created if need be.
    pub fn push(&mut self, path: &[&str], value: impl Into<Value>) {
        match self.slot(path) {
            Value::Array(items) => items.push(value.into()),
            slot => *slot = Value::Array(vec![value.into()]),
        }
    }

    pub fn get(&self, path: &[&str]) -> Option<&Value> {
        let (first, rest) = path.split_first()?;
        rest.iter()
            .try_fold(self.table.get(*first)?, |value, key| value.get(*key))
    }

    /// The name of the file that is being translated.
    pub fn file(&self) -> &str {
        self.files.last().map_or("", |(name, _)| name)
    }

    /// Lists a key that has no equivalent. `check`, `migrate` and `tagway problems` show it.
    pub fn unsupported(&mut self, line: usize, key: &str, effect: impl Into<String>) {
        self.report(line, key, &effect.into(), false);
    }

    /// Lists a difference that needs no action. Only `check` and `migrate` show it.
    pub fn difference(&mut self, line: usize, key: &str, effect: impl Into<String>) {
        self.report(line, key, &effect.into(), true);
    }

    /// Lists each key that is left in `node` as unsupported. `prefix` is the node's own path.
    pub fn list_leftovers(&mut self, prefix: &str, node: &Node) {
        let mut leaves = node.leaves();
        // A list of scalars is one setting.
        for (path, ..) in &mut leaves {
            if let Some((list, _)) = path.strip_suffix(']').and_then(|it| it.rsplit_once('[')) {
                path.truncate(list.len());
            }
        }
        leaves.dedup_by(|next, first| next.0 == first.0);
        for (path, _, line) in leaves {
            let effect = "tagway has no equivalent, so the key has no effect";
            self.unsupported(line, &join(prefix, &path), effect);
        }
    }

    /// Reloads the config when this file changes, appears or goes. Call it before reading the file.
    pub fn watch(&mut self, path: PathBuf) {
        self.inputs.note(&path);
    }

    pub(super) fn begin_file(&mut self, path: &Path, root: &Node) {
        self.files.push((path.display().to_string(), root.clone()));
    }

    /// Runs one part on the current file, and sees to it that an error names the file.
    pub(super) fn run(&mut self, part: Part, root: &mut Node) -> Result<(), String> {
        part(root, self).map_err(|cause| {
            if cause.starts_with(self.file()) {
                cause
            } else {
                format!("{}: {cause}", self.file())
            }
        })
    }

    /// Returns the file that a translated key came from. The line is that of the same key if the
    /// file has it, or else of the only value that ends like `text`.
    pub fn origin(&self, path: &[String], text: Option<&str>) -> Option<(&str, Option<usize>)> {
        let mut starts = (1..=path.len()).rev().map(|len| &path[..len]);
        let below = || self.origins.iter().find(|(set, _)| set.starts_with(path));
        let index = starts
            .find_map(|start| self.origins.get(start))
            .or_else(|| Some(below()?.1))?;
        let (name, root) = self.files.get(*index)?;
        let by_key = root.get(&path.get(1..)?.join(".")).map(|node| node.line);
        let by_value = || {
            let text = text?;
            let mut leaves = root.leaves();
            leaves.retain(|(_, value, _)| !value.is_empty() && text.ends_with(value));
            (leaves.len() == 1).then(|| leaves[0].2)
        };
        Some((name, by_key.or_else(by_value)))
    }

    fn report(&mut self, line: usize, key: &str, effect: &str, harmless: bool) {
        self.findings.push(Finding {
            file: self.file().to_owned(),
            line,
            key: key.to_owned(),
            effect: crate::mask(effect),
            harmless,
        });
    }

    /// Returns the place of the value at `path`, which must not be empty.
    fn slot(&mut self, path: &[&str]) -> &mut Value {
        let owned = path.iter().map(|key| (*key).to_owned()).collect();
        self.origins
            .insert(owned, self.files.len().saturating_sub(1));
        let new_table = || Value::Table(Table::new());
        let mut slot = self.table.entry(path[0]).or_insert_with(new_table);
        for key in &path[1..] {
            if !slot.is_table() {
                *slot = new_table();
            }
            let table = slot.as_table_mut().expect("it was just made a table");
            slot = table.entry(*key).or_insert_with(new_table);
        }
        slot
    }
}
