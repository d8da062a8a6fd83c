//! Traefik's `headers` middleware.
//!
//! This one middleware covers CORS, custom headers, allowed hosts, the redirect to HTTPS and
//! security headers, so it compiles to several filters.

use http::StatusCode;
use http::header::{self, HeaderName, HeaderValue};

use super::FieldReader;
use super::urls::{built_in_pattern, literal};
use crate::filter::header_name;
use crate::{CorsLists, FilterSpec, HeaderEdits, UrlRedirect};

/// A security header that a flag turns on, and that another field can give a custom value.
struct SecurityFlag {
    header: &'static str,
    flag: &'static str,
    default_value: &'static str,
    custom_field: &'static str,
}

const SECURITY_FLAGS: [SecurityFlag; 2] = [
    SecurityFlag {
        header: "x-frame-options",
        flag: "framedeny",
        default_value: "DENY",
        custom_field: "customframeoptionsvalue",
    },
    SecurityFlag {
        header: "x-xss-protection",
        flag: "browserxssfilter",
        default_value: "1; mode=block",
        custom_field: "custombrowserxssvalue",
    },
];
/// Each field whose value goes into a security header as it is, with that header.
const SECURITY_VALUES: [(&str, &str); 5] = [
    ("contentsecuritypolicy", "content-security-policy"),
    (
        "contentsecuritypolicyreportonly",
        "content-security-policy-report-only",
    ),
    ("referrerpolicy", "referrer-policy"),
    ("permissionspolicy", "permissions-policy"),
    ("featurepolicy", "feature-policy"),
];

/// Whether this key makes the middleware a guard.
pub fn guards(key: &str) -> bool {
    key.starts_with("headers.allowedhosts")
}

/// Reads the middleware. The order of the filters matters: a preflight gets no other header, and a
/// custom header overrides a security header.
pub fn read(fields: &mut FieldReader<'_>) -> Result<Vec<FilterSpec>, String> {
    let mut filters = Vec::from_iter(cors(fields)?);
    let request = custom(fields, "customrequestheaders")?;
    filters.extend(edits(request, custom(fields, "customresponseheaders")?));

    let in_production = !fields.flag("isdevelopment")?;
    let checks = [allowed_hosts(fields)?, to_https(fields)?];
    if in_production {
        filters.extend(checks.into_iter().flatten());
    }

    let mut always = security(fields)?;
    let mut over_https = HeaderEdits::default();
    let is_forced = fields.flag("forcestsheader")?;
    let policy = transport_policy(fields)?;
    let pins = value(fields, "publickey")?;
    if in_production {
        let edits = if is_forced {
            &mut always
        } else {
            &mut over_https
        };
        set(edits, "strict-transport-security", policy);
        set(&mut over_https, "public-key-pins", pins);
    }
    filters.extend(edits(HeaderEdits::default(), always));
    filters.extend((!over_https.0.is_empty()).then_some(FilterSpec::HttpsHeaders(over_https)));

    for (name, value) in fields.table("sslproxyheaders") {
        if name != "x-forwarded-proto" || !value.eq_ignore_ascii_case("https") {
            let why = "only X-Forwarded-Proto from a trusted proxy tells of HTTPS";
            fields.ignore(&format!("sslproxyheaders.{name}"), why);
        }
    }
    Ok(filters)
}

fn edits(request: HeaderEdits, response: HeaderEdits) -> Option<FilterSpec> {
    let is_empty = request.0.is_empty() && response.0.is_empty();
    (!is_empty).then_some(FilterSpec::Headers { request, response })
}

fn set(edits: &mut HeaderEdits, name: &'static str, value: Option<HeaderValue>) {
    edits
        .0
        .extend(value.map(|value| (HeaderName::from_static(name), Some(value))));
}

/// Converts `text` to a header value that is kept out of logs. Empty text gives `None`.
fn checked(
    fields: &FieldReader<'_>,
    field: &str,
    text: &str,
) -> Result<Option<HeaderValue>, String> {
    let mut value =
        HeaderValue::from_str(text).map_err(|_| fields.error(field, "cannot go in a header"))?;
    value.set_sensitive(true);
    Ok(Some(value).filter(|value| !value.is_empty()))
}

fn value(fields: &mut FieldReader<'_>, field: &str) -> Result<Option<HeaderValue>, String> {
    let text = fields.text(field).unwrap_or_default();
    checked(fields, field, text)
}

fn joined(fields: &mut FieldReader<'_>, field: &str) -> Result<Option<HeaderValue>, String> {
    let text = fields.list(field).join(",");
    checked(fields, field, &text)
}

fn custom(fields: &mut FieldReader<'_>, table: &str) -> Result<HeaderEdits, String> {
    let mut edits = HeaderEdits::default();
    for (name, text) in fields.table(table) {
        let field = format!("{table}.{name}");
        match header_name(name) {
            Ok(name) if name == header::HOST && text.is_empty() => {}
            Ok(name) if name != header::UPGRADE => {
                edits.0.push((name, checked(fields, &field, text)?));
            }
            _ => fields.ignore(
                &field,
                "it is not a valid header name, or it belongs to the connection",
            ),
        }
    }
    Ok(edits)
}

fn security(fields: &mut FieldReader<'_>) -> Result<HeaderEdits, String> {
    let mut edits = HeaderEdits::default();
    for entry in SECURITY_FLAGS {
        let default = fields
            .flag(entry.flag)?
            .then(|| HeaderValue::from_static(entry.default_value));
        set(
            &mut edits,
            entry.header,
            value(fields, entry.custom_field)?.or(default),
        );
    }
    for (field, name) in SECURITY_VALUES {
        set(&mut edits, name, value(fields, field)?);
    }
    let nosniff = fields
        .flag("contenttypenosniff")?
        .then(|| HeaderValue::from_static("nosniff"));
    set(&mut edits, "x-content-type-options", nosniff);
    Ok(edits)
}

/// Builds the value of `Strict-Transport-Security`.
fn transport_policy(fields: &mut FieldReader<'_>) -> Result<Option<HeaderValue>, String> {
    let mut options = String::new();
    for (flag, option) in [
        ("stsincludesubdomains", "; includeSubDomains"),
        ("stspreload", "; preload"),
    ] {
        options.extend(fields.flag(flag)?.then_some(option));
    }
    match fields.number::<u64>("stsseconds")?.filter(|age| *age > 0) {
        Some(age) => checked(fields, "stsseconds", &format!("max-age={age}{options}")),
        None => Ok(None),
    }
}

fn allowed_hosts(fields: &mut FieldReader<'_>) -> Result<Option<FilterSpec>, String> {
    let hosts = Vec::from_iter(fields.list("allowedhosts").into_iter().map(String::from));
    let claims = fields.headers("hostsproxyheaders")?;
    Ok((!hosts.is_empty()).then_some(FilterSpec::AllowHosts {
        hosts,
        claims,
        refusal: StatusCode::INTERNAL_SERVER_ERROR,
    }))
}

/// Reads `sslredirect`, which is Traefik 2's redirect to HTTPS.
fn to_https(fields: &mut FieldReader<'_>) -> Result<Option<FilterSpec>, String> {
    let is_temporary = fields.flag("ssltemporaryredirect")?;
    let host = fields.text("sslhost");
    let forces_host = fields.flag("sslforcehost")?;
    if !fields.flag("sslredirect")? {
        return Ok(None);
    }
    fields.note_difference("`sslredirect` redirects as in Traefik 2, though Traefik 3 ignores it");
    let code = if is_temporary {
        StatusCode::TEMPORARY_REDIRECT
    } else {
        StatusCode::MOVED_PERMANENTLY
    };
    Ok(Some(FilterSpec::RedirectUrl(UrlRedirect {
        from: built_in_pattern(if forces_host {
            "^https?://([^/]*)"
        } else {
            "^http://([^/]*)"
        }),
        to: format!("https://{}", host.map_or("${1}".into(), literal)),
        code_for_get: code,
        code_for_others: code,
        public_origin: true,
    })))
}

fn cors(fields: &mut FieldReader<'_>) -> Result<Option<FilterSpec>, String> {
    let present = |headers: Vec<(HeaderName, Option<HeaderValue>)>| {
        Vec::from_iter(
            headers
                .into_iter()
                .filter_map(|(name, value)| Some((name, value?))),
        )
    };
    let credentials = (
        header::ACCESS_CONTROL_ALLOW_CREDENTIALS,
        fields
            .flag("accesscontrolallowcredentials")?
            .then(|| HeaderValue::from_static("true")),
    );
    let mut origins = fields.list("accesscontrolalloworiginlist");
    // Early releases of Traefik 2 used this name for the list.
    origins.extend(fields.text("accesscontrolalloworigin"));
    let mut lists = CorsLists {
        origins: origins.into_iter().map(String::from).collect(),
        origin_patterns: fields.patterns("accesscontrolalloworiginlistregex")?,
        on_preflight: present(vec![
            credentials.clone(),
            (
                header::ACCESS_CONTROL_ALLOW_HEADERS,
                joined(fields, "accesscontrolallowheaders")?,
            ),
            (
                header::ACCESS_CONTROL_ALLOW_METHODS,
                joined(fields, "accesscontrolallowmethods")?,
            ),
        ]),
        on_response: present(vec![
            credentials,
            (
                header::ACCESS_CONTROL_EXPOSE_HEADERS,
                joined(fields, "accesscontrolexposeheaders")?,
            ),
        ]),
        varies: fields.flag("addvaryheader")?,
    };
    let max_age: i64 = fields.number("accesscontrolmaxage")?.unwrap_or(0);
    if lists == CorsLists::default() && max_age == 0 {
        return Ok(None);
    }
    lists
        .on_preflight
        .push((header::ACCESS_CONTROL_MAX_AGE, max_age.into()));
    Ok(Some(FilterSpec::CorsLists(lists)))
}
