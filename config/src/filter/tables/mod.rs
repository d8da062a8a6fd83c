//! The `[filter.NAME]` tables that compile to the same filters as Traefik's middlewares do.
//!
//! A table that uses only the keys of its [`FilterSpec`] variant compiles to that variant, so that
//! `Config::filters` holds what it always has.
//!
//! [`FilterSpec`]: super::FilterSpec

mod auth;
mod headers;
mod limits;
mod urls;

use http::{HeaderName, StatusCode};
use schemars::{JsonSchema, SchemaGenerator};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use toml::Value;

pub(super) use auth::name_realm;

use super::definition::table_schema;
use super::errors::final_status;
use super::{
    ChainFilter, CompressFilter, EncodedCharactersFilter, FilterDefinition, GrpcWebFilter,
    header_name,
};

/// The keys of one type of table, less `type`.
pub(super) trait FilterTable: DeserializeOwned + JsonSchema {
    fn compile(self) -> Result<FilterDefinition, String>;
}

/// One value of `type`, with its parser and its schema.
pub(super) struct TableType {
    pub name: &'static str,
    pub parse: fn(Value) -> Result<FilterDefinition, String>,
    pub schema: fn(&str, &mut SchemaGenerator) -> serde_json::Value,
}

pub(super) const TABLE_TYPES: &[TableType] = &[
    table::<limits::Allow>("allow"),
    table::<limits::Deny>("deny"),
    table::<limits::AllowHosts>("allow_hosts"),
    table::<limits::RateLimit>("rate_limit"),
    table::<limits::InFlightLimit>("in_flight_limit"),
    table::<limits::BodyLimit>("body_limit"),
    table::<auth::BasicAuth>("basic_auth"),
    table::<auth::ForwardAuth>("forward_auth"),
    table::<urls::StripPrefix>("strip_prefix"),
    table::<urls::AddPrefix>("add_prefix"),
    table::<urls::ReplacePath>("replace_path"),
    table::<urls::RedirectScheme>("redirect_scheme"),
    table::<urls::RedirectUrl>("redirect_url"),
    table::<headers::Headers>("headers"),
    table::<headers::Cors>("cors"),
    table::<headers::Sticky>("sticky"),
    table::<headers::ContentType>("content_type"),
    table::<ChainFilter>("chain"),
    table::<CompressFilter>("compress"),
    table::<EncodedCharactersFilter>("encoded_characters"),
    table::<GrpcWebFilter>("grpc_web"),
];

const fn table<T: FilterTable>(name: &'static str) -> TableType {
    TableType {
        name,
        parse: parse::<T>,
        schema: table_schema::<T>,
    }
}

fn parse<T: FilterTable>(keys: Value) -> Result<FilterDefinition, String> {
    let table = T::deserialize(keys).map_err(|error| error.message().to_owned())?;
    table.compile()
}

/// Reads a list of texts, which may be written as its only item. Each text is trimmed.
pub(super) fn texts<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let list = crate::file::values::List::<String>::deserialize(from)?;
    Ok(list.0.iter().map(|text| text.trim().to_owned()).collect())
}

fn header_list(names: &[String]) -> Result<Vec<HeaderName>, String> {
    names.iter().map(|name| header_name(name)).collect()
}

fn status<'de, D: Deserializer<'de>>(from: D) -> Result<Option<StatusCode>, D::Error> {
    let status = final_status(u16::deserialize(from)?);
    status
        .map(Some)
        .ok_or_else(|| D::Error::custom("the status must be from 200 to 599"))
}

fn yes() -> bool {
    true
}
