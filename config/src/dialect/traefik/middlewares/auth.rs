//! The middlewares that ask who the client is.

use std::collections::BTreeMap;
use std::time::Duration;

use http::{HeaderValue, StatusCode, Uri};

use super::Fields;
use crate::dialect::budget::Resource;
use crate::{AuthService, FilterSpec, Htpasswd, Login};

/// About a second of one core for each login. Each step doubles that.
const MAX_BCRYPT_COST: u32 = 14;
const VERDICT_TIMEOUT: Duration = Duration::from_secs(30);

fn header_text(text: &str) -> Option<&str> {
    HeaderValue::from_str(text).is_ok().then_some(text)
}

pub fn basic(fields: &mut Fields<'_>) -> Result<Vec<FilterSpec>, String> {
    fields.text("usersfile");
    let (supplies, file) = (fields.supplies, fields.supplies.users_file);
    let listed: Vec<_> = fields
        .list("users")
        .into_iter()
        .map(Htpasswd::user)
        .collect();
    let count = listed.len() + file.map_or(0, |file| file.users.0.len());
    let has_bad_entry = listed.contains(&None) || file.is_some_and(|file| file.has_bad_line);
    if count == 0 && !has_bad_entry {
        return Err(fields.fault("users", "is missing"));
    }
    supplies
        .budget
        .charge(Resource::Users, supplies.identity, count)?;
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

pub fn forward(fields: &mut Fields<'_>) -> Result<Vec<FilterSpec>, String> {
    let url = fields.parsed(
        "address",
        "a URL that starts with http:// or https://",
        |text| {
            let url = text.parse::<Uri>().ok();
            url.filter(|url| matches!(url.scheme_str(), Some("http" | "https")))
        },
    )?;
    let url = url.ok_or_else(|| fields.fault("address", "is missing"))?;
    if fields.flag("forwardbody")? {
        return Err(fields.fault("forwardbody", "is not supported"));
    }
    if !fields.flag("trustforwardheader")? {
        fields.differs("the service gets the X-Forwarded headers that a trusted proxy has sent");
    }
    // Neither has an effect while no body is sent and no client certificate is shown.
    fields.text("maxbodysize");
    fields.text("tls.caoptional");
    fields.ignore_if_set("headerfield", "tagway logs no user names");
    if fields.text("maxresponsebodysize").is_some() {
        fields.differs("a refusal's body may have 64 KiB, whatever `maxresponsebodysize` says");
    }
    // Traefik matches names as `X-Auth-User`, and ours are in lower case.
    let copy_matching = fields
        .text("authresponseheadersregex")
        .map(|text| fields.compile("authresponseheadersregex", &format!("(?i){text}")));
    let cookies = fields.list("addauthcookiestoresponse");
    let sign_in = fields.parsed("authsigninurl", "a URL", header_text)?;
    Ok(vec![FilterSpec::AuthService(Box::new(AuthService {
        url,
        timeout: VERDICT_TIMEOUT,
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
    }))])
}
