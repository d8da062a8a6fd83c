//! The ACL token and HTTP basic auth that go with every request to Consul, Nomad or Vault.
//!
//! A token file is read again for each request, so a rotated token needs no restart.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use reqwest::RequestBuilder;
use reqwest::header::HeaderValue;

use super::environment::{
    Environment, SettingError, invalid_setting, non_blank, reject_placeholder,
};
use super::product::Product;

/// The secrets for one API. Clones share the last token that was read.
#[derive(Clone)]
pub(crate) struct Credentials {
    header: String,
    token: Arc<Mutex<Option<String>>>,
    /// The file is read before every request, and its token replaces the one given at the start.
    token_file: Option<PathBuf>,
    basic_auth: Option<String>,
}

impl Credentials {
    /// Checks the token, and reads the product's `*_HTTP_AUTH` variable.
    pub fn new(
        product: Product,
        token: Option<String>,
        token_file: Option<PathBuf>,
        variables: &Environment,
    ) -> Result<Self, SettingError> {
        if token
            .as_ref()
            .is_some_and(|token| token.contains(char::is_control))
        {
            return invalid_setting(format!("the {product} token must be a single line"));
        }
        let prefix = product.variable_prefix();
        let token_variables = match product {
            Product::Consul => "CONSUL_HTTP_TOKEN or the file in CONSUL_HTTP_TOKEN_FILE",
            Product::Nomad => "NOMAD_TOKEN",
            Product::Vault => "VAULT_TOKEN",
        };
        reject_placeholder(token_variables, token.as_deref())?;
        let auth_variable = format!("{prefix}_HTTP_AUTH");
        let basic_auth = variables.text(&auth_variable);
        for part in basic_auth.iter().flat_map(|auth| auth.splitn(2, ':')) {
            reject_placeholder(&auth_variable, Some(part))?;
        }
        reject_placeholder(&auth_variable, basic_auth.as_deref())?;
        Ok(Self {
            header: format!("X-{product}-Token"),
            token: Arc::new(Mutex::new(token)),
            token_file,
            basic_auth,
        })
    }

    pub async fn add_to(&self, mut request: RequestBuilder) -> RequestBuilder {
        if let Some(mut token) = self.token().await {
            token.set_sensitive(true);
            request = request.header(&self.header, token);
        }
        self.add_basic_auth(request)
    }

    pub fn add_basic_auth(&self, mut request: RequestBuilder) -> RequestBuilder {
        if let Some(auth) = &self.basic_auth {
            let (user, password) = auth.split_once(':').unwrap_or((auth, ""));
            request = request.basic_auth(user, Some(password));
        }
        request
    }

    /// The current token. A missing or empty token file is being replaced, so the last token stays
    /// in use.
    pub async fn token(&self) -> Option<HeaderValue> {
        if let Some(path) = &self.token_file
            && let Ok(text) = tokio::fs::read_to_string(path).await
            && let Some(token) = non_blank(text.trim_start_matches('\u{feff}'))
            && !token.contains(char::is_control)
        {
            *self.token.lock() = Some(token);
        }
        HeaderValue::from_str(self.token.lock().as_ref()?).ok()
    }
}
