//! Traefik's middlewares that change the path or redirect.
//!
//! Each compiles to a [`PathEdit`] or a [`UrlRedirect`]. Those with fixed text use a built-in
//! regular expression.

use http::StatusCode;

use super::FieldReader;
use crate::filter::SizedPattern;
use crate::{FilterSpec, PathEdit, Pattern, UrlRedirect};

type Filters = Result<Vec<FilterSpec>, String>;

fn edit(edit: PathEdit) -> Filters {
    Ok(vec![FilterSpec::EditPath(edit)])
}

/// Escapes `text` so that a regular expression's replacement takes it literally.
pub fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

/// Compiles a built-in regular expression. Each is small, so only its middleware is charged to the
/// budget.
pub fn built_in_pattern(pattern: &str) -> Pattern {
    let compiled = SizedPattern::compile(pattern).pattern;
    compiled.expect("a valid pattern")
}

pub fn strip_prefix(fields: &mut FieldReader<'_>) -> Filters {
    let prefixes = Vec::from_iter(fields.list("prefixes").into_iter().map(String::from));
    edit(if fields.flag("forceslash")? {
        PathEdit::StripPrefix(prefixes)
    } else {
        PathEdit::StripPrefixToEmpty(prefixes)
    })
}

pub fn strip_pattern(fields: &mut FieldReader<'_>) -> Filters {
    edit(PathEdit::StripPattern(fields.patterns("regex")?))
}

pub fn add_prefix(fields: &mut FieldReader<'_>) -> Filters {
    edit(PathEdit::Prepend(fields.required("prefix")?.into()))
}

pub fn replace_path(fields: &mut FieldReader<'_>) -> Filters {
    let path = literal(fields.required("path")?);
    edit(PathEdit::Replace(built_in_pattern("^.*$"), path))
}

pub fn replace_pattern(fields: &mut FieldReader<'_>) -> Filters {
    let to = fields.text("replacement").unwrap_or_default();
    edit(PathEdit::Replace(fields.pattern("regex")?, to.into()))
}

pub fn redirect_scheme(fields: &mut FieldReader<'_>) -> Filters {
    let scheme = fields.required("scheme")?.to_ascii_lowercase();
    if scheme.parse::<http::uri::Scheme>().is_err() {
        return Err(fields.error("scheme", "must be a scheme, like https"));
    }
    let port = match (scheme.as_str(), fields.number::<u16>("port")?) {
        (_, None) | ("http", Some(80)) | ("https", Some(443)) => String::new(),
        (_, Some(port)) => format!(":{port}"),
    };
    let from = built_in_pattern(r"^https?://(\[[^/\]]*\]|[^/:]*)[^/]*(.*)$");
    let to = format!("{scheme}://${{1}}{port}${{2}}");
    redirect(fields, from, to, true)
}

pub fn redirect_pattern(fields: &mut FieldReader<'_>) -> Filters {
    let from = fields.pattern("regex")?;
    let to = fields.text("replacement").unwrap_or_default();
    redirect(fields, from, to.into(), false)
}

fn redirect(
    fields: &mut FieldReader<'_>,
    from: Pattern,
    to: String,
    public_origin: bool,
) -> Filters {
    let (code_for_get, code_for_others) = if fields.flag("permanent")? {
        (
            StatusCode::MOVED_PERMANENTLY,
            StatusCode::PERMANENT_REDIRECT,
        )
    } else {
        (StatusCode::FOUND, StatusCode::TEMPORARY_REDIRECT)
    };
    Ok(vec![FilterSpec::RedirectUrl(UrlRedirect {
        from,
        to,
        code_for_get,
        code_for_others,
        public_origin,
    })])
}
