//! Refuses dynamic files that are Go templates.
//!
//! Traefik runs each dynamic file through Go's template engine, and tagway does not. Reading such a
//! file as it stands would serve other routes than Traefik does.

use crate::foreign::{Node, SyntaxError};

const CAUSE: &str = "this is a Go template ({{ ... }}), which tagway does not run. Render the file first, as a Nomad template block or consul-template can, and give tagway the result";

/// Fails at the first action that can change what the file says. An action in a comment can do so
/// only if it opens a block around lines that are not comments.
pub(super) fn refuse(text: &str) -> Result<(), SyntaxError> {
    let mut open_blocks = Vec::new();
    for (index, line) in text.lines().enumerate() {
        let (content, comment) = line.split_at(comment_start(line));
        if content.contains("{{") {
            return Err(SyntaxError::new(index + 1, CAUSE));
        }
        if let Some(opened) = open_blocks.first()
            && !content.trim().is_empty()
        {
            return Err(SyntaxError::new(*opened, CAUSE));
        }
        for action in comment.split("{{").skip(1) {
            let mut words = action.split(|c: char| c.is_whitespace() || c == '-' || c == '}');
            match words.find(|word| !word.is_empty()) {
                Some("if" | "range" | "with" | "define" | "block") => open_blocks.push(index + 1),
                Some("end") => open_blocks.truncate(open_blocks.len().saturating_sub(1)),
                _ => {}
            }
        }
    }
    Ok(())
}

/// The same for the dynamic part of a static file, whose `defaultRule` is rightly a template.
pub(super) fn refuse_in_values(root: &Node) -> Result<(), SyntaxError> {
    match root
        .leaves()
        .iter()
        .find(|(_, text, _)| text.contains("{{"))
    {
        Some((.., line)) => Err(SyntaxError::new(*line, CAUSE)),
        None => Ok(()),
    }
}

/// Returns where a line's comment begins, or the line's length.
fn comment_start(line: &str) -> usize {
    let (mut quote, mut previous) = (None, ' ');
    for (at, c) in line.char_indices() {
        match quote {
            Some(open) if c == open && previous != '\\' => quote = None,
            None if matches!(c, '"' | '\'') && !previous.is_alphanumeric() => quote = Some(c),
            None if c == '#' && previous.is_whitespace() => return at,
            _ => {}
        }
        previous = c;
    }
    line.len()
}
