//! Parses YAML into a [`Node`], and resolves its anchors and merge keys.
//!
//! The tree is built from the parser's events, so that the limits hold before any memory is spent.

use std::collections::{HashMap, HashSet};

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use super::{MAX_DEPTH, Node, NodeValue, SyntaxError};

/// How much anchors and aliases may copy. A few lines of aliases can otherwise fill all memory.
const MAX_COPIED: usize = 16 << 20;
/// What a copied value counts for, beside its text.
const VALUE_SIZE: usize = 32;

/// Parses the first document. Also returns the line of a second one, if it holds anything.
pub(super) fn parse(text: &str) -> Result<(Node, Option<usize>), SyntaxError> {
    let mut reader = Reader {
        parser: Parser::new_from_str(text),
        anchors: HashMap::new(),
        copied: 0,
    };
    let root = reader.document()?.unwrap_or(Node::empty(1));
    if !matches!(root.value, NodeValue::Map(_)) {
        let cause =
            "expected keys with values, as in `http:`. A TOML file's name must end in .toml";
        return Err(SyntaxError::new(root.line, cause));
    }
    let second = reader.document()?.filter(|node| !node.is_empty());
    Ok((root, second.map(|node| node.line)))
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Node>,
    copied: usize,
}

impl<'a> Reader<'a> {
    /// Returns the next event and its line.
    fn event(&mut self) -> Result<(Event<'a>, usize), SyntaxError> {
        match self.parser.next() {
            Some(Ok((event, span))) => Ok((event, span.start.line())),
            Some(Err(error)) => Err(SyntaxError::new(
                error.marker().line(),
                format!("this is not valid YAML: {}", error.info()),
            )),
            None => Ok((Event::StreamEnd, 0)),
        }
    }

    fn document(&mut self) -> Result<Option<Node>, SyntaxError> {
        loop {
            match self.event()? {
                (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
                (Event::StreamEnd, _) => return Ok(None),
                (event, line) => return self.node(event, line, 0).map(Some),
            }
        }
    }

    /// Reads the value that begins with `event`.
    fn node(&mut self, event: Event<'a>, line: usize, depth: usize) -> Result<Node, SyntaxError> {
        if depth > MAX_DEPTH {
            return Err(SyntaxError::too_deep(line));
        }
        let (value, anchor) = match event {
            Event::Scalar(text, ScalarStyle::Plain, anchor, _) if is_null(&text) => {
                (NodeValue::Map(Vec::new()), anchor)
            }
            Event::Scalar(text, _, anchor, _) => (NodeValue::Scalar(text.into_owned()), anchor),
            Event::SequenceStart(anchor, _) => (self.list(depth + 1)?, anchor),
            Event::MappingStart(anchor, _) => (self.map(depth + 1)?, anchor),
            Event::Alias(anchor) => {
                let inside = || SyntaxError::new(line, "an alias stands inside its own anchor");
                let node = self.anchors.get(&anchor).ok_or_else(inside)?;
                (copy(node, line, depth, &mut self.copied)?.value, 0)
            }
            _ => return Err(SyntaxError::new(line, "expected a value")),
        };
        let node = Node { line, value };
        // The parser numbers anchors from 1.
        if anchor > 0 {
            let kept = copy(&node, line, depth, &mut self.copied)?;
            self.anchors.insert(anchor, kept);
        }
        Ok(node)
    }

    fn list(&mut self, depth: usize) -> Result<NodeValue, SyntaxError> {
        let mut items = Vec::new();
        loop {
            match self.event()? {
                (Event::SequenceEnd, _) => return Ok(NodeValue::List(items)),
                (event, line) => items.push(self.node(event, line, depth)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<NodeValue, SyntaxError> {
        let (mut entries, mut merged) = (Vec::new(), Vec::new());
        let mut keys = HashSet::new();
        loop {
            let (key, line) = match self.event()? {
                (Event::MappingEnd, _) => break,
                (Event::Scalar(text, _, 0, _), line) => (text.into_owned(), line),
                (event, line) => match self.node(event, line, depth)?.value {
                    NodeValue::Scalar(text) => (text, line),
                    _ => return Err(SyntaxError::new(line, NOT_A_KEY)),
                },
            };
            let (event, _) = self.event()?;
            let node = self.node(event, line, depth)?;
            if key == "<<" {
                merged.extend(merged_entries(node)?);
            } else if keys.insert(key.clone()) {
                entries.push((key, node));
            } else {
                let cause = format!("the key {key:?} stands twice in the same map");
                return Err(SyntaxError::new(line, cause));
            }
        }
        // A map's own keys beat merged ones, and an earlier merged map beats a later one.
        let mut taken: HashSet<_> = keys.iter().map(|key| key.to_lowercase()).collect();
        merged.retain(|(key, _)| taken.insert(key.to_lowercase()));
        entries.append(&mut merged);
        Ok(NodeValue::Map(entries))
    }
}

const NOT_A_KEY: &str = "a key must be text. If this is a Go template such as {{ env \"X\" }}, write its result instead";

fn is_null(text: &str) -> bool {
    matches!(text, "" | "~" | "null" | "Null" | "NULL")
}

/// Returns the entries that the value of a `<<` key adds.
fn merged_entries(value: Node) -> Result<Vec<(String, Node)>, SyntaxError> {
    let line = value.line;
    let mut entries = Vec::new();
    for item in value.into_items() {
        let NodeValue::Map(more) = item.value else {
            return Err(SyntaxError::new(line, "`<<` takes a map or a list of maps"));
        };
        entries.extend(more);
    }
    Ok(entries)
}

/// Copies a node to a place at `depth`, if the limits allow it.
fn copy(node: &Node, line: usize, depth: usize, copied: &mut usize) -> Result<Node, SyntaxError> {
    let (size, height) = measure(node);
    *copied += size;
    if *copied > MAX_COPIED {
        let cause = "anchors and aliases expand to more than the limit of 16 MiB";
        return Err(SyntaxError::new(line, cause));
    }
    if depth + height > MAX_DEPTH {
        return Err(SyntaxError::too_deep(line));
    }
    Ok(node.clone())
}

/// Returns a node's size, and the number of levels below it.
fn measure(node: &Node) -> (usize, usize) {
    let add = |(size, height): (usize, usize), key: &str, child: &Node| {
        let (child_size, child_height) = measure(child);
        (size + key.len() + child_size, height.max(child_height + 1))
    };
    let own = (VALUE_SIZE, 0);
    match &node.value {
        NodeValue::Scalar(text) => (VALUE_SIZE + text.len(), 0),
        NodeValue::List(items) => items.iter().fold(own, |sum, item| add(sum, "", item)),
        NodeValue::Map(entries) => entries
            .iter()
            .fold(own, |sum, (key, child)| add(sum, key, child)),
    }
}
