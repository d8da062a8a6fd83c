//! Traefik's middlewares that work on a message's content: `compress`, `contenttype` and `grpcweb`.

use super::FieldReader;
use crate::filter::compress::media_type;
use crate::{CompressFilter, FilterDefinition, GrpcWebFilter};

type Filters = Result<Vec<FilterDefinition>, String>;

const DEFAULT_MIN_SIZE: u64 = 1024;
/// The order that Traefik 3.7 has in effect. It lists gzip first, but answers with zstd if the
/// client accepts both.
const DEFAULT_ENCODINGS: [&str; 3] = ["zstd", "gzip", "br"];

fn media_types(fields: &mut FieldReader<'_>, field: &str) -> Result<Vec<String>, String> {
    let types: Option<_> = fields.list(field).into_iter().map(media_type).collect();
    types.ok_or_else(|| fields.error(field, "must list media types, like text/html"))
}

pub fn compress(fields: &mut FieldReader<'_>) -> Filters {
    let mut types = media_types(fields, "includedcontenttypes")?;
    let exclude_types = media_types(fields, "excludedcontenttypes")?;
    if types.is_empty() {
        types.push("*/*".into());
    } else if !exclude_types.is_empty() {
        let cause = "cannot be combined with `excludedcontenttypes`";
        return Err(fields.error("includedcontenttypes", cause));
    }
    let mut encodings = fields.list("encodings");
    if encodings.is_empty() {
        encodings.extend(DEFAULT_ENCODINGS);
    }
    let min_size = fields.number::<i64>("minresponsebodybytes")?;
    let min_size = min_size.filter(|bytes| *bytes > 0).map(i64::unsigned_abs);
    let settings = CompressFilter {
        encodings: encodings.into_iter().map(String::from).collect(),
        default_encoding: fields.text("defaultencoding").map(String::from),
        min_size: min_size.unwrap_or(DEFAULT_MIN_SIZE),
        types,
        exclude_types,
        decides_by_request: true,
    };
    let mut settings = settings
        .with_checked_encodings()
        .map_err(|cause| fields.error("", &format!("is invalid: {cause}")))?;
    // Traefik never sends gzip to a client that did not name it, so such clients may not read it.
    settings
        .default_encoding
        .take_if(|name| name.as_str() == "gzip");
    if !fields.flag_or("", true)? {
        return Ok(Vec::new());
    }
    fields.note_difference(
        "event streams, ranges and no-transform responses are not compressed, and a strong ETag becomes weak",
    );
    Ok(vec![FilterDefinition::Compress(settings)])
}

pub fn content_type(fields: &mut FieldReader<'_>) -> Filters {
    let is_on = fields.flag_or("", true)?;
    let detects = fields.flag_or("autodetect", true)?;
    let filter = (is_on && detects).then_some(FilterDefinition::ContentType);
    Ok(Vec::from_iter(filter))
}

pub fn grpc_web(fields: &mut FieldReader<'_>) -> Filters {
    let origins = fields.list("alloworigins").into_iter().map(String::from);
    let origins = origins.collect();
    let filter = FilterDefinition::GrpcWeb(GrpcWebFilter { origins });
    Ok(Vec::from_iter(fields.flag_or("", true)?.then_some(filter)))
}
