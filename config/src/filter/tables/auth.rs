//! The tables of the filters that ask for a login.

use std::collections::BTreeMap;
use std::time::Duration;

use http::{HeaderName, HeaderValue, StatusCode, Uri};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use super::{FilterTable, header_list, status, texts, yes};
use crate::file::schema::Size;
use crate::file::values::{DurationValue, List, size, timeout};
use crate::filter::{header_name, http_url, seconds};
use crate::{
    AuthService, FilterDefinition, FilterSpec, ForwardAuthFilter, Htpasswd, Login, Pattern,
};

/// Asks for a user and a password.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BasicAuth {
    /// The path of an htpasswd file.
    file: Option<Htpasswd>,
    /// Users, each written as `USER:HASH`. They override those of the file.
    #[serde(default, deserialize_with = "texts")]
    #[schemars(with = "List<String>")]
    users: Vec<String>,
    /// The realm that browsers are told. The default is the filter's name.
    realm: Option<String>,
    /// Whether the instance gets the `Authorization` header.
    #[serde(default)]
    forward_password: bool,
    /// The header that gives the instance the user's name, or `""` for none. The default is `X-Forwarded-User`.
    user_header: Option<String>,
}

impl FilterTable for BasicAuth {
    fn compile(self) -> Result<FilterDefinition, String> {
        if self.file.is_none() && self.users.is_empty() {
            return Err("basic_auth needs `file` or `users`".into());
        }
        let mut users = self.file.unwrap_or(Htpasswd(BTreeMap::new()));
        users.0.extend(Htpasswd::listed(&self.users)?.0);
        if self.realm.is_none() && !self.forward_password && self.user_header.is_none() {
            return Ok(FilterSpec::BasicAuth { users }.into());
        }
        let realm = self.realm.as_deref().map(|it| header_text("realm", it));
        let user_header = match self.user_header.as_deref().map(str::trim) {
            None => Some(HeaderName::from_static("x-forwarded-user")),
            Some("") => None,
            Some(name) => Some(header_name(name)?),
        };
        let login = Login {
            users,
            // Without a realm, `name_realm` fills this in.
            challenge: realm.transpose()?.map(challenge).unwrap_or_default(),
            forwards_password: self.forward_password,
            user_header,
        };
        Ok(FilterSpec::Login(login).into())
    }
}

/// Makes the filter's name the realm of a login that has none.
pub fn name_realm(definition: &mut FilterDefinition, name: &str) {
    if let FilterDefinition::Spec(spec) = definition
        && let FilterSpec::Login(login) = &mut **spec
        && login.challenge.is_empty()
    {
        login.challenge = challenge(name);
    }
}

fn challenge(realm: &str) -> String {
    let realm = realm.replace('\\', r"\\").replace('"', "\\\"");
    format!("Basic realm=\"{realm}\", charset=\"UTF-8\"")
}

fn header_text<'t>(key: &str, text: &'t str) -> Result<&'t str, String> {
    let text = text.trim();
    HeaderValue::from_str(text).map_err(|_| format!("`{key}` cannot go in a header"))?;
    Ok(text)
}

fn some_size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    size(from).map(Some)
}

/// Asks another service whether to let the request in.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ForwardAuth {
    /// The URL of the authentication service.
    #[serde(deserialize_with = "http_url")]
    #[schemars(with = "String")]
    url: Uri,
    /// How long to wait for the service.
    #[serde(default = "seconds::<5>", deserialize_with = "timeout")]
    #[schemars(with = "DurationValue")]
    timeout: Duration,
    /// The headers to copy from the service's response to the request.
    #[serde(default, deserialize_with = "texts")]
    #[schemars(with = "List<String>")]
    copy_headers: Vec<String>,
    /// A regular expression. Headers whose names match it, in any letter case, are copied too.
    copy_headers_matching: Option<String>,
    /// The cookies to copy from the service's response to the client's.
    #[serde(default, deserialize_with = "texts")]
    #[schemars(with = "List<String>")]
    copy_cookies: Vec<String>,
    /// The only request headers that the service gets, besides `X-Forwarded-*`. The default is all.
    #[serde(default, deserialize_with = "texts")]
    #[schemars(with = "List<String>")]
    send_headers: Vec<String>,
    /// Whether the service is called with the request's own method, in place of `GET`.
    #[serde(default)]
    keep_method: bool,
    /// Whether the service sees the request with the changes of earlier filters.
    #[serde(default)]
    after_edits: bool,
    /// The URL to redirect the client to if the service responds 401.
    sign_in: Option<String>,
    /// Whether a relative `Location` in a refusal is resolved against `url`.
    #[serde(default)]
    resolve_location: bool,
    /// Whether the service's TLS certificate is verified.
    #[serde(default = "yes")]
    tls_verify: bool,
    /// The status to respond with if the service cannot be asked. The default is 502.
    #[serde(default, deserialize_with = "status")]
    #[schemars(with = "Option<u16>")]
    failure_status: Option<StatusCode>,
    /// The client gets a 401 if the service's response has a larger body.
    #[serde(default, deserialize_with = "some_size")]
    #[schemars(with = "Option<Size>")]
    max_response_size: Option<u64>,
}

impl FilterTable for ForwardAuth {
    fn compile(self) -> Result<FilterDefinition, String> {
        let plain = AuthService::new(self.url, self.timeout, header_list(&self.copy_headers)?);
        let matching = self.copy_headers_matching.map(|text| {
            Pattern::try_from(format!("(?i){text}"))
                .map_err(|cause| format!("`copy_headers_matching`: {cause}"))
        });
        let sign_in = self.sign_in.as_deref().map(|it| header_text("sign_in", it));
        let service = AuthService {
            verifies_certificate: self.tls_verify,
            sees_edits: self.after_edits,
            keeps_method: self.keep_method,
            send_headers: header_list(&self.send_headers)?,
            copy_matching: matching.transpose()?,
            copy_cookies: self.copy_cookies,
            resolves_location: self.resolve_location,
            sign_in: sign_in.transpose()?.map(String::from),
            failure: self.failure_status.unwrap_or(plain.failure),
            ..plain.clone()
        };
        if service == plain && self.max_response_size.is_none() {
            let spec = FilterSpec::ForwardAuth {
                url: plain.url,
                copy_headers: plain.copy_headers,
                timeout: plain.timeout,
            };
            return Ok(spec.into());
        }
        Ok(ForwardAuthFilter::define(service, self.max_response_size))
    }
}
