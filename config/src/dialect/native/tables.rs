//! Writes a filter that tags define as the body of a `[filter.NAME]` table.
//!
//! The output is shown to operators, so any value that may be a secret becomes a placeholder.

use std::time::Duration;

use http::{HeaderName, StatusCode, Uri, header};
use toml::{Table, Value};

use crate::filter::errors::format_status_range;
use crate::text::{format_duration, split_list};
use crate::{
    AuthService, CompressFilter, CorsLists, ErrorsFilter, FilterDefinition, FilterSpec,
    HeaderEdits, Login, PathEdit, Pattern, UrlRedirect,
};

pub(super) const PLACEHOLDER: &str = "FILL-IN";
/// Headers whose values are browser policies, and so are safe to show. Any other header's value may
/// be a secret.
const PUBLIC_HEADERS: [&str; 8] = [
    "cache-control",
    "content-security-policy",
    "permissions-policy",
    "referrer-policy",
    "strict-transport-security",
    "x-content-type-options",
    "x-frame-options",
    "x-xss-protection",
];
const NO_TABLE: &str = "no [filter] table does what one of its middlewares does";

/// The keys of one table, in TOML, and a sentence on each way in which it differs from the tags.
#[derive(Default)]
pub(super) struct TableBody {
    pub text: String,
    pub caveats: Vec<String>,
}

impl TableBody {
    pub fn of(definition: &FilterDefinition) -> Result<Self, String> {
        let mut body = Self::default();
        body.set("type", table_type(definition));
        match definition {
            FilterDefinition::Spec(spec) => body.spec(spec)?,
            FilterDefinition::Errors(errors) => body.errors(errors),
            FilterDefinition::Compress(compress) => body.compress(compress),
            FilterDefinition::ForwardAuth(auth) => {
                body.forward_auth(&auth.service);
                if let Some(bytes) = auth.max_response_size {
                    body.set("max_response_size", integer(bytes.max(1)));
                }
            }
            FilterDefinition::GrpcWeb(web) => body.list("origins", &web.origins),
            FilterDefinition::EncodedCharacters(filter) => body.list("allow", &filter.allow),
            FilterDefinition::ContentType => {}
            FilterDefinition::Chain(chain) => body.list("filters", &chain.filters),
            FilterDefinition::ClientCert(filter) => {
                body.flag("pem", filter.pem);
                body.list("info", &filter.info);
            }
            FilterDefinition::RequiredTls(_) => return Err(NO_TABLE.into()),
        }
        // A table that would be refused, such as a limit of 0, is no suggestion. A password file's
        // placeholder cannot be read, so a login is not tried.
        if definition.kind() != "basic_auth" {
            toml::from_str::<FilterDefinition>(&body.text).map_err(|_| NO_TABLE)?;
        }
        Ok(body)
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.text += &format!("{key} = {}\n", value.into());
    }

    /// Writes a list, unless it is empty.
    fn list(&mut self, key: &str, items: &[impl ToString]) {
        if !items.is_empty() {
            self.set(key, Vec::from_iter(items.iter().map(ToString::to_string)));
        }
    }

    /// Writes a flag whose default is false.
    fn flag(&mut self, key: &str, is_set: bool) {
        if is_set {
            self.set(key, true);
        }
    }

    fn status(&mut self, key: &str, status: StatusCode) {
        self.set(key, i64::from(status.as_u16()));
    }

    fn patterns(&mut self, key: &str, patterns: &[Pattern]) {
        let texts = Vec::from_iter(patterns.iter().map(|it| it.0.as_str()));
        self.list(key, &texts);
    }

    fn spec(&mut self, spec: &FilterSpec) -> Result<(), String> {
        match spec {
            FilterSpec::AllowBy {
                key,
                networks,
                refusal,
            } => {
                let networks = networks.to_string();
                self.set("networks", Vec::from_iter(split_list(&networks)));
                self.set("by", key.written());
                self.status("status", *refusal);
            }
            FilterSpec::AllowHosts {
                hosts,
                claims,
                refusal,
            } => {
                self.list("hosts", hosts);
                self.list("host_headers", claims);
                self.status("status", *refusal);
            }
            FilterSpec::Login(login) => self.basic_auth(login),
            FilterSpec::AuthService(service) => self.forward_auth(service),
            FilterSpec::Rate(rate) => {
                self.set("requests", 1);
                self.set("per", format_duration(rate.interval));
                self.set("burst", rate.burst.get());
                self.set("by", rate.key.written());
                self.set("max_wait", format_duration(rate.patience));
                self.note_shared_count();
            }
            FilterSpec::InFlight { key, limit } => {
                self.set("limit", integer(*limit));
                self.set("by", key.written());
                self.note_shared_count();
            }
            FilterSpec::BodyLimit(bytes) => self.set("size", integer(*bytes)),
            FilterSpec::Headers { request, response } => {
                self.headers("request", request);
                self.headers("response", response);
            }
            FilterSpec::HttpsHeaders(response) => {
                self.headers("response", response);
                self.set("https_only", true);
            }
            FilterSpec::CorsLists(lists) => self.cors(lists),
            FilterSpec::EditPath(edit) => self.path_edit(edit),
            FilterSpec::RedirectUrl(redirect) => self.redirect(redirect),
            FilterSpec::Compress {} => {}
            FilterSpec::Sticky { cookie } => self.set("cookie", cookie.as_str()),
            FilterSpec::StickyWith { cookie, attributes } => {
                self.set("cookie", cookie.as_str());
                self.set("attributes", attributes.trim_start_matches([';', ' ']));
            }
            _ => return Err(NO_TABLE.into()),
        }
        Ok(())
    }

    fn note_shared_count(&mut self) {
        let text = "all routes that use one limit's table share its counts";
        self.caveats.push(text.into());
    }

    fn basic_auth(&mut self, login: &Login) {
        self.set("file", format!("{PLACEHOLDER}.htpasswd"));
        let realm = login.challenge.strip_prefix("Basic realm=\"");
        if let Some(realm) = realm.and_then(|it| it.strip_suffix('"')) {
            self.set("realm", realm.replace("\\\"", "\"").replace(r"\\", "\\"));
        }
        self.flag("forward_password", login.forwards_password);
        let user_header = login.user_header.as_ref();
        self.set("user_header", user_header.map_or("", HeaderName::as_str));
    }

    fn forward_auth(&mut self, service: &AuthService) {
        self.set("url", without_secrets(&service.url));
        self.set("timeout", format_duration(service.timeout));
        self.list("send_headers", &service.send_headers);
        self.list("copy_headers", &service.copy_headers);
        if let Some(pattern) = &service.copy_matching {
            let text = pattern.0.as_str().trim_start_matches("(?i)");
            self.set("copy_headers_matching", text);
        }
        self.list("copy_cookies", &service.copy_cookies);
        self.flag("keep_method", service.keeps_method);
        self.flag("after_edits", service.sees_edits);
        self.flag("resolve_location", service.resolves_location);
        if let Some(page) = &service.sign_in {
            self.set("sign_in", page.as_str());
        }
        if !service.verifies_certificate {
            self.set("tls_verify", false);
        }
        self.status("failure_status", service.failure);
    }

    fn path_edit(&mut self, edit: &PathEdit) {
        match edit {
            PathEdit::StripPrefix(prefixes) | PathEdit::StripPrefixToEmpty(prefixes) => {
                self.list("prefixes", prefixes);
                self.flag("force_slash", matches!(edit, PathEdit::StripPrefix(_)));
            }
            PathEdit::StripPattern(patterns) => self.patterns("patterns", patterns),
            PathEdit::Prepend(prefix) => {
                self.set("prefix", format!("/{}", prefix.trim_start_matches('/')));
            }
            PathEdit::Replace(from, to) => {
                self.set("from", from.0.as_str());
                self.set("to", to.as_str());
            }
        }
    }

    fn redirect(&mut self, redirect: &UrlRedirect) {
        if let Some((scheme, port)) = redirect.new_scheme() {
            self.set("scheme", scheme);
            if let Some(port) = port {
                self.set("port", i64::from(port));
            }
        } else {
            self.set("from", redirect.from.0.as_str());
            self.set("to", redirect.to.as_str());
            self.flag("public_url", redirect.public_origin);
        }
        let is_permanent = redirect.code_for_get == StatusCode::MOVED_PERMANENTLY;
        self.flag("permanent", is_permanent);
        if redirect.code_for_get == redirect.code_for_others {
            let text =
                "redirect_url answers a GET with 301 or 302, and other methods with 308 or 307";
            self.caveats.push(text.into());
        }
    }

    fn cors(&mut self, lists: &CorsLists) {
        let items = |wanted: HeaderName| {
            let mut headers = lists.on_preflight.iter().chain(&lists.on_response);
            let found = headers.find(|(name, _)| *name == wanted);
            let text = found.and_then(|(_, value)| value.to_str().ok());
            Vec::from_iter(split_list(text.unwrap_or_default()).map(String::from))
        };
        self.set("origins", lists.origins.clone());
        self.patterns("origin_patterns", &lists.origin_patterns);
        self.set("methods", items(header::ACCESS_CONTROL_ALLOW_METHODS));
        self.set("headers", items(header::ACCESS_CONTROL_ALLOW_HEADERS));
        self.list("expose", &items(header::ACCESS_CONTROL_EXPOSE_HEADERS));
        let credentials = items(header::ACCESS_CONTROL_ALLOW_CREDENTIALS);
        self.flag("credentials", !credentials.is_empty());
        let max_age = items(header::ACCESS_CONTROL_MAX_AGE).concat();
        let max_age = Duration::from_secs(max_age.parse().unwrap_or(0));
        self.set("max_age", format_duration(max_age));
        if !lists.varies {
            self.caveats.push("cors adds Vary: Origin".into());
        }
    }

    fn compress(&mut self, compress: &CompressFilter) {
        self.list("encodings", &compress.encodings);
        if let Some(encoding) = &compress.default_encoding {
            self.set("default_encoding", encoding.as_str());
        }
        self.set("min_size", integer(compress.min_size));
        self.list("types", &compress.types);
        self.list("exclude_types", &compress.exclude_types);
    }

    fn errors(&mut self, errors: &ErrorsFilter) {
        let status = Vec::from_iter(errors.status.iter().map(format_status_range));
        self.set("status", status);
        self.set("service", errors.service.as_str());
        self.set("path", errors.path.as_str());
        let mut rewrites = Table::new();
        for (range, to) in &errors.status_rewrites {
            rewrites.insert(format_status_range(range), i64::from(to.as_u16()).into());
        }
        if !rewrites.is_empty() {
            self.set("status_rewrites", rewrites);
        }
    }

    /// Writes header edits, with a placeholder for each value that may be a secret.
    fn headers(&mut self, key: &str, edits: &HeaderEdits) {
        let shown = edits.0.iter().map(|(name, value)| {
            let text = match value.as_ref().map(|value| value.to_str()) {
                None => "",
                Some(Ok(text)) if PUBLIC_HEADERS.contains(&name.as_str()) => text,
                Some(_) => PLACEHOLDER,
            };
            (name.to_string(), Value::from(text))
        });
        if !edits.0.is_empty() {
            self.set(key, Table::from_iter(shown));
        }
    }
}

/// The table's `type`. A filter's kind is too broad for path edits and redirects.
fn table_type(definition: &FilterDefinition) -> &'static str {
    match definition.spec() {
        Some(FilterSpec::EditPath(PathEdit::Prepend(_))) => "add_prefix",
        Some(FilterSpec::EditPath(PathEdit::Replace(..))) => "replace_path",
        Some(FilterSpec::EditPath(_)) => "strip_prefix",
        Some(FilterSpec::RedirectUrl(it)) if it.new_scheme().is_some() => "redirect_scheme",
        Some(FilterSpec::RedirectUrl(_)) => "redirect_url",
        _ => definition.kind(),
    }
}

fn integer(number: u64) -> i64 {
    i64::try_from(number).unwrap_or(i64::MAX)
}

/// Formats `url` with a placeholder for its user and password, and another for its query.
fn without_secrets(url: &Uri) -> String {
    let scheme = url.scheme_str().unwrap_or_default();
    let authority = url.authority().map_or("", |authority| authority.as_str());
    let host = match authority.rsplit_once('@') {
        Some((_, host)) => format!("{PLACEHOLDER}@{host}"),
        None => authority.to_owned(),
    };
    let query = match url.query() {
        Some(_) => format!("?{PLACEHOLDER}"),
        None => String::new(),
    };
    format!("{scheme}://{host}{}{query}", url.path())
}
