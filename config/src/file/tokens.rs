//! Validates the config file's `[[token]]` tables.
//!
//! The tables are read as plain values, since serde's own errors quote what they cannot use, and
//! that may be a secret in the wrong place.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Deserializer, de};
use toml::{Spanned, Value};

use super::error::FileError;
use crate::text::{canonical_name, split_list, unknown_name_error};
use crate::{NamedToken, Secret, check_expanded, check_name, pem};

const KEYS: [&str; 5] = ["name", "secret", "secret_file", "can", "services"];
const BUILT_IN_NAMES: [&str; 4] = [
    NamedToken::ADMIN,
    NamedToken::ADMIN_READ,
    NamedToken::LOCAL,
    NamedToken::TAGWAY,
];
const MAX_NAME_LEN: usize = 64;

pub(super) type TokenTable = BTreeMap<Spanned<String>, Value>;

pub(super) fn tables<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Vec<Spanned<TokenTable>>, D::Error> {
    let advice = "write each token as a [[token]] table, with `name`, `secret` and `can`";
    Vec::deserialize(from).map_err(|_| de::Error::custom(advice))
}

/// Validates the tables. `built_in` holds the names and secrets of the two tokens that need no
/// table.
pub(super) fn validate(
    tables: &[Spanned<TokenTable>],
    built_in: [(&str, &Option<Secret>); 2],
) -> Result<Vec<NamedToken>, FileError> {
    let mut tokens = Vec::<NamedToken>::new();
    for table in tables {
        let token = token(table)?;
        let name = &token.name;
        if tokens.iter().any(|it| it.name.eq_ignore_ascii_case(name)) {
            let cause = format!("two tokens are named {name:?}: give each a name of its own");
            return Err(FileError::at(table, cause));
        }
        let named = tokens.iter().map(|it| (&*it.name, Some(&it.secret)));
        let mut others = named.chain(
            built_in
                .iter()
                .map(|(name, secret)| (*name, secret.as_ref())),
        );
        if let Some((other, _)) = others.find(|(_, secret)| *secret == Some(&token.secret)) {
            let cause = format!(
                "the tokens {other:?} and {name:?} have the same secret: give each a secret of its own"
            );
            return Err(FileError::at(table, cause));
        }
        tokens.push(token);
    }
    Ok(tokens)
}

fn token(table: &Spanned<TokenTable>) -> Result<NamedToken, FileError> {
    let (mut name, mut secret, mut can_write, mut services) = (None, None, None, None);
    for (key, value) in table.get_ref() {
        let result = match canonical_name(key.get_ref()).as_str() {
            "name" => read_name(value).map(|it| name = Some(it)),
            "secret" | "secret-file" if secret.is_some() => {
                Err("give a token `secret` or `secret_file`, not both".into())
            }
            "secret" => read_secret(value).map(|it| secret = Some(it)),
            "secret-file" => read_secret_file(value).map(|it| secret = Some(it)),
            "can" => read_can_write(value).map(|it| can_write = Some(it)),
            "services" => read_services(value).map(|it| services = Some(it)),
            _ => Err(unknown_name_error("key", key.get_ref(), &KEYS)),
        };
        result.map_err(|cause| FileError::at(key, cause))?;
    }
    let name = name.ok_or_else(|| FileError::at(table, "a token needs a `name`"))?;
    let needs = |what| FileError::at(table, format!("the token {name:?} needs {what}"));
    Ok(NamedToken {
        secret: secret.ok_or_else(|| needs("`secret` or `secret_file`"))?,
        can_write: can_write.ok_or_else(|| needs("can = \"read\" or can = \"write\""))?,
        services,
        name,
    })
}

fn read_name(value: &Value) -> Result<String, String> {
    let name = value.as_str().unwrap_or_default().trim();
    if name.is_empty() || name.len() > MAX_NAME_LEN || name.contains(char::is_control) {
        return Err(format!(
            "write a token's `name` in quotes, as one line of 1 to {MAX_NAME_LEN} bytes"
        ));
    }
    if BUILT_IN_NAMES.contains(&name.to_ascii_lowercase().as_str()) {
        return Err(format!(
            "the name {name:?} has a meaning of its own in the audit trail: choose another"
        ));
    }
    Ok(name.to_owned())
}

fn read_secret(value: &Value) -> Result<Secret, String> {
    let text = value.as_str().ok_or("write a token's `secret` in quotes")?;
    secret_in("the token's `secret`", text)
}

fn read_secret_file(value: &Value) -> Result<Secret, String> {
    let path = value.as_str().map(str::trim).filter(|it| !it.is_empty());
    let path = path.ok_or("write the path of a token's `secret_file` in quotes")?;
    let bytes = pem::read(Path::new(path)).map_err(|cause| format!("`secret_file`: {cause}"))?;
    let text = String::from_utf8_lossy(&bytes);
    let place = format!("the `secret_file` {path}");
    secret_in(&place, text.trim_start_matches('\u{feff}'))
}

/// Accepts a secret that a client can send in a header. Messages call its origin `place`.
fn secret_in(place: &str, text: &str) -> Result<Secret, String> {
    let secret = Secret::new(text).ok_or_else(|| format!("{place} is empty"))?;
    check_expanded(place, secret.reveal())?;
    if secret.reveal().contains(|c| !matches!(c, ' '..='~')) {
        return Err(format!(
            "{place} must hold one line of ASCII, since clients send it in a header"
        ));
    }
    Ok(secret)
}

fn read_can_write(value: &Value) -> Result<bool, String> {
    match value.as_str().map(canonical_name).as_deref() {
        Some("read") => Ok(false),
        Some("write") => Ok(true),
        _ => Err("write can = \"read\" or can = \"write\"".into()),
    }
}

fn read_services(value: &Value) -> Result<BTreeSet<String>, String> {
    let items = match value {
        Value::Array(items) => items.as_slice(),
        only => std::slice::from_ref(only),
    };
    let mut services = BTreeSet::new();
    for item in items {
        let text = item.as_str().ok_or("write `services` as names in quotes")?;
        for name in split_list(text) {
            check_name(name).map_err(|cause| format!("in `services`, {cause}"))?;
            services.insert(name.to_ascii_lowercase());
        }
    }
    if services.is_empty() {
        return Err(
            "`services` is empty: name the token's services, or remove the key to allow all".into(),
        );
    }
    Ok(services)
}

#[cfg(test)]
mod tests {
    use crate::{Config, Overrides};

    fn parse(text: &str) -> Result<Config, String> {
        Config::parse("t.toml", text, &Overrides::default()).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_token_is_read_as_people_type_it() {
        let text = "[[token]]\nname = ' Shop CI '\nsecret = ' hush '\ncan = 'Write'\n\
            services = ['Shop', ' cart, API.prod ']";
        let token = parse(text).unwrap().tokens.remove(0);
        assert_eq!((&*token.name, token.secret.reveal()), ("Shop CI", "hush"));
        assert!(token.can_write);
        let services = Vec::from_iter(token.services.unwrap());
        assert_eq!(services, ["api.prod", "cart", "shop"]);
    }

    #[test]
    fn a_bad_token_is_refused_without_showing_its_secret() {
        let head = "[[token]]\nname = 'ci'\ncan = 'write'\n";
        let good = format!("{head}secret = 'hush'\n");
        for (text, expected) in [
            ("token = 'hush'".into(), "as a [[token]] table"),
            ("token = [\n'hush']".into(), "as a [[token]] table"),
            ("token = [\n{ sekret = 'hush' }]".into(), "mean `secret`?"),
            (head.to_owned(), "needs `secret` or `secret_file`"),
            (format!("{head}value = 'hush'"), "t.toml:4:1: unknown key"),
            (format!("{head}value = 'hush"), "t.toml:4:"),
            (format!("{head}secret = \"\"\"\nhush\\q\"\"\""), "t.toml:5:"),
            (format!("{head}secret = ' '"), "is empty"),
            (format!("{head}secret = \"hush\\nhush\""), "one line"),
            (format!("{head}secret = '${{hush}}'"), "placeholder"),
            (format!("{head}secret_file = '/no/such'"), "read /no/such"),
            (format!("{good}secret_file = 'a'"), "not both"),
            (format!("{good}services = []"), "`services` is empty"),
            (format!("{good}services = ['*']"), "is not a name"),
            (good.replace("'write'", "'hush'"), "can = \"read\""),
            (good.replace("can = 'write'", ""), "needs can"),
            (good.replace("'ci'", "'Local'"), "choose another"),
            (good.clone() + &good.replace("ci", "CI"), "are named"),
            (good.clone() + &good.replace("ci", "cd"), "same secret"),
            (format!("admin_token = 'hush'\n{good}"), "same secret"),
        ] {
            let error = parse(&text).unwrap_err();
            assert!(error.contains(expected), "{text}: {error}");
            assert!(!error.contains("hush"), "{error}");
        }
    }
}
