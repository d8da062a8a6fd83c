//! Traefik's authentication middlewares, `basicauth` and `forwardauth`.
//!
//! Both are guards, so any error here shuts the routes that use the middleware.

use std::collections::BTreeMap;
use std::time::Duration;

use http::{HeaderValue, StatusCode, Uri};

use super::FieldReader;
use crate::dialect::budget::Resource;
use crate::{AuthService, FilterDefinition, FilterSpec, ForwardAuthFilter, Htpasswd, Login};

/// A login at this cost takes about a second of one core. Each step of cost doubles that.
const MAX_BCRYPT_COST: u32 = 14;
const AUTH_TIMEOUT: Duration = Duration::from_secs(30);

fn header_text(text: &str) -> Option<&str> {
    HeaderValue::from_str(text).is_ok().then_some(text)
}

/// Reads `basicauth`. Users in the tag override users of the same name in the file.
pub fn basic(fields: &mut FieldReader<'_>) -> Result<Vec<FilterSpec>, String> {
    // The caller has loaded the file already, so this only marks the field as read.
    fields.text("usersfile");
    let context = fields.context;
    let file = context.users_file;
    let listed: Vec<_> = fields
        .list("users")
        .into_iter()
        .map(Htpasswd::user)
        .collect();
    let count = listed.len() + file.map_or(0, |file| file.users.0.len());
    let has_bad_entry = listed.contains(&None) || file.is_some_and(|file| file.has_bad_line);
    if count == 0 && !has_bad_entry {
        return Err(fields.error("users", "is missing"));
    }
    context
        .budget
        .charge(Resource::Users, context.identity, count)?;
    let mut users = file.map_or(Htpasswd(BTreeMap::new()), |file| file.users.clone());
    users.0.extend(listed.into_iter().flatten());
    let cost = users.bcrypt_cost();
    if cost > MAX_BCRYPT_COST {
        return Err(format!(
            "`basicauth` has a bcrypt hash of cost {cost}, and the limit is {MAX_BCRYPT_COST}: write it with `htpasswd -B -C 10`"
        ));
    }
    if has_bad_entry {
        fields.unsupported.push(
            "`basicauth` has a user who cannot log in: write USER:HASH with bcrypt, $apr1$ or {SHA}, and do not double the $".into(),
        );
    }
    let realm = fields.parsed("realm", "text for a header", header_text)?;
    let realm = realm
        .unwrap_or("traefik")
        .replace('\\', r"\\")
        .replace('"', "\\\"");
    Ok(vec![FilterSpec::Login(Login {
        users,
        challenge: format!("Basic realm=\"{realm}\""),
        forwards_password: !fields.flag("removeheader")?,
        user_header: fields.header("headerfield")?,
    })])
}

/// Reads `forwardauth`.
pub fn forward(fields: &mut FieldReader<'_>) -> Result<Vec<FilterDefinition>, String> {
    let url = fields.parsed(
        "address",
        "a URL that starts with http:// or https://",
        |text| {
            let url = text.parse::<Uri>().ok();
            url.filter(|url| matches!(url.scheme_str(), Some("http" | "https")))
        },
    )?;
    let url = url.ok_or_else(|| fields.error("address", "is missing"))?;
    if fields.flag("forwardbody")? {
        return Err(fields.error("forwardbody", "is not supported"));
    }
    if !fields.flag("trustforwardheader")? {
        fields.note_difference(
            "the service gets the X-Forwarded headers that a trusted proxy has sent",
        );
    }
    // These two fields have no effect, since tagway sends the service no body and no client
    // certificate.
    fields.text("maxbodysize");
    fields.text("tls.caoptional");
    fields.ignore_if_set("headerfield", "tagway logs no user names");
    // A negative size means no limit.
    let max_response_size = fields.number::<i64>("maxresponsebodysize")?;
    let max_response_size = max_response_size.map(|size| u64::try_from(size).unwrap_or(u64::MAX));
    // Traefik matches header names as `X-Auth-User`, and tagway's are in lower case.
    let copy_matching = fields
        .text("authresponseheadersregex")
        .map(|text| fields.compile("authresponseheadersregex", &format!("(?i){text}")));
    let cookies = fields.list("addauthcookiestoresponse");
    let sign_in = fields.parsed("authsigninurl", "a URL", header_text)?;
    let service = AuthService {
        url,
        timeout: AUTH_TIMEOUT,
        verifies_certificate: !fields.flag("tls.insecureskipverify")?,
        sees_edits: true,
        keeps_method: fields.flag("preserverequestmethod")?,
        send_headers: fields.headers("authrequestheaders")?,
        copy_headers: fields.headers("authresponseheaders")?,
        copy_matching: copy_matching.transpose()?,
        copy_cookies: cookies.into_iter().map(String::from).collect(),
        resolves_location: !fields.flag("preservelocationheader")?,
        sign_in: sign_in.map(String::from),
        failure: StatusCode::INTERNAL_SERVER_ERROR,
    };
    Ok(vec![ForwardAuthFilter::define(service, max_response_size)])
}
