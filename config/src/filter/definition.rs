//! [`FilterDefinition`]: every kind of filter, whether a `[filter.NAME]` table or a tag defines it.
//!
//! [`FilterSpec`] is exhaustive and so cannot grow. Each newer kind is a variant here, with its
//! settings in a file of its own.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::json;
use toml::{Table, Value};

use super::{ErrorsFilter, FilterSpec};
use crate::Colors;
use crate::text::unknown_name_error;

/// The values of `type` in a `[filter.NAME]` table.
const TYPES: [&str; 13] = [
    "allow",
    "deny",
    "basic_auth",
    "forward_auth",
    "rate_limit",
    "headers",
    "cors",
    "redirect",
    "rewrite",
    "compress",
    "sticky",
    "mirror",
    "errors",
];

/// A filter's type and options.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum FilterDefinition {
    /// One of the kinds that [`FilterSpec`] has.
    Spec(Box<FilterSpec>),
    Errors(ErrorsFilter),
}

impl FilterDefinition {
    /// The filter's `type` in the config file, or a similar word for a filter that only tags
    /// define.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Spec(spec) => spec.kind(),
            Self::Errors(_) => "errors",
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
            Self::Errors(_) => false,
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
        }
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
        let parsed = match table.get("type").and_then(Value::as_str) {
            Some("errors") => options().try_into().map(Self::Errors),
            Some(kind) if !TYPES.contains(&kind) => {
                return Err(D::Error::custom(unknown_name_error("type", kind, &TYPES)));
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
        let newer = [table_schema::<ErrorsFilter>("errors", generator)];
        let mut schema = FilterSpec::json_schema(generator);
        if let Some(kinds) = schema.get_mut("oneOf").and_then(|it| it.as_array_mut()) {
            kinds.extend(newer);
        }
        schema
    }
}

/// The schema of a table that has this `type`, and the options `T`.
fn table_schema<T: JsonSchema>(kind: &str, generator: &mut SchemaGenerator) -> serde_json::Value {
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
