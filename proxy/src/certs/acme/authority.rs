//! The ACME account that all replicas share.
//!
//! The first replica to place an order creates the account, and saves its credentials in the shared
//! store.

use anyhow::{Context, ensure};
use instant_acme::{
    Account, AccountBuilder, AccountCredentials, Error, ExternalAccountKey, NewAccount,
};
use serde::{Deserialize, Serialize};
use tagway_config::AcmeSettings;
use tagway_discovery::{Record, SharedStore, Version};

use super::StoreKeys;
use super::client::CaClient;

/// The context of a failure that every host's order would meet, since they share the account.
#[derive(Debug, thiserror::Error)]
#[error("cannot {0}")]
pub struct AccountFailure(&'static str);

/// The account's record in the shared store.
#[derive(Serialize, Deserialize)]
struct StoredAccount {
    credentials: AccountCredentials,
    email: Option<String>,
    /// The ID of the external account that it is bound to.
    #[serde(default)]
    eab_kid: Option<String>,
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
    let eab_kid = settings.eab.as_ref().map(|eab| eab.kid.clone());
    let found = store.get::<StoredAccount>(&key).await?;
    let version = found
        .as_ref()
        .map_or(Version::ABSENT, |(_, version)| *version);
    // A binding is made when an account is created, so another binding takes another account.
    let usable = found.filter(|(stored, _)| eab_kid.is_none() || stored.eab_kid == eab_kid);
    let Some((stored, _)) = usable else {
        let created = create_account(builder, settings, contact.as_slice()).await;
        let (account, credentials) = created.context(AccountFailure("create an account"))?;
        let stored = StoredAccount {
            credentials,
            email,
            eab_kid,
        };
        let written = store.put(&key, &stored, version).await?;
        ensure!(written.is_some(), "another replica created an account too");
        return Ok(account);
    };
    let account = builder.from_credentials(stored.credentials).await?;
    if stored.email != email {
        let updated = account.update_contacts(contact.as_slice()).await;
        updated.context(AccountFailure("change the account's email"))?;
        // Read the record again, because opening the account consumed its credentials.
        if let Some((stored, _)) = store.get(&key).await? {
            let stored = StoredAccount { email, ..stored };
            store.put(&key, &stored, version).await?;
        }
    }
    Ok(account)
}

async fn create_account(
    builder: AccountBuilder,
    settings: &AcmeSettings,
    contact: &[&str],
) -> anyhow::Result<(Account, AccountCredentials)> {
    let new = NewAccount {
        contact,
        terms_of_service_agreed: true,
        only_return_existing: false,
    };
    let eab = settings.eab.as_ref();
    let eab = eab.map(|eab| ExternalAccountKey::new(eab.kid.clone(), eab.reveal_hmac()));
    let created = builder
        .create(&new, settings.directory.clone(), eab.as_ref())
        .await;
    let table = match &settings.resolver {
        Some(name) => format!("[acme.resolver.{name}.eab]"),
        None => "[acme.eab]".to_owned(),
    };
    match &created {
        Err(Error::Api(_)) if eab.is_some() => {
            created.context(format!("the CA refuses it with the external account binding in {table}"))
        }
        Err(cause) if is_problem(cause, "externalAccountRequired") => created.context(format!(
            "the CA requires an external account binding: put the kid and hmac that it gave you in {table}"
        )),
        _ => Ok(created?),
    }
}

/// Whether the CA answered with the error type of this name (RFC 8555, section 6.7).
fn is_problem(error: &Error, name: &str) -> bool {
    let wanted = format!("urn:ietf:params:acme:error:{name}");
    matches!(error, Error::Api(problem) if problem.r#type.as_ref() == Some(&wanted))
}

/// Deletes the stored account if `failure` says that the CA does not know it. The next order then
/// creates another.
pub async fn forget_account_if_unknown(
    store: &SharedStore,
    keys: &StoreKeys,
    failure: &anyhow::Error,
) {
    if let Some(error) = failure.downcast_ref()
        && is_problem(error, "accountDoesNotExist")
        && let Ok(Some((_, version))) = store.get::<StoredAccount>(&keys.account()).await
    {
        store.delete(&keys.account(), version).await.ok();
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
