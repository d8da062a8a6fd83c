//! Traefik's middlewares, as tagway's filters.

mod auth;
mod cookie;
mod fields;
mod headers;
mod limits;
#[cfg(test)]
mod tests;
mod urls;

use std::collections::{BTreeMap, BTreeSet};

pub(super) use cookie::sticky;
use fields::Fields;

use crate::dialect::budget::{Key, PatternCompiler};
use crate::words::closest;
use crate::{FilterSpec, TagBudget, UsersFile};

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Middleware {
    /// In the order in which they run.
    pub filters: Vec<FilterSpec>,
    pub unsupported: Vec<String>,
    pub differences: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Fault {
    pub cause: String,
    /// Whether it might have kept someone out, so that its route must stay shut.
    pub may_guard: bool,
}

/// What a middleware needs beside its tags.
pub(super) struct Supplies<'a> {
    pub budget: &'a TagBudget,
    /// Tells the middleware from the service's others.
    pub identity: Key,
    pub patterns: PatternCompiler<'a>,
    /// The file that `basicauth.usersfile` names.
    pub users_file: Option<&'a UsersFile>,
}

impl<'a> Supplies<'a> {
    pub fn new(budget: &'a TagBudget, identity: Key, users_file: Option<&'a UsersFile>) -> Self {
        Self {
            budget,
            identity,
            patterns: budget.patterns_of(identity),
            users_file,
        }
    }
}

type Reader = fn(&mut Fields<'_>) -> Result<Vec<FilterSpec>, String>;

const GUARDS: [(&str, Reader); 6] = [
    ("basicauth", auth::basic),
    ("forwardauth", auth::forward),
    ("ipallowlist", limits::allow_list),
    ("ipwhitelist", limits::allow_list),
    ("ratelimit", limits::rate),
    ("inflightreq", limits::in_flight),
];

const OTHERS: [(&str, Reader); 16] = [
    ("stripprefix", urls::strip_prefix),
    ("stripprefixregex", urls::strip_pattern),
    ("addprefix", urls::add_prefix),
    ("replacepath", urls::replace_path),
    ("replacepathregex", urls::replace_pattern),
    ("redirectscheme", urls::redirect_scheme),
    ("redirectregex", urls::redirect_pattern),
    ("headers", headers::read),
    ("buffering", limits::buffering),
    ("compress", compress),
    ("retry", |fields| {
        fields.replaced_by("tagway's own retries, which need no setting")
    }),
    ("circuitbreaker", |fields| {
        fields.replaced_by("tagway's ejection of failing instances")
    }),
    ("errors", |fields| {
        fields.left_out("clients get the instance's own error pages")
    }),
    ("contenttype", |fields| {
        fields.left_out("a missing Content-Type is not guessed")
    }),
    ("grpcweb", |fields| {
        fields.left_out("gRPC-Web calls are forwarded as they come")
    }),
    ("passtlsclientcert", |fields| {
        fields.left_out("the instance gets the certificate's hash in X-Forwarded-Client-Cert")
    }),
];

/// The keys are what follows `traefik.http.middlewares.NAME.`, in lower case.
pub(super) fn compile(
    tags: &BTreeMap<String, String>,
    supplies: &Supplies<'_>,
) -> Result<Middleware, Fault> {
    let kinds: BTreeSet<&str> = tags
        .keys()
        .filter_map(|key| key.split('.').next())
        .collect();
    let is_harmless = |kind: &&str| OTHERS.iter().any(|(known, _)| known == kind);
    let is_guard = !kinds.iter().all(is_harmless);
    let fault = |cause| Fault {
        cause,
        may_guard: is_guard || tags.keys().any(|key| headers::guards(key)),
    };
    let kinds = Vec::from_iter(kinds);
    let [kind] = kinds[..] else {
        let kinds = kinds.join(", ");
        return Err(fault(format!("a middleware has one type, not [{kinds}]")));
    };
    let mut readers = GUARDS.iter().chain(&OTHERS);
    let (_, read) = readers
        .find(|(known, _)| *known == kind)
        .ok_or_else(|| fault(not_supported(kind)))?;
    let mut fields = Fields::of(kind, tags, supplies);
    let filters = read(&mut fields).map_err(fault)?;
    for key in fields.take_rest() {
        match is_guard {
            true => return Err(fault(format!("{key} is not supported"))),
            false => fields.unsupported.push(format!("{key} is not supported")),
        }
    }
    Ok(Middleware {
        filters,
        unsupported: fields.unsupported,
        differences: fields.differences,
    })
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

fn compress(fields: &mut Fields<'_>) -> Result<Vec<FilterSpec>, String> {
    if fields.flag_or("", true)? {
        fields.differs("small responses are compressed too, in the client's first encoding");
        return Ok(vec![FilterSpec::Compress {}]);
    }
    Ok(Vec::new())
}
