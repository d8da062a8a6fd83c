//! The tables of the filters that set headers and cookies.

use std::time::Duration;

use http::{HeaderName, HeaderValue, header};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{FilterTable, header_list, texts};
use crate::file::values::{DurationValue, List, duration};
use crate::filter::seconds;
use crate::{Colors, CorsLists, FilterDefinition, FilterSpec, HeaderEdits, Pattern};

/// Sets headers, or with an empty value removes them.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Headers {
    /// The changes to the request's headers.
    #[serde(default)]
    request: HeaderEdits,
    /// The changes to the response's headers.
    #[serde(default)]
    response: HeaderEdits,
    /// Whether the response is changed only if the client used HTTPS.
    #[serde(default)]
    https_only: bool,
}

impl FilterTable for Headers {
    fn compile(self) -> Result<FilterDefinition, String> {
        let (request, response) = (self.request, self.response);
        if !self.https_only {
            return Ok(FilterSpec::Headers { request, response }.into());
        }
        if !request.0.is_empty() {
            return Err("`https_only` cannot be combined with `request`".into());
        }
        Ok(FilterSpec::HttpsHeaders(response).into())
    }
}

/// Lets pages from these origins call the route.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Cors {
    /// The allowed origins, or `*` for all.
    #[serde(deserialize_with = "texts")]
    #[schemars(with = "List<String>")]
    origins: Vec<String>,
    /// Regular expressions for more origins.
    #[serde(default)]
    origin_patterns: List<Pattern>,
    /// The only methods that pages may use.
    methods: Option<Vec<String>>,
    /// The only request headers that pages may set.
    headers: Option<Vec<String>>,
    /// Whether requests may carry credentials, such as cookies.
    #[serde(default)]
    credentials: bool,
    /// The response headers that pages may read.
    #[serde(default, deserialize_with = "texts")]
    #[schemars(with = "List<String>")]
    expose: Vec<String>,
    /// How long a browser may cache a preflight's response.
    #[serde(default = "seconds::<600>", deserialize_with = "duration")]
    #[schemars(with = "DurationValue")]
    max_age: Duration,
}

impl FilterTable for Cors {
    fn compile(self) -> Result<FilterDefinition, String> {
        let allowing_all = FilterSpec::Cors {
            origins: self.origins.clone(),
            credentials: self.credentials,
            expose: header_list(&self.expose)?,
            max_age: self.max_age,
        };
        if self.origin_patterns.0.is_empty() && self.methods.is_none() && self.headers.is_none() {
            return Ok(allowing_all.into());
        }
        allowing_all.validate(&Colors::default())?;
        let credentials = (
            header::ACCESS_CONTROL_ALLOW_CREDENTIALS,
            Vec::from_iter(self.credentials.then(|| "true".to_owned())),
        );
        let methods = self.methods.unwrap_or_default();
        let methods = methods.iter().map(|it| it.to_ascii_uppercase()).collect();
        let headers = self.headers.unwrap_or_default();
        let max_age = vec![self.max_age.as_secs().to_string()];
        let lists = CorsLists {
            origins: self.origins,
            origin_patterns: self.origin_patterns.0,
            on_preflight: list_headers(vec![
                credentials.clone(),
                (header::ACCESS_CONTROL_ALLOW_HEADERS, headers),
                (header::ACCESS_CONTROL_ALLOW_METHODS, methods),
                (header::ACCESS_CONTROL_MAX_AGE, max_age),
            ])?,
            on_response: list_headers(vec![
                credentials,
                (header::ACCESS_CONTROL_EXPOSE_HEADERS, self.expose),
            ])?,
            varies: true,
        };
        Ok(FilterSpec::CorsLists(lists).into())
    }
}

/// Makes a header of each list that is not empty.
fn list_headers(
    lists: Vec<(HeaderName, Vec<String>)>,
) -> Result<Vec<(HeaderName, HeaderValue)>, String> {
    let mut headers = Vec::new();
    for (name, items) in lists.into_iter().filter(|(_, items)| !items.is_empty()) {
        let value = HeaderValue::from_str(&items.join(","))
            .map_err(|_| format!("the list for {name} cannot go in a header"))?;
        headers.push((name, value));
    }
    Ok(headers)
}

/// Keeps a client with its instance by a cookie.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sticky {
    /// The cookie's name.
    cookie: String,
    /// The cookie's attributes, such as `Path=/; Max-Age=60`, in place of the default ones.
    attributes: Option<String>,
}

impl FilterTable for Sticky {
    fn compile(self) -> Result<FilterDefinition, String> {
        let cookie = self.cookie;
        let Some(attributes) = self.attributes else {
            return Ok(FilterSpec::Sticky { cookie }.into());
        };
        let attributes = format!("; {}", attributes.trim_matches([';', ' ']));
        HeaderValue::from_str(&attributes).map_err(|_| "`attributes` cannot go in a header")?;
        Ok(FilterSpec::StickyWith { cookie, attributes }.into())
    }
}

/// Gives a response with no `Content-Type` the one that its first bytes suggest.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ContentType {}

impl FilterTable for ContentType {
    fn compile(self) -> Result<FilterDefinition, String> {
        Ok(FilterDefinition::ContentType)
    }
}
