//! Translates Fabio's certificate sources of the types `vault` and `vault-pki` into `[vault]`.

use std::time::Duration;

use toml::Value;

use super::keys::{Keys, Property};
use super::records::Record;
use crate::vault::ANY_DOMAIN;

/// Fabio reads no more often than this.
const MIN_REFRESH: Duration = Duration::from_secs(1);
/// Fabio renews at least this long before the expiry.
const MIN_RENEW_BEFORE: Duration = Duration::from_secs(3600);

/// Adds the folder `cert` of a source of the type `vault`.
pub(super) fn add_kv(
    keys: &mut Keys<'_>,
    record: &mut Record,
    cert: &Property,
) -> Result<(), String> {
    keys.out.push(&["vault", "kv"], &*cert.value);
    if let Some(option) = record.take("refresh") {
        match option.duration()? {
            Some(span) => keys.set_duration(&["vault", "refresh"], span.max(MIN_REFRESH)),
            None => keys.difference(&option, "tagway goes on looking for changes"),
        }
    }
    translate_token(keys, record);
    Ok(())
}

/// Sets the role `cert` of a source of the type `vault-pki`.
pub(super) fn add_pki(
    keys: &mut Keys<'_>,
    record: &mut Record,
    cert: &Property,
) -> Result<(), String> {
    translate_token(keys, record);
    let refresh = record.take("refresh");
    if !set_once(keys, "pki", &cert.value) {
        let effect = "tagway has one PKI role for all listeners, and uses the first";
        keys.unsupported(cert, effect);
        return Ok(());
    }
    keys.out.set(&["vault", "domains"], ANY_DOMAIN);
    let effect = "tagway has certificates issued for the exact hosts of TLS routes, as far as the role allows, and never for a name that only a client asks for. Set domains in [vault] to narrow that";
    keys.difference(cert, effect);
    if let Some(option) = refresh
        && let Some(span) = option.duration()?
    {
        keys.set_duration(&["vault", "renew_before"], span.max(MIN_RENEW_BEFORE));
    }
    Ok(())
}

/// Reads `vaultfetchtoken`. No message quotes it, since it may be a token by mistake.
fn translate_token(keys: &mut Keys<'_>, record: &mut Record) {
    let Some(option) = record.take("vaultfetchtoken") else {
        return;
    };
    let (kind, place) = option.value.split_once(':').unwrap_or_default();
    let (key, other_key) = match kind.trim().to_ascii_lowercase().as_str() {
        "file" => ("token_file", "token_variable"),
        "env" => ("token_variable", "token_file"),
        _ => {
            let effect = "it is neither file:PATH nor env:NAME, so tagway uses VAULT_TOKEN";
            keys.unsupported(&option, effect);
            return;
        }
    };
    if keys.out.get(&["vault", other_key]).is_some() || !set_once(keys, key, place.trim()) {
        let effect = "tagway has one token for all of Vault, and uses the first";
        keys.unsupported(&option, effect);
    }
}

/// Sets a key of `[vault]`. Returns false if an earlier source gave it another value, which stays.
fn set_once(keys: &mut Keys<'_>, key: &str, value: &str) -> bool {
    if let Some(earlier) = keys.out.get(&["vault", key]).and_then(Value::as_str) {
        return earlier == value;
    }
    keys.out.set(&["vault", key], value);
    true
}
