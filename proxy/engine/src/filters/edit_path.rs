//! Cuts, prepends and replaces parts of the path, and tells the instance what was there.

use tagway_config::PathEdit;

use super::rewrite::refuse_dot_segments;
use super::{Filter, ForwardContext};
use crate::reply::ProxyError;

/// The new path, and the header that reports the change.
fn apply<'p>(edit: &PathEdit, path: &'p str) -> Option<(String, Option<(&'static str, &'p str)>)> {
    let cut = |length| {
        let (prefix, rest) = path.split_at_checked(length)?;
        Some((rest.to_owned(), Some(("X-Forwarded-Prefix", prefix))))
    };
    match edit {
        PathEdit::StripPrefix(prefixes) | PathEdit::StripPrefixToEmpty(prefixes) => {
            let mut prefixes = prefixes.iter().map(|prefix| escaped(prefix));
            cut(prefixes.find(|prefix| path.starts_with(prefix))?.len())
        }
        PathEdit::StripPattern(patterns) => {
            let mut found = patterns.iter().filter_map(|pattern| pattern.0.find(path));
            cut(found
                .find(|found| found.start() == 0 && !found.is_empty())?
                .end())
        }
        PathEdit::Prepend(prefix) => Some((format!("{prefix}{path}"), None)),
        PathEdit::Replace(from, to) => from.0.is_match(path).then(|| {
            (
                from.0.replace_all(path, to).into_owned(),
                Some(("X-Replaced-Path", path)),
            )
        }),
    }
}

/// A tag's text stays in the path: its `?` starts no query.
fn escaped(path: &str) -> String {
    let mut escaped = String::with_capacity(path.len());
    for byte in path.bytes() {
        match byte.is_ascii_graphic() && !b"?#\"<>`".contains(&byte) {
            true => escaped.push(byte.into()),
            false => escaped += &format!("%{byte:02X}"),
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
        let Some((new, report)) = apply(self, &old) else {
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
}
