//! Traefik's middlewares that change the path or redirect.
//!
//! Each compiles to a [`PathEdit`] or a [`UrlRedirect`]. Those with fixed text use a built-in
//! regular expression.

use super::FieldReader;
use crate::filter::SizedPattern;
use crate::filter::encoded_characters::AMBIGUOUS;
use crate::{
    EncodedCharactersFilter, FilterDefinition, FilterSpec, PathEdit, Pattern, UrlRedirect,
};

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
    // Traefik adds the prefix to the decoded path, so a percent sign starts no escape.
    let prefix = fields.required("prefix")?.replace('%', "%25");
    edit(PathEdit::Prepend(prefix))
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
    let scheme = fields.required("scheme")?;
    let redirect =
        UrlRedirect::for_scheme(scheme, fields.number("port")?, fields.flag("permanent")?)
            .ok_or_else(|| fields.error("scheme", "must be a scheme, like https"))?;
    Ok(vec![FilterSpec::RedirectUrl(redirect)])
}

pub fn redirect_pattern(fields: &mut FieldReader<'_>) -> Filters {
    let from = fields.pattern("regex")?;
    let to = fields.text("replacement").unwrap_or_default();
    let redirect = UrlRedirect::replacing(from, to.into(), fields.flag("permanent")?);
    Ok(vec![FilterSpec::RedirectUrl(redirect)])
}

pub fn encoded_characters(fields: &mut FieldReader<'_>) -> Result<Vec<FilterDefinition>, String> {
    let mut allow = Vec::new();
    for (character, name) in AMBIGUOUS {
        let is_allowed = fields.flag(&format!("allowencoded{name}"))?;
        allow.extend(is_allowed.then_some(character));
    }
    let filter = FilterDefinition::EncodedCharacters(EncodedCharactersFilter { allow });
    Ok(Vec::from_iter(fields.flag_or("", true)?.then_some(filter)))
}
