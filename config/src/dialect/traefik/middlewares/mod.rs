//! Traefik's middlewares, as tagway's filters.

use std::collections::BTreeMap;

use crate::FilterSpec;

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Middleware {
    pub filters: Vec<FilterSpec>,
    pub unsupported: Vec<String>,
    pub differences: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Fault {
    pub cause: String,
    pub may_guard: bool,
}

pub(super) fn compile(_: &BTreeMap<String, String>) -> Result<Middleware, Fault> {
    Err(Fault {
        cause: "this kind of middleware is not supported".into(),
        may_guard: true,
    })
}

pub(super) fn sticky(_: &str, _: &BTreeMap<String, String>) -> Result<FilterSpec, String> {
    Err("sticky cookies are not supported".into())
}
