//! Generates the config file's JSON Schema.
//!
//! Tables derive their schemas, and their doc comments become the descriptions. Values that have
//! their own parsers, and the `[[route]]` and `[[token]]` tables, are described by hand here.

use std::borrow::Cow;
use std::time::Duration;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

use super::ConfigFile;
use super::values::{DurationValue, List};
use crate::route::OPTIONS;
use crate::{
    AccessLogFormat, AcmeChallenge, Address, CertificateFile, ClientAuth, ClientPolicy, Colors,
    HeaderEdits, Htpasswd, KeyFile, Listener, LogFormat, Networks, Pattern, Percent, Secret,
    Switch, TlsVersion,
};

/// Returns the config file's JSON Schema. It is in draft 7, which editors' TOML plugins read.
pub fn json_schema() -> Value {
    let generator = SchemaSettings::draft07()
        .with(|settings| settings.inline_subschemas = true)
        .with_transform(RecursiveTransform(default_as_written))
        .into_generator();
    let mut schema = generator.into_root_schema_for::<ConfigFile>().to_value();
    if let Some(keys) = schema["properties"].as_object_mut() {
        add_dashed_spellings(keys);
    }
    schema
}

/// Rewrites a default as a user would write it: TOML has no null, and a duration is text.
fn default_as_written(schema: &mut Schema) {
    let Some(default) = schema.remove("default").filter(|value| !value.is_null()) else {
        return;
    };
    let written = match serde_json::from_value::<Duration>(default.clone()) {
        Ok(duration) => humantime::format_duration(duration).to_string().into(),
        Err(_) => default,
    };
    schema.insert("default".into(), written);
}

/// Adds each key's dashed alias. schemars does not see serde's aliases, so this tries each spelling
/// on the parser.
fn add_dashed_spellings(keys: &mut Map<String, Value>) {
    for (key, schema) in keys.clone() {
        let dashed = key.replace('_', "-");
        let refusal = toml::from_str::<ConfigFile>(&format!("{dashed} = []")).err();
        if !refusal.is_some_and(|error| error.message().starts_with("unknown field")) {
            keys.insert(dashed, schema);
        }
    }
}

macro_rules! written_as {
    ($($name:ident),+ => $schema:tt) => {$(
        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )+};
}

/// A marker type that gives a number of bytes its schema.
pub(crate) enum Size {}

written_as!(Address, CertificateFile, Htpasswd, KeyFile, Listener, Pattern => { "type": "string" });
written_as!(Colors, Networks => { "type": "array", "items": { "type": "string" } });
written_as!(AccessLogFormat => { "enum": ["json", "combined"] });
written_as!(AcmeChallenge => { "enum": ["http-01", "tls-alpn-01", "dns-01"] });
written_as!(LogFormat => { "enum": ["text", "json"] });
written_as!(ClientAuth => { "enum": ["required", "optional"] });
written_as!(ClientPolicy => { "enum": ["none", "request", "require_any", "optional", "required"] });
written_as!(TlsVersion => { "enum": ["1.2", "1.3"] });
written_as!(HeaderEdits => { "type": "object", "additionalProperties": { "type": "string" } });
written_as!(Percent => { "type": "number", "minimum": 0, "maximum": 100 });
written_as!(Secret => { "type": "string", "minLength": 1, "writeOnly": true });
written_as!(Size => { "type": ["integer", "string"], "minimum": 1, "examples": ["64KiB"] });
written_as!(DurationValue => { "type": "string", "examples": ["500ms", "30s", "2m"] });
written_as!(Switch => { "type": ["boolean", "string"] });

impl<T: JsonSchema> JsonSchema for List<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("List_of_{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["string", "array"], "items": generator.subschema_for::<T>() })
    }
}

/// The description of each route option. The array's length makes a new option fail to compile
/// until it is described.
const ROUTE_OPTIONS: [(&str, &str); OPTIONS.len()] = [
    ("strip", "A prefix to cut from the path."),
    ("prepend", "A prefix to add to the path, after `strip`."),
    ("pool", "The pool or role that gets all requests."),
    ("dc", "The only datacenter to use."),
    ("listener", "The only listeners to serve on."),
    ("host", "The `Host` that the instance sees."),
    (
        "proto",
        "The instance's protocol: http, https, h2c, grpc, grpcs or tcp.",
    ),
    ("tls-verify", "`false` accepts any instance's certificate."),
    (
        "proxy-protocol",
        "The PROXY header to send to a TCP instance: v1 or v2.",
    ),
    ("end-tls", "Whether tagway ends TLS on a TCP route."),
    (
        "connect",
        "Whether to reach instances through Consul Connect.",
    ),
    ("tls-options", "The TLS options that clients must meet."),
    ("cert-resolver", "The resolver that orders the certificate."),
    ("timeout", "How long to wait for data from the instance."),
    ("if-header", "NAME or NAME:VALUE of a required header."),
    ("if-cookie", "NAME or NAME:VALUE of a required cookie."),
    ("if-method", "The only methods that match."),
    ("allow", "The only networks to let in."),
    ("deny", "Networks to keep out."),
    ("redirect", "CODE,URL, which may use $host and $path."),
    ("respond", "A status code to respond with."),
    ("use", "The filters to attach."),
];

pub(super) fn tokens(generator: &mut SchemaGenerator) -> Schema {
    let mut secret = generator.subschema_for::<Secret>().to_value();
    secret["description"] = "What a client sends as its bearer token.".into();
    let keys = json!({
        "name": { "description": "The name that the audit trail shows.", "type": "string" },
        "secret": secret,
        "secret_file": { "description": "A file that holds the secret.", "type": "string" },
        "can": { "description": "Whether the token may write too.", "enum": ["read", "write"] },
        "services": {
            "description": "The only services that the token is for.",
            "type": ["string", "array"],
            "items": { "type": "string" },
            "minItems": 1,
        },
    });
    json_schema!({
        "type": "array",
        "items": {
            "type": "object",
            "properties": keys,
            "required": ["name", "can"],
            "additionalProperties": false,
        },
    })
}

pub(super) fn routes(_: &mut SchemaGenerator) -> Schema {
    let mut keys = json!({
        "match": { "description": "HOST/PATH, as in a route tag.", "type": "string" },
        "service": { "description": "The service that gets the requests.", "type": "string" },
        "dashboard": { "description": "Serve the dashboard. The route needs a guard.", "type": "boolean" },
        "services": {
            "description": "Several services, each with its weight.",
            "type": "object",
            "additionalProperties": { "type": "number", "minimum": 0 },
        },
    });
    for (name, description) in ROUTE_OPTIONS {
        let types: &[&str] = match name {
            "tls-verify" | "end-tls" | "connect" => &["boolean", "string"],
            _ => &["string", "integer", "array"],
        };
        keys[name] = json!({ "description": description, "type": types });
        keys[name.replace('-', "_")] = keys[name].clone();
    }
    json_schema!({
        "type": "array",
        "items": {
            "type": "object",
            "properties": keys,
            "required": ["match"],
            "additionalProperties": false,
        },
    })
}
