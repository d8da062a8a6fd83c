//! The middlewares that ask who the client is.

use std::fs::{self, File};
use std::io::{self, Read};
use std::time::Duration;

use http::{HeaderValue, StatusCode, Uri};

use super::Fields;
use crate::{AuthService, FilterSpec, Htpasswd, Login};

const MAX_USERS_FILE_LEN: u64 = 1 << 20;
const VERDICT_TIMEOUT: Duration = Duration::from_secs(30);

fn header_text(text: &str) -> Option<&str> {
    HeaderValue::from_str(text).is_ok().then_some(text)
}

pub fn basic(fields: &mut Fields<'_>) -> Result<Vec<FilterSpec>, String> {
    let file = fields.text("usersfile").map(read_users).transpose();
    let file = file.map_err(|cause| fields.fault("usersfile", &format!("is unusable: {cause}")))?;
    let from_file = Htpasswd::entries(file.as_deref().unwrap_or_default()).map(|(_, entry)| entry);
    let entries: Vec<_> = (from_file.chain(fields.list("users")).map(Htpasswd::user)).collect();
    if entries.is_empty() {
        return Err(fields.fault("users", "is missing"));
    }
    if entries.iter().any(Option::is_none) {
        fields.unsupported.push(
            "`basicauth` has a user who cannot log in: write USER:HASH with bcrypt, $apr1$ or {SHA}, and do not double the $".into(),
        );
    }
    let realm = fields.parsed("realm", "text for a header", header_text)?;
    let realm = (realm.unwrap_or("traefik").replace('\\', r"\\")).replace('"', "\\\"");
    Ok(vec![FilterSpec::Login(Login {
        users: Htpasswd(entries.into_iter().flatten().collect()),
        challenge: format!("Basic realm=\"{realm}\""),
        forwards_password: !fields.flag("removeheader")?,
        user_header: fields.header("headerfield")?,
    })])
}

/// A tag may name any path, and a pipe or a device would never end.
fn read_users(path: &str) -> io::Result<String> {
    let found = fs::metadata(path)?;
    if !found.is_file() || found.len() > MAX_USERS_FILE_LEN {
        return Err(io::Error::other(
            "it is not a regular file of at most 1 MiB",
        ));
    }
    io::read_to_string(File::open(path)?.take(found.len()))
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
    let copy_matching = (fields.text("authresponseheadersregex"))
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
