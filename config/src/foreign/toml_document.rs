//! Parses TOML into a [`Node`].

use toml::de::{DeTable, DeValue};

use super::{MAX_DEPTH, Node, NodeValue, SyntaxError};

pub(super) fn parse(text: &str) -> Result<Node, SyntaxError> {
    let lines = Lines(text.match_indices('\n').map(|(at, _)| at).collect());
    let table = DeTable::parse(text).map_err(|error| {
        let line = lines.at(error.span().map_or(0, |span| span.start));
        let cause = error.message().trim().replace('\n', "; ");
        SyntaxError::new(line, format!("this is not valid TOML: {cause}"))
    })?;
    node(DeValue::Table(table.into_inner()), 1, 0, &lines)
}

/// The offsets of a text's line breaks.
struct Lines(Vec<usize>);

impl Lines {
    fn at(&self, offset: usize) -> usize {
        self.0.partition_point(|&line_break| line_break < offset) + 1
    }
}

fn node(value: DeValue<'_>, line: usize, depth: usize, lines: &Lines) -> Result<Node, SyntaxError> {
    if depth > MAX_DEPTH {
        return Err(SyntaxError::too_deep(line));
    }
    let value = match value {
        DeValue::String(text) => NodeValue::Scalar(text.into_owned()),
        DeValue::Integer(number) => {
            let number = i128::from_str_radix(number.as_str(), number.radix());
            let number = number.map_err(|_| SyntaxError::new(line, "the number is too large"))?;
            NodeValue::Scalar(number.to_string())
        }
        DeValue::Float(number) => NodeValue::Scalar(number.as_str().to_owned()),
        DeValue::Boolean(on) => NodeValue::Scalar(on.to_string()),
        DeValue::Datetime(time) => NodeValue::Scalar(time.to_string()),
        DeValue::Array(items) => {
            let items = items.into_iter().map(|item| {
                let line = lines.at(item.span().start);
                node(item.into_inner(), line, depth + 1, lines)
            });
            NodeValue::List(items.collect::<Result<_, _>>()?)
        }
        DeValue::Table(table) => {
            let mut written = Vec::from_iter(table);
            written.sort_by_key(|(key, _)| key.span().start);
            let mut entries = Vec::new();
            for (key, value) in written {
                let line = lines.at(key.span().start);
                let value = node(value.into_inner(), line, depth + 1, lines)?;
                entries.push((key.into_inner().into_owned(), value));
            }
            NodeValue::Map(entries)
        }
    };
    Ok(Node { line, value })
}
