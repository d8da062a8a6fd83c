//! Has Vault's PKI engine issue a certificate.

use std::time::Duration;

use serde_json::{Value, json};

use super::connection::{Call, VaultError};
use super::{Vault, VaultPair};

/// Vault makes the key, and a large RSA key can take many seconds.
const ISSUE_TIMEOUT: Duration = Duration::from_secs(30);

impl Vault {
    /// Asks `path`, which is `MOUNT/issue/ROLE`, for a certificate for `host`.
    pub async fn issue(
        &self,
        path: &str,
        host: &str,
        ttl: Option<Duration>,
    ) -> Result<VaultPair, VaultError> {
        let mut body = json!({"common_name": host});
        if let Some(ttl) = ttl {
            body["ttl"] = format!("{}s", ttl.as_secs()).into();
        }
        let call = Call::post(path, body).with_timeout(ISSUE_TIMEOUT);
        let response = self.send(&call).await?;
        let data = &response["data"];
        let (Some(leaf), Some(key)) = (data["certificate"].as_str(), data["private_key"].as_str())
        else {
            return Err(VaultError::malformed("it lacks the certificate or its key"));
        };
        let mut chain = vec![leaf];
        match data["ca_chain"].as_array().filter(|it| !it.is_empty()) {
            Some(issuers) => chain.extend(issuers.iter().filter_map(Value::as_str)),
            None => chain.extend(data["issuing_ca"].as_str()),
        }
        Ok(VaultPair {
            chain: chain.join("\n"),
            key: key.to_owned(),
        })
    }
}
