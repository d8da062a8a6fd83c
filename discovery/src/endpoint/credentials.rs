//! The token and password that go with every request.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use reqwest::RequestBuilder;
use reqwest::header::HeaderValue;

use super::{SettingError, Variables, non_blank, refuse};

#[derive(Clone)]
pub(crate) struct Credentials {
    header: String,
    token: Arc<Mutex<Option<String>>>,
    /// Read before every request. It outranks the token given at the start.
    token_file: Option<PathBuf>,
    basic_auth: Option<String>,
}

impl Credentials {
    /// `product` is `Consul` or `Nomad`.
    pub fn new(
        product: &str,
        token: Option<String>,
        token_file: Option<PathBuf>,
        variables: &Variables,
    ) -> Result<Self, SettingError> {
        if (token.as_ref()).is_some_and(|token| token.contains(char::is_control)) {
            return refuse(format!("the {product} token must be a single line"));
        }
        Ok(Self {
            header: format!("X-{product}-Token"),
            token: Arc::new(Mutex::new(token)),
            token_file,
            basic_auth: variables.text(&format!("{}_HTTP_AUTH", product.to_uppercase())),
        })
    }

    pub async fn add_to(&self, mut request: RequestBuilder) -> RequestBuilder {
        if let Some(mut token) = self.token().await {
            token.set_sensitive(true);
            request = request.header(&self.header, token);
        }
        if let Some(auth) = &self.basic_auth {
            let (user, password) = auth.split_once(':').unwrap_or((auth, ""));
            request = request.basic_auth(user, Some(password));
        }
        request
    }

    /// A token file that is missing or empty is being replaced, so the last token stands.
    async fn token(&self) -> Option<HeaderValue> {
        if let Some(path) = &self.token_file
            && let Ok(text) = tokio::fs::read_to_string(path).await
            && let Some(token) = non_blank(&text).filter(|t| !t.contains(char::is_control))
        {
            *self.token.lock() = Some(token);
        }
        HeaderValue::from_str(self.token.lock().as_ref()?).ok()
    }
}
