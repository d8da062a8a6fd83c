//! The `headers` middleware, which is several filters in one.

use http::StatusCode;
use http::header::{self, HeaderName, HeaderValue};

use super::Fields;
use super::urls::{fixed, literal};
use crate::filter::header_name;
use crate::{CorsLists, FilterSpec, HeaderEdits, UrlRedirect};

/// The field that holds a value, the flag that gives a standard one, and the header.
const SECURITY_FLAGS: [(&str, &str, &str, &str); 2] = [
    (
        "customframeoptionsvalue",
        "framedeny",
        "DENY",
        "x-frame-options",
    ),
    (
        "custombrowserxssvalue",
        "browserxssfilter",
        "1; mode=block",
        "x-xss-protection",
    ),
];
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

pub fn guards(key: &str) -> bool {
    key.starts_with("headers.allowedhosts")
}

/// The order matters: a preflight gets no other header, and a custom header overrides a security one.
pub fn read(fields: &mut Fields<'_>) -> Result<Vec<FilterSpec>, String> {
    let mut filters = Vec::from_iter(cors(fields)?);
    let request = custom(fields, "customrequestheaders")?;
    filters.extend(edits(request, custom(fields, "customresponseheaders")?));

    let in_production = !fields.flag("isdevelopment")?;
    let checks = [allowed_hosts(fields)?, to_https(fields)?];
    filters.extend(checks.into_iter().flatten().filter(|_| in_production));

    let (mut always, mut over_https) = (security(fields)?, HeaderEdits::default());
    let is_forced = fields.flag("forcestsheader")?;
    let (policy, pins) = (transport_policy(fields)?, value(fields, "publickey")?);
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

    for (name, _) in fields.table("sslproxyheaders") {
        if name != "x-forwarded-proto" {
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

fn checked(fields: &Fields<'_>, field: &str, text: &str) -> Result<Option<HeaderValue>, String> {
    let mut value =
        HeaderValue::from_str(text).map_err(|_| fields.fault(field, "cannot go in a header"))?;
    value.set_sensitive(true);
    Ok(Some(value).filter(|value| !value.is_empty()))
}

fn value(fields: &mut Fields<'_>, field: &str) -> Result<Option<HeaderValue>, String> {
    let text = fields.text(field).unwrap_or_default();
    checked(fields, field, text)
}

fn joined(fields: &mut Fields<'_>, field: &str) -> Result<Option<HeaderValue>, String> {
    let text = fields.list(field).join(",");
    checked(fields, field, &text)
}

fn custom(fields: &mut Fields<'_>, table: &str) -> Result<HeaderEdits, String> {
    let mut edits = HeaderEdits::default();
    for (name, text) in fields.table(table) {
        let field = format!("{table}.{name}");
        match header_name(name) {
            Ok(name) if name == header::HOST && text.is_empty() => {}
            Ok(name) if name != header::UPGRADE => {
                edits.0.push((name, checked(fields, &field, text)?));
            }
            _ => fields.ignore(&field, "it is no header, or belongs to the connection"),
        }
    }
    Ok(edits)
}

fn security(fields: &mut Fields<'_>) -> Result<HeaderEdits, String> {
    let mut edits = HeaderEdits::default();
    for (field, flag, standard, name) in SECURITY_FLAGS {
        let standard = fields
            .flag(flag)?
            .then(|| HeaderValue::from_static(standard));
        set(&mut edits, name, value(fields, field)?.or(standard));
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

fn transport_policy(fields: &mut Fields<'_>) -> Result<Option<HeaderValue>, String> {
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

fn allowed_hosts(fields: &mut Fields<'_>) -> Result<Option<FilterSpec>, String> {
    let hosts = Vec::from_iter(fields.list("allowedhosts").into_iter().map(String::from));
    let claims = fields.headers("hostsproxyheaders")?;
    Ok((!hosts.is_empty()).then_some(FilterSpec::AllowHosts {
        hosts,
        claims,
        refusal: StatusCode::INTERNAL_SERVER_ERROR,
    }))
}

/// Version 2's redirect.
fn to_https(fields: &mut Fields<'_>) -> Result<Option<FilterSpec>, String> {
    let is_temporary = fields.flag("ssltemporaryredirect")?;
    let (host, forces_host) = (fields.text("sslhost"), fields.flag("sslforcehost")?);
    if !fields.flag("sslredirect")? {
        return Ok(None);
    }
    fields.differs("`sslredirect` redirects as in Traefik 2, though Traefik 3 ignores it");
    let code = match is_temporary {
        true => StatusCode::TEMPORARY_REDIRECT,
        false => StatusCode::MOVED_PERMANENTLY,
    };
    Ok(Some(FilterSpec::RedirectUrl(UrlRedirect {
        from: fixed(if forces_host {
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

fn cors(fields: &mut Fields<'_>) -> Result<Option<FilterSpec>, String> {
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
    // The name that early releases of version 2 had for it.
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
