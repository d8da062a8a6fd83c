//! The HTTPS client for the CA, and the ACME account that all replicas share.
//!
//! The first replica to place an order creates the account, and saves its credentials in the shared
//! store.

use std::pin::Pin;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use instant_acme::{
    Account, AccountCredentials, BodyWrapper, BytesResponse, Error, HttpClient, NewAccount,
};
use serde::{Deserialize, Serialize};
use tagway_config::AcmeSettings;
use tagway_discovery::{Record, SharedStore, Version};

use super::StoreKeys;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// The account's record in the shared store.
#[derive(Serialize, Deserialize)]
struct StoredAccount {
    credentials: AccountCredentials,
    email: Option<String>,
}

impl Record for StoredAccount {
    const FORMAT: u32 = 1;
}

/// Opens the stored account, or creates one. The caller must hold the lock.
pub async fn open_account(store: &SharedStore, settings: &AcmeSettings) -> anyhow::Result<Account> {
    let key = StoreKeys::of(settings).account();
    let builder = Account::builder_with_http(Box::new(CaClient::new(settings)?));
    let email = settings.email.clone();
    let contact = email.as_ref().map(|email| format!("mailto:{email}"));
    let contact = contact.as_deref();
    let Some((stored, version)) = store.get::<StoredAccount>(&key).await? else {
        let new = NewAccount {
            contact: contact.as_slice(),
            terms_of_service_agreed: true,
            only_return_existing: false,
        };
        let created = builder.create(&new, settings.directory.clone(), None).await;
        let (account, credentials) = created.context("cannot create an account")?;
        let stored = StoredAccount { credentials, email };
        let written = store.put(&key, &stored, Version::ABSENT).await?;
        ensure!(written.is_some(), "another replica created an account too");
        return Ok(account);
    };
    let account = builder.from_credentials(stored.credentials).await?;
    if stored.email != email {
        let updated = account.update_contacts(contact.as_slice()).await;
        updated.context("cannot change the account's email")?;
        // Read the record again, because opening the account consumed its credentials.
        if let Some((stored, _)) = store.get(&key).await? {
            let stored = StoredAccount { email, ..stored };
            store.put(&key, &stored, version).await?;
        }
    }
    Ok(account)
}

/// Deletes the stored account if `failure` says that the CA does not know it. The next order then
/// creates another.
pub async fn forget_account_if_unknown(
    store: &SharedStore,
    keys: &StoreKeys,
    failure: &anyhow::Error,
) {
    if let Some(Error::Api(problem)) = failure.downcast_ref()
        && problem.r#type.as_deref() == Some("urn:ietf:params:acme:error:accountDoesNotExist")
        && let Ok(Some((_, version))) = store.get::<StoredAccount>(&keys.account()).await
    {
        store.delete(&keys.account(), version).await.ok();
    }
}

/// An HTTPS client in place of the ACME library's, which has no timeout and takes only one private
/// root certificate.
struct CaClient(reqwest::Client);

impl CaClient {
    fn new(settings: &AcmeSettings) -> reqwest::Result<Self> {
        let mut builder = reqwest::Client::builder()
            .https_only(true)
            .timeout(REQUEST_TIMEOUT);
        if let Some(ca) = &settings.ca {
            let roots = ca
                .der()
                .iter()
                .map(|der| reqwest::Certificate::from_der(der));
            builder = builder.tls_certs_only(roots.collect::<Result<Vec<_>, _>>()?);
        }
        builder.build().map(Self)
    }
}

impl HttpClient for CaClient {
    fn request(
        &self,
        request: http::Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let client = self.0.clone();
        Box::pin(async move {
            let request = request.map(reqwest::Body::wrap);
            let response = async { client.execute(request.try_into()?).await };
            let response = response.await.map_err(|e| Error::Other(e.into()))?;
            Ok(http::Response::<reqwest::Body>::from(response).into())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::certs::acme::tests::{released_keys, released_record};

    /// The credentials are in the ACME library's format, so its next version may break them.
    #[tokio::test]
    async fn the_released_account_is_read() {
        let stored: StoredAccount = released_record(&released_keys().account()).await;
        assert_eq!(stored.email.as_deref(), Some("ops@shop.test"));
        let credentials = serde_json::to_value(stored.credentials).unwrap();
        let id = "https://127.0.0.1:19443/my-account/757888bf9ad0c8af";
        assert_eq!(credentials["id"], id);
        assert_eq!(credentials["directory"], "https://127.0.0.1:19443/dir");
        let key = credentials["key_pkcs8"].as_str().unwrap();
        assert!(key.ends_with("K8_rj1F0gzm0mXqxHj74o3TmLg7"), "{key}");
    }
}
