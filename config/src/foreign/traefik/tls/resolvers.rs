//! Translates one of Traefik's certificate resolvers to an `[acme.resolver.NAME]` table.

use toml::Table;

use super::{dns_challenge, text, texts};
use crate::acme::parse_email;
use crate::acme_eab::decode_hmac;
use crate::foreign::{Node, Translation};

/// The keys whose absence needs no action.
const HARMLESS: [(&str, &str); 2] = [
    ("keyType", "new certificates have ECDSA P-256 keys"),
    (
        "certificatesDuration",
        "a certificate is renewed when a third of its lifetime is left",
    ),
];

pub(super) fn translate(name: &str, mut resolver: Node, out: &mut Translation) {
    let path = format!("certificatesResolvers.{name}");
    if let Some(node) = resolver.take("tailscale") {
        let effect = "tagway gets no certificates from Tailscale";
        out.unsupported(node.line, &format!("{path}.tailscale"), effect);
    }
    if let Some(acme) = resolver.take("acme") {
        let table = translate_acme(&format!("{path}.acme"), acme, out);
        // Traefik agrees to the CA's terms without asking.
        out.set(&["acme", "accept_terms"], true);
        let name = name.to_ascii_lowercase();
        out.set(&["acme", "resolver", name.as_str()], table);
    }
    out.list_leftovers(&path, &resolver);
}

fn translate_acme(path: &str, mut acme: Node, out: &mut Translation) -> Table {
    let mut table = Table::new();
    let line = |acme: &Node, key: &str| acme.get(key).unwrap_or(acme).line;
    let email_line = line(&acme, "email");
    match text(&mut acme, "email").map(|email| parse_email(&email)) {
        Some(Ok(email)) => {
            table.insert("email".into(), email.into());
        }
        Some(Err(_)) => {
            let effect = "this is no email address, so the account has none";
            out.unsupported(email_line, &format!("{path}.email"), effect);
        }
        None => {}
    }
    if let Some(url) = text(&mut acme, "caServer") {
        table.insert("directory".into(), url.into());
    }
    let storage = text(&mut acme, "storage").unwrap_or_else(|| "acme.json".into());
    table.insert("import".into(), storage.into());

    let authorities_line = line(&acme, "caCertificates");
    let mut authorities = texts(&mut acme, "caCertificates");
    if authorities.is_empty() {
        // Traefik's ACME library reads this variable.
        let listed = std::env::var("LEGO_CA_CERTIFICATES").unwrap_or_default();
        let files = listed.split(':').filter(|file| !file.is_empty());
        authorities.extend(files.map(str::to_owned));
    }
    if authorities.len() > 1 {
        let effect = "only the first file is trusted: put all the CAs in it";
        out.unsupported(authorities_line, &format!("{path}.caCertificates"), effect);
    }
    if let Some(first) = authorities.into_iter().next() {
        table.insert("ca".into(), first.into());
    }

    dns_challenge::translate(path, &mut acme, &mut table, out);
    // Every plain listener answers the HTTP challenge.
    acme.take("httpChallenge");
    let tls_challenge = acme.take("tlsChallenge");
    if tls_challenge.is_some_and(|it| it.text() != Some("false")) {
        table.insert("challenge".into(), "tls-alpn-01".into());
    }
    if let Some(eab) = translate_eab(path, &mut acme, out) {
        table.insert("eab".into(), eab.into());
    }
    for (key, effect) in HARMLESS {
        if let Some(node) = acme.take(key) {
            out.difference(node.line, &format!("{path}.{key}"), effect);
        }
    }
    out.list_leftovers(path, &acme);
    table
}

fn translate_eab(path: &str, acme: &mut Node, out: &mut Translation) -> Option<Table> {
    let mut eab = acme.take("eab")?;
    let path = format!("{path}.eab");
    let (kid, hmac) = (text(&mut eab, "kid"), text(&mut eab, "hmacEncoded"));
    out.list_leftovers(&path, &eab);
    match (kid, hmac) {
        (None, None) => None,
        (Some(kid), Some(hmac)) if decode_hmac(&hmac).is_some() => Some(Table::from_iter([
            ("kid".into(), kid.into()),
            ("hmac".into(), hmac.into()),
        ])),
        _ => {
            let effect =
                "it needs a kid, and an hmacEncoded in base64url, so the account gets no binding";
            out.unsupported(eab.line, &path, effect);
            None
        }
    }
}
