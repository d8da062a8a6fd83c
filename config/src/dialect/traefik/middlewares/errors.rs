//! Reads Traefik's `errors` middleware.

use super::FieldReader;
use crate::dialect::traefik::labels::Reference;
use crate::filter::errors::{default_timeout, final_status, status_range};
use crate::{ErrorsFilter, FilterDefinition};

pub fn read(fields: &mut FieldReader<'_>) -> Result<Vec<FilterDefinition>, String> {
    let (service, traefik_service) = match Reference::parse(fields.required("service")?) {
        // `chains.rs` looks up which service in the catalog has this name in Traefik.
        Reference::Catalog(name) => (name.clone(), Some(name)),
        Reference::File(name) => (name.clone(), Some(format!("{name}@file"))),
        _ => return fields.skip_unsupported("its service is neither in the catalog nor @file"),
    };
    let status: Option<Vec<_>> = fields
        .list("status")
        .into_iter()
        .map(status_range)
        .collect();
    let status =
        status.ok_or_else(|| fields.error("status", "must list statuses, like 404,500-599"))?;
    let rewrite = |(range, code): (&str, &str)| {
        Some((status_range(range)?, final_status(code.parse().ok()?)?))
    };
    let rewrites = fields.table("statusrewrites").into_iter().map(rewrite);
    let rewrites: Option<Vec<_>> = rewrites.collect();
    let status_rewrites = rewrites
        .ok_or_else(|| fields.error("statusrewrites", "must map statuses, like 502-504=500"))?;
    let query = fields.text("query").unwrap_or_default();
    fields.note_difference("if the page cannot be had, the client gets the original response");
    Ok(vec![FilterDefinition::Errors(ErrorsFilter {
        status,
        service,
        path: format!("/{}", query.strip_prefix('/').unwrap_or(query)),
        status_rewrites,
        timeout: default_timeout(),
        traefik_service,
    })])
}
