//! Sends one request to Vault, and turns its response into JSON or an error.
//!
//! An error shows only the `errors` of a response, and without the secrets that were sent.

use std::time::Duration;

use reqwest::header::{HeaderValue, LOCATION};
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;

use crate::api::{
    ApiAddress, ApiError, Credentials, Environment, Product, SettingError, TlsOptions, excerpt,
    invalid_setting, root_cause,
};

/// The default of Vault's own command.
const DEFAULT_ADDRESS: &str = "https://127.0.0.1:8200";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
const IDLE_SOCKETS: usize = 8;
const MAX_BODY_LEN: usize = 4 << 20;

/// Why a request to Vault failed. The message holds no secret.
#[derive(Debug, Clone, thiserror::Error)]
#[error(transparent)]
pub struct VaultError(ApiError);

impl VaultError {
    /// Whether Vault objects to this one request, as it does to a name that the role lacks.
    pub fn is_bad_request(&self) -> bool {
        self.has_status(StatusCode::BAD_REQUEST)
    }

    /// Whether Vault is sealed or out of reach, so that any other request would fail too.
    pub fn is_outage(&self) -> bool {
        match &self.0 {
            ApiError::Unreachable { .. } => true,
            ApiError::Status { status, .. } => matches!(status.as_u16(), 502..=504),
            _ => false,
        }
    }

    pub(super) fn has_status(&self, status: StatusCode) -> bool {
        self.0.has_status(status)
    }

    pub(super) fn malformed(cause: impl Into<String>) -> Self {
        Self(ApiError::malformed(Product::Vault, cause.into()))
    }

    fn status(status: StatusCode, message: String) -> Self {
        Self(ApiError::Status {
            product: Product::Vault,
            status,
            message,
        })
    }
}

/// A request, apart from its token.
pub(super) struct Call {
    /// The path under `/v1/`.
    path: String,
    /// A call with a body is a POST.
    body: Option<Value>,
    is_list: bool,
    has_namespace: bool,
    timeout: Duration,
}

impl Call {
    pub fn get(path: &str) -> Self {
        Self {
            path: path.to_owned(),
            body: None,
            is_list: false,
            has_namespace: true,
            timeout: DEFAULT_TIMEOUT,
        }
    }

    pub fn list(path: &str) -> Self {
        Self {
            is_list: true,
            ..Self::get(path)
        }
    }

    pub fn post(path: &str, body: Value) -> Self {
        Self {
            body: Some(body),
            ..Self::get(path)
        }
    }

    pub fn in_root_namespace(mut self) -> Self {
        self.has_namespace = false;
        self
    }

    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }
}

/// Vault's address, and what goes with every request to it.
pub(super) struct Connection {
    api: ApiAddress,
    client: Client,
    namespace: Option<HeaderValue>,
    follow_redirects: bool,
    /// The token or JWT as the operator gives it.
    pub credentials: Credentials,
}

impl Connection {
    pub fn new(
        follow_redirects: bool,
        credentials: Credentials,
        variables: &Environment,
    ) -> Result<Self, SettingError> {
        let address = variables.text("VAULT_ADDR");
        let address = address.as_deref().unwrap_or(DEFAULT_ADDRESS);
        let tls = TlsOptions {
            force: false,
            skip_verify: variables.flag("VAULT_SKIP_VERIFY")? == Some(true),
        };
        let api = ApiAddress::new(Product::Vault, address, tls, variables)?;
        let namespace = variables.text("VAULT_NAMESPACE").map(HeaderValue::try_from);
        let Ok(namespace) = namespace.transpose() else {
            return invalid_setting("VAULT_NAMESPACE must be a single line");
        };
        Ok(Self {
            client: api.client(IDLE_SOCKETS)?,
            api,
            namespace,
            follow_redirects,
            credentials,
        })
    }

    pub fn address(&self) -> String {
        self.api.address()
    }

    /// Returns the response's JSON, or `Null` if a read finds nothing at its path.
    pub async fn send(
        &self,
        call: &Call,
        token: Option<&HeaderValue>,
    ) -> Result<Value, VaultError> {
        let mut url = self
            .api
            .url(call.path.split('/').filter(|it| !it.is_empty()));
        if call.is_list {
            url.set_query(Some("list=true"));
        }
        let sent = self.api.send(self.request(call, url.clone(), token)).await;
        let mut response = sent.map_err(|cause| self.unreachable(cause))?;
        if response.status() == StatusCode::TEMPORARY_REDIRECT {
            let location = response.headers().get(LOCATION);
            let location = location.and_then(|it| it.to_str().ok()).unwrap_or_default();
            let target = redirect_target(&url, location, self.follow_redirects)
                .map_err(|cause| VaultError::status(response.status(), cause))?;
            let sent = self.api.send(self.request(call, target, token)).await;
            response = sent.map_err(|cause| self.unreachable(cause))?;
        }
        let status = response.status();
        let body = self.read_body(response).await?;
        let body = serde_json::from_slice(&body).unwrap_or(Value::Null);
        if status.is_success() {
            return Some(body)
                .filter(Value::is_object)
                .ok_or_else(|| VaultError::malformed("it is not a JSON object"));
        }
        if status == StatusCode::NOT_FOUND && call.body.is_none() && means_absent(&body) {
            return Ok(Value::Null);
        }
        let token = token.map(|it| String::from_utf8_lossy(it.as_bytes()));
        let jwt = call.body.as_ref().and_then(|it| it["jwt"].as_str());
        let message = describe_errors(&body, [token.as_deref(), jwt]);
        Err(VaultError::status(status, message))
    }

    fn request(&self, call: &Call, url: Url, token: Option<&HeaderValue>) -> RequestBuilder {
        let mut request = match &call.body {
            Some(body) => self.client.post(url).json(body),
            None => self.client.get(url),
        };
        if let Some(mut token) = token.cloned() {
            token.set_sensitive(true);
            request = request.header("X-Vault-Token", token);
        }
        if let Some(namespace) = self.namespace.as_ref().filter(|_| call.has_namespace) {
            request = request.header("X-Vault-Namespace", namespace);
        }
        // Vault Agent and Vault Proxy can be set to require this header.
        request = request.header("X-Vault-Request", "true");
        self.credentials
            .add_basic_auth(request)
            .timeout(call.timeout)
    }

    async fn read_body(&self, mut response: Response) -> Result<Vec<u8>, VaultError> {
        let mut body = Vec::new();
        let broken = |error: reqwest::Error| self.unreachable(root_cause(&error));
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_BODY_LEN {
                return Err(VaultError::malformed(
                    "it is larger than the limit of 4 MiB",
                ));
            }
        }
        Ok(body)
    }

    fn unreachable(&self, cause: String) -> VaultError {
        VaultError(ApiError::Unreachable {
            product: Product::Vault,
            address: self.address(),
            cause,
        })
    }
}

/// Returns where a standby's redirect leads, if the token may go there.
fn redirect_target(from: &Url, location: &str, may_leave: bool) -> Result<Url, String> {
    let target = from.join(location);
    let target = target.map_err(|_| "its redirect is not to a URL".to_owned())?;
    let origin = target.origin().ascii_serialization();
    if from.scheme() == "https" && target.scheme() != "https" {
        return Err(format!("it redirects to {origin}, which has no TLS"));
    }
    if target.origin() != from.origin() && !may_leave {
        return Err(format!(
            "it redirects to {origin}. Use the active node's address, or set follow_redirects = true in [vault]"
        ));
    }
    Ok(target)
}

/// Whether a 404 is Vault's word that nothing is at the path. A missing mount gives a 404 too, and
/// so does a load balancer that has lost Vault, and neither must cost a certificate.
fn means_absent(body: &Value) -> bool {
    let is_deleted_version = body["data"]["metadata"].is_object();
    is_deleted_version || body["errors"].as_array().is_some_and(Vec::is_empty)
}

/// The `errors` of a response on one line, without the secrets that the request held.
fn describe_errors(body: &Value, secrets: [Option<&str>; 2]) -> String {
    let errors = body["errors"].as_array().into_iter().flatten();
    let mut text = Vec::from_iter(errors.filter_map(Value::as_str)).join("; ");
    for secret in secrets.into_iter().flatten() {
        text = text.replace(secret, "REDACTED");
    }
    // A PEM block may be a private key.
    text.truncate(text.find("-----").unwrap_or(text.len()));
    if text.trim().is_empty() {
        return "it gave no reason".to_owned();
    }
    excerpt(text.as_bytes())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_redirect_takes_the_token_only_where_it_may_go() {
        let from = Url::parse("https://a.test:8200/v1/x").unwrap();
        for (location, unasked, asked) in [
            ("/v1/y", true, true),
            ("https://a.test:8200/v1/x", true, true),
            ("https://a.test:8201/v1/x", false, true),
            ("//b.test:8200/v1/x", false, true),
            ("http://a.test:8200/v1/x", false, false),
        ] {
            let follows = [false, true].map(|it| redirect_target(&from, location, it).is_ok());
            assert_eq!(follows, [unasked, asked], "{location}");
        }
    }

    #[test]
    fn only_vaults_own_word_makes_a_secret_absent() {
        assert!(means_absent(&json!({"errors": []})));
        assert!(means_absent(
            &json!({"data": {"data": null, "metadata": {}}})
        ));
        assert!(!means_absent(&json!({"errors": ["no handler for route"]})));
        assert!(!means_absent(&Value::Null));
    }

    #[test]
    fn an_error_shows_no_secret() {
        let body = json!({
            "errors": ["bad\n\ttoken hvs.abc", "bad key -----BEGIN PRIVATE KEY-----\nMIIE"],
            "data": "other",
        });
        let shown = describe_errors(&body, [Some("hvs.abc"), None]);
        assert_eq!(shown, "bad token REDACTED; bad key");
    }
}
