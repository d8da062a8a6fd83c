//! [`FilterDefinition`]: every kind of filter, whether a `[filter.NAME]` table or a tag defines it.
//!
//! [`FilterSpec`] is exhaustive and so cannot grow. Each newer kind is a variant here, with its
//! settings in a file of its own.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::json;
use toml::{Table, Value};

use super::tables::{TABLE_TYPES, name_realm};
use super::{
    ChainFilter, CompressFilter, EncodedCharactersFilter, ForwardAuthFilter, GrpcWebFilter,
};
use super::{ErrorsFilter, FilterSpec};
use crate::text::unknown_name_error;
use crate::{ClientCertFilter, Colors, RequiredTls};

/// The values of `type` in a `[filter.NAME]` table, besides those in [`TABLE_TYPES`].
const TYPES: &[&str] = &["redirect", "rewrite", "mirror", "errors", "client_cert"];

/// A filter's type and options.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum FilterDefinition {
    /// One of the kinds that [`FilterSpec`] has.
    Spec(Box<FilterSpec>),
    Errors(ErrorsFilter),
    /// A name for several filters. Routes hold its members, and never the chain itself.
    Chain(ChainFilter),
    Compress(CompressFilter),
    ContentType,
    EncodedCharacters(EncodedCharactersFilter),
    ForwardAuth(Box<ForwardAuthFilter>),
    GrpcWeb(GrpcWebFilter),
    ClientCert(ClientCertFilter),
    /// The route option `tls-options=`.
    RequiredTls(RequiredTls),
}

impl FilterDefinition {
    /// The filter's `type` in the config file, or a similar word for a filter that only tags
    /// define.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Spec(spec) => spec.kind(),
            Self::Errors(_) => "errors",
            Self::Chain(_) => "chain",
            Self::Compress(_) => "compress",
            Self::ContentType => "content_type",
            Self::EncodedCharacters(_) => "encoded_characters",
            Self::ForwardAuth(_) => "forward_auth",
            Self::GrpcWeb(_) => "grpc_web",
            Self::ClientCert(_) => "client_cert",
            Self::RequiredTls(_) => "tls_options",
        }
    }

    /// The filter as a [`FilterSpec`], if it is one of those kinds.
    pub fn spec(&self) -> Option<&FilterSpec> {
        match self {
            Self::Spec(spec) => Some(spec),
            _ => None,
        }
    }

    pub(crate) fn is_guard(&self) -> bool {
        match self {
            Self::Spec(spec) => spec.is_guard(),
            Self::Compress(_) | Self::ContentType | Self::GrpcWeb(_) => false,
            Self::EncodedCharacters(_) | Self::ForwardAuth(_) => true,
            // Only its members can tell, so a chain that was not expanded keeps its route shut.
            Self::Chain(_) => true,
            Self::Errors(_) | Self::ClientCert(_) => false,
            Self::RequiredTls(required) => required.is_guard(),
        }
    }

    /// Whether the filter needs an HTTP request, and so cannot work on a TCP route.
    pub(crate) fn needs_request(&self) -> bool {
        self.spec().is_none_or(FilterSpec::needs_request)
    }

    /// Checks the constraints that the types do not express.
    pub(crate) fn validate(&self, colors: &Colors) -> Result<(), String> {
        match self {
            Self::Spec(spec) => spec.validate(colors),
            Self::Errors(errors) => errors.validate(),
            Self::ClientCert(filter) => filter.validate(),
            _ => Ok(()),
        }
    }

    /// Fills in the settings whose default is the filter's name.
    pub(crate) fn named(mut self, name: &str) -> Self {
        name_realm(&mut self, name);
        self
    }
}

impl From<FilterSpec> for FilterDefinition {
    fn from(spec: FilterSpec) -> Self {
        Self::Spec(Box::new(spec))
    }
}

/// Reads a `[filter.NAME]` table. Its `type` chooses the parser, so that an error is that parser's
/// own.
impl<'de> Deserialize<'de> for FilterDefinition {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let table = Table::deserialize(from)?;
        let options = || {
            let mut options = table.clone();
            options.remove("type");
            Value::Table(options)
        };
        let kind = table.get("type").and_then(Value::as_str);
        if let Some(table_type) = TABLE_TYPES.iter().find(|it| Some(it.name) == kind) {
            return (table_type.parse)(options()).map_err(D::Error::custom);
        }
        let parsed = match kind {
            Some("errors") => options().try_into().map(Self::Errors),
            Some("client_cert") => options().try_into().map(Self::ClientCert),
            Some(kind) if !TYPES.contains(&kind) => {
                let mut known = Vec::from_iter(TABLE_TYPES.iter().map(|it| it.name));
                known.extend(TYPES);
                return Err(D::Error::custom(unknown_name_error("type", kind, &known)));
            }
            _ => FilterSpec::deserialize(Value::Table(table.clone())).map(Self::from),
        };
        parsed.map_err(|error| D::Error::custom(error.message()))
    }
}

impl JsonSchema for FilterDefinition {
    fn schema_name() -> Cow<'static, str> {
        "FilterDefinition".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let newer = [
            table_schema::<ErrorsFilter>("errors", generator),
            table_schema::<ClientCertFilter>("client_cert", generator),
        ];
        let mut schema = FilterSpec::json_schema(generator);
        if let Some(kinds) = schema.get_mut("oneOf").and_then(|it| it.as_array_mut()) {
            kinds.retain(|kind| {
                TYPES
                    .iter()
                    .any(|it| kind["properties"]["type"]["const"] == *it)
            });
            kinds.extend(TABLE_TYPES.iter().map(|it| (it.schema)(it.name, generator)));
            kinds.extend(newer);
        }
        schema
    }
}

/// The schema of a table that has this `type`, and the options `T`.
pub(super) fn table_schema<T: JsonSchema>(
    kind: &str,
    generator: &mut SchemaGenerator,
) -> serde_json::Value {
    let mut schema = T::json_schema(generator).to_value();
    schema["properties"]["type"] = json!({ "type": "string", "const": kind });
    let mut required = vec![json!("type")];
    required.extend(schema["required"].as_array().into_iter().flatten().cloned());
    schema["required"] = required.into();
    schema
}

#[cfg(test)]
mod tests {
    use crate::{Config, Overrides};

    #[test]
    fn a_newer_kind_is_a_definition_and_no_spec() {
        let text = "[filter.zip]\ntype = 'compress'\n[filter.pages]\ntype = 'errors'\nstatus = 404\nservice = 'Pages'";
        let config = Config::parse("", text, &Overrides::default()).unwrap();
        assert_eq!(Vec::from_iter(config.filters.keys()), ["zip"]);
        let kinds = config.filter_definitions.values().map(|it| it.kind());
        assert_eq!(Vec::from_iter(kinds), ["errors", "compress"]);
    }

    #[test]
    fn a_bad_table_names_its_cause() {
        for (keys, cause) in [
            ("type = 'error'", "did you mean `errors`"),
            ("type = 'errors', service = 'a'", "status"),
            (
                "type = 'errors', service = 'a', status = []",
                "at least one",
            ),
            ("type = 'errors', service = 'a', status = 200", "300"),
            (
                "type = 'errors', service = 'a', status = '599-500'",
                "500-599",
            ),
            (
                "type = 'errors', service = 'a b', status = 404",
                "not a name",
            ),
            ("type = 'errors', servce = 'a'", "did you mean `service`"),
            (
                "type = 'errors', service = 'a', status = 404, path = 'x'",
                "start with /",
            ),
            (
                "type = 'errors', service = 'a', status = 404, path = '/{code}'",
                "{status}",
            ),
        ] {
            let text = format!("filter.a = {{ {keys} }}");
            let error = Config::parse("", &text, &Overrides::default()).unwrap_err();
            assert!(error.to_string().contains(cause), "{keys}: {error}");
        }
    }
}
