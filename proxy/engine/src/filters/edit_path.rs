//! Path edits: strip a prefix, add a prefix, or replace by pattern.
//!
//! A header tells the instance what was stripped or replaced.

use tagway_config::PathEdit;

use super::replace::replace_all;
use super::rewrite::refuse_dot_segments;
use super::{Filter, ForwardContext};
use crate::reply::ProxyError;

struct Edited<'p> {
    path: String,
    /// The header that reports the change, and its value.
    report: Option<(&'static str, &'p str)>,
}

/// Returns `None` if the edit does not apply to `path`.
fn apply<'p>(edit: &'p PathEdit, path: &'p str) -> Result<Option<Edited<'p>>, ProxyError> {
    let cut = |length| {
        let (prefix, rest) = path.split_at_checked(length)?;
        Some(Edited {
            path: rest.to_owned(),
            report: Some(("X-Forwarded-Prefix", prefix)),
        })
    };
    Ok(match edit {
        PathEdit::StripPrefix(prefixes) | PathEdit::StripPrefixToEmpty(prefixes) => {
            prefixes.iter().find_map(|prefix| {
                Some(Edited {
                    path: path.strip_prefix(&escaped(prefix))?.to_owned(),
                    report: Some(("X-Forwarded-Prefix", reportable(prefix, path))),
                })
            })
        }
        PathEdit::StripPattern(patterns) => {
            let mut found = patterns.iter().filter_map(|pattern| pattern.0.find(path));
            let found = found.find(|found| found.start() == 0 && !found.is_empty());
            found.and_then(|found| cut(found.end()))
        }
        PathEdit::Prepend(prefix) => Some(Edited {
            path: format!("{prefix}{path}"),
            report: None,
        }),
        PathEdit::Replace(from, to) if from.0.is_match(path) => Some(Edited {
            path: replace_all(from, path, to)?,
            report: Some(("X-Replaced-Path", path)),
        }),
        PathEdit::Replace(..) => None,
    })
}

/// The stripped `prefix` as it was written, or as `path` has it if a header cannot hold that.
fn reportable<'p>(prefix: &'p str, path: &'p str) -> &'p str {
    if prefix.contains(char::is_control) {
        return &path[..escaped(prefix).len()];
    }
    prefix
}

/// Percent-encodes what does not belong in a path, so that a `?` in a tag cannot start a query.
fn escaped(path: &str) -> String {
    let mut escaped = String::with_capacity(path.len());
    for byte in path.bytes() {
        if byte.is_ascii_graphic() && !b"?#\"<>`".contains(&byte) {
            escaped.push(byte.into());
        } else {
            escaped += &format!("%{byte:02X}");
        }
    }
    escaped
}

impl Filter for PathEdit {
    fn on_forward(&self, context: &mut ForwardContext<'_>) -> Result<(), ProxyError> {
        let old = match context.request.path() {
            "/" if context.path_is_emptied => String::new(),
            path => path.to_owned(),
        };
        let Some(Edited { path: new, report }) = apply(self, &old)? else {
            return Ok(());
        };
        let path = format!("/{}", escaped(new.strip_prefix('/').unwrap_or(&new)));
        refuse_dot_segments(&path)?;
        context.request.set_path(&path);
        context.path_is_emptied = new.is_empty() && !matches!(self, Self::StripPrefix(_));
        if let Some((name, value)) = report {
            context.request.headers.append(name, value);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tagway_config::Pattern;
    use tagway_wire::{Headers, RequestHead};

    use super::*;

    fn edited(edits: &[PathEdit], target: &str) -> Option<String> {
        let mut request =
            RequestHead::new(http::Method::GET, target.as_bytes(), Headers::default()).unwrap();
        let mut context = ForwardContext {
            request: &mut request,
            path_is_emptied: false,
        };
        for edit in edits {
            edit.on_forward(&mut context).ok()?;
        }
        Some(request.with_query(request.path()))
    }

    #[test]
    fn the_result_is_always_a_path_without_dot_segments() {
        let strip = [PathEdit::StripPrefix(vec!["/api".into()])];
        assert_eq!(edited(&strip, "/api?q").unwrap(), "/?q");
        assert_eq!(edited(&strip, "/apix").unwrap(), "/x");
        assert_eq!(edited(&strip, "/api../secret"), None);
        let from = Pattern::try_from("^/f(.*)".to_owned()).unwrap();
        let replace = [PathEdit::Replace(from, "a b?/$1".into())];
        assert_eq!(edited(&replace, "/fx?q").unwrap(), "/a%20b%3F/x?q");
        assert_eq!(edited(&replace, "/f.."), None);
    }

    #[test]
    fn a_chain_of_replacements_cannot_grow_a_path_without_bound() {
        let from = Pattern::try_from("^(.*)$".to_owned()).unwrap();
        let double = PathEdit::Replace(from, "$1$1".into());
        assert_eq!(edited(&vec![double.clone(); 2], "/a").unwrap(), "/a/a/a/a");
        assert_eq!(edited(&vec![double; 64], "/a"), None);
    }
}
