//! Compiles Traefik's middlewares to tagway's filters.
//!
//! Tables map each middleware type to its parser. They differ in how they fail:
//! an unknown field in a guard is an error, and in any other middleware it is only reported.

mod auth;
mod client_cert;
mod content;
mod cookie;
mod errors;
mod fields;
mod headers;
mod limits;
#[cfg(test)]
mod tests;
mod urls;

use std::collections::{BTreeMap, BTreeSet};

pub(super) use cookie::sticky;
use fields::FieldReader;

use crate::dialect::budget::{Key, PatternCompiler};
use crate::text::closest;
use crate::{FilterDefinition, FilterSpec, TagBudget, UsersFile};

/// One compiled middleware, with the notes made on it.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Middleware {
    /// The filters, in the order in which they run.
    pub filters: Vec<FilterDefinition>,
    pub unsupported: Vec<String>,
    pub differences: Vec<String>,
}

/// Why a middleware could not be compiled.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct MiddlewareError {
    pub cause: String,
    /// Whether the middleware may have been a guard, in which case its routes must stay shut.
    pub may_guard: bool,
}

/// The inputs that compiling a middleware needs beside its tags.
pub(super) struct MiddlewareContext<'a> {
    pub budget: &'a TagBudget,
    /// Identifies the middleware within its service.
    pub identity: Key,
    pub patterns: PatternCompiler<'a>,
    /// The file that `basicauth.usersfile` names.
    pub users_file: Option<&'a UsersFile>,
}

impl<'a> MiddlewareContext<'a> {
    pub fn new(budget: &'a TagBudget, identity: Key, users_file: Option<&'a UsersFile>) -> Self {
        Self {
            budget,
            identity,
            patterns: budget.patterns_of(identity),
            users_file,
        }
    }
}

/// Compiles the fields of one type of middleware to filters.
type Parser = fn(&mut FieldReader<'_>) -> Result<Vec<FilterDefinition>, String>;

const GUARDS: [(&str, Parser); 7] = [
    ("basicauth", |fields| definitions(auth::basic(fields))),
    ("forwardauth", auth::forward),
    ("encodedcharacters", urls::encoded_characters),
    ("ipallowlist", |fields| {
        definitions(limits::allow_list(fields))
    }),
    ("ipwhitelist", |fields| {
        definitions(limits::allow_list(fields))
    }),
    ("ratelimit", |fields| definitions(limits::rate(fields))),
    ("inflightreq", |fields| {
        definitions(limits::in_flight(fields))
    }),
];

const OTHERS: [(&str, Parser); 16] = [
    ("stripprefix", |fields| {
        definitions(urls::strip_prefix(fields))
    }),
    ("stripprefixregex", |fields| {
        definitions(urls::strip_pattern(fields))
    }),
    ("addprefix", |fields| definitions(urls::add_prefix(fields))),
    ("replacepath", |fields| {
        definitions(urls::replace_path(fields))
    }),
    ("replacepathregex", |fields| {
        definitions(urls::replace_pattern(fields))
    }),
    ("redirectscheme", |fields| {
        definitions(urls::redirect_scheme(fields))
    }),
    ("redirectregex", |fields| {
        definitions(urls::redirect_pattern(fields))
    }),
    ("headers", |fields| definitions(headers::read(fields))),
    ("buffering", |fields| definitions(limits::buffering(fields))),
    ("compress", content::compress),
    ("retry", |fields| {
        fields.replaced_by("tagway's own retries, which need no setting")
    }),
    ("circuitbreaker", |fields| {
        fields.replaced_by("tagway's ejection of failing instances")
    }),
    ("errors", errors::read),
    ("contenttype", content::content_type),
    ("grpcweb", content::grpc_web),
    ("passtlsclientcert", client_cert::read),
];

/// Compiles one middleware. The keys of `tags` are the part after `traefik.http.middlewares.NAME.`,
/// in lower case.
pub(super) fn compile(
    tags: &BTreeMap<String, String>,
    context: &MiddlewareContext<'_>,
) -> Result<Middleware, MiddlewareError> {
    let kinds: BTreeSet<&str> = tags
        .keys()
        .filter_map(|key| key.split('.').next())
        .collect();
    let is_harmless = |kind: &&str| OTHERS.iter().any(|(known, _)| known == kind);
    let is_guard = !kinds.iter().all(is_harmless);
    let error = |cause| MiddlewareError {
        cause,
        may_guard: is_guard || tags.keys().any(|key| headers::guards(key)),
    };
    let kinds = Vec::from_iter(kinds);
    let [kind] = kinds[..] else {
        let kinds = kinds.join(", ");
        return Err(error(format!("a middleware has one type, not [{kinds}]")));
    };
    if kind == "plugin" {
        let name = tags.keys().find_map(|key| key.split('.').nth(1));
        let name = name.unwrap_or_default();
        return Err(error(format!("tagway cannot run the plugin {name:?}")));
    }
    let mut parsers = GUARDS.iter().chain(&OTHERS);
    let (_, read) = parsers
        .find(|(known, _)| *known == kind)
        .ok_or_else(|| error(not_supported(kind)))?;
    let mut fields = FieldReader::of(kind, tags, context);
    let filters = read(&mut fields).map_err(error)?;
    for key in fields.take_rest() {
        let message = format!("{key} is not supported");
        if is_guard {
            return Err(error(message));
        }
        fields.unsupported.push(message);
    }
    Ok(Middleware {
        filters,
        unsupported: fields.unsupported,
        differences: fields.differences,
    })
}

fn definitions(specs: Result<Vec<FilterSpec>, String>) -> Result<Vec<FilterDefinition>, String> {
    Ok(specs?.into_iter().map(FilterDefinition::from).collect())
}

fn not_supported(kind: &str) -> String {
    let known = Vec::from_iter(GUARDS.iter().chain(&OTHERS).map(|(name, _)| *name));
    let hint = match (kind, closest(kind, &known)) {
        ("digestauth", _) => ": use `basicauth` over HTTPS".into(),
        (_, Some(meant)) => format!(": did you mean `{meant}`?"),
        (_, None) => String::new(),
    };
    format!("the middleware type {kind:?} is not supported{hint}")
}
