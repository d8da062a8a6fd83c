//! Translates `proxy.cs`, Fabio's certificate sources, and the TLS options of its listeners.
//!
//! Each of Fabio's listeners has its own source, while all of tagway's share one set of
//! certificates and one client CA. A listener whose client CA cannot be that one is shut.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use toml::Table;

use super::keys::{Keys, Property};
use super::listeners::{Listener, shut};
use super::records::Record;
use super::vault;

const TYPES: [&str; 6] = ["file", "path", "http", "consul", "vault", "vault-pki"];
const TLS_1_3: u16 = 0x0304;

/// Which clients a certificate source admits.
#[derive(Clone)]
enum Clients {
    Anyone,
    /// Those with a certificate from a CA in the files that this option leads to.
    SignedBy(Property, Vec<String>),
    /// The option cannot be honoured, for this cause.
    Unknown(Property, &'static str),
}

pub(super) fn translate(keys: &mut Keys<'_>, listeners: &[Listener]) -> Result<(), String> {
    let list = keys.take_or("proxy.cs", "");
    let mut records = BTreeMap::new();
    for mut record in Record::all_in(&list)? {
        records.insert(record.require("cs")?.value, record);
    }
    let mut sources = BTreeMap::<&str, Clients>::new();
    let mut secure = Vec::new();
    for listener in listeners {
        let Some(source) = &listener.source else {
            continue;
        };
        let name = source.value.as_str();
        if let Some(mut record) = records.remove(name) {
            sources.insert(name, translate_source(keys, &mut record)?);
        }
        let unknown = || source.error(format!("proxy.cs has no source named {name:?}"));
        secure.push((listener, sources.get(name).ok_or_else(unknown)?.clone()));
    }
    if sources.len() > 1 {
        let effect = "every TLS listener offers the certificates of all sources";
        keys.difference(&list, effect);
    }
    let has = |path: &[&str]| keys.out.get(path).is_some();
    // A source that cannot be read must not keep the other listeners from starting.
    if !secure.is_empty() && !has(&["cert_dir"]) && !has(&["tls", "certificate"]) {
        keys.out.set(&["tls", "self_signed"], true);
    }
    translate_client_ca(keys, &secure);
    let secure: Vec<_> = secure.into_iter().map(|(listener, _)| listener).collect();
    translate_min_version(keys, &secure)?;
    translate_max_version(keys, &secure)?;
    translate_strict_match(keys, &secure)
}

fn translate_source(keys: &mut Keys<'_>, record: &mut Record) -> Result<Clients, String> {
    let written_type = record.require("type")?;
    let (kind, cert) = (written_type.one_of(&TYPES)?, record.require("cert")?);
    match kind {
        "file" => {
            let key = record.take("key").unwrap_or_else(|| cert.clone());
            add_certificate(keys, &cert.value, &key.value);
        }
        "path" => add_folder(keys, &cert)?,
        "vault" => vault::add_kv(keys, record, &cert)?,
        "vault-pki" => vault::add_pki(keys, record, &cert)?,
        _ => {
            let effect = format!(
                "tagway reads no certificates from a source of the type {kind}, so clients get one that they do not trust. Put them in cert_dir or Vault, or use [acme]"
            );
            keys.unsupported(&written_type, effect);
        }
    }
    let mut clients = match (record.is_blank("clientca"), record.take("clientca")) {
        // This is what a `${NAME}` leaves if its variable is not set.
        (true, _) => Clients::Unknown(written_type, "the source's clientca= is empty"),
        (_, None) => Clients::Anyone,
        (_, Some(file)) if kind == "file" => Clients::SignedBy(file.clone(), vec![file.value]),
        (_, Some(folder)) if kind == "path" => authorities_in(keys, folder)?,
        (_, Some(other)) => Clients::Unknown(other, "tagway reads a client CA only from files"),
    };
    for (name, option) in record.leftovers() {
        match name {
            "refresh" => keys.difference(&option, "tagway looks for changes every second"),
            "caupgcn" => keys.unsupported(&option, "a client's certificate must come from a CA"),
            // These say how to reach a source of a type that has been listed above.
            "hdr" | "vaultfetchtoken" => {}
            _ if name.contains("client") || name.ends_with("ca") => {
                clients = Clients::Unknown(option, "this unknown option may name a client CA");
            }
            _ => keys.unsupported(&option, "this option is unknown, and has no effect"),
        }
    }
    Ok(clients)
}

fn add_certificate(keys: &mut Keys<'_>, cert: &str, key: &str) {
    let mut table = Table::new();
    table.insert("cert".into(), cert.into());
    table.insert("key".into(), key.into());
    keys.out.push(&["tls", "certificate"], table);
}

/// Makes the first folder `cert_dir`, and adds the certificates in any other one by one.
fn add_folder(keys: &mut Keys<'_>, folder: &Property) -> Result<(), String> {
    let Some(cert_dir) = keys.out.get(&["cert_dir"]) else {
        keys.out.set(&["cert_dir"], &*folder.value);
        return Ok(());
    };
    if cert_dir.as_str() == Some(&folder.value) {
        return Ok(());
    }
    for file in pem_files(keys, folder)? {
        if let Some(stem) = file.strip_suffix("-cert.pem") {
            add_certificate(keys, &file, &format!("{stem}-key.pem"));
        } else if !file.ends_with("-key.pem") {
            add_certificate(keys, &file, &file);
        }
    }
    Ok(())
}

/// Reads the `clientca` of a source of the type `path`, which names a folder or a file.
fn authorities_in(keys: &mut Keys<'_>, option: Property) -> Result<Clients, String> {
    let files = if Path::new(&option.value).is_file() {
        vec![option.value.clone()]
    } else {
        pem_files(keys, &option)?
    };
    if files.is_empty() {
        return Ok(Clients::Unknown(option, "the folder holds no .pem file"));
    }
    Ok(Clients::SignedBy(option, files))
}

fn pem_files(keys: &mut Keys<'_>, folder: &Property) -> Result<Vec<String>, String> {
    let listed = keys.out.inputs.list(Path::new(&folder.value));
    let mut files = listed.map_err(|cause| folder.error(cause))?;
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        name.ends_with(".pem") && !name.starts_with('.')
    });
    Ok(files.iter().map(|it| it.display().to_string()).collect())
}

/// Sets `client_ca` if all listeners that stay open agree on it.
fn translate_client_ca(keys: &mut Keys<'_>, secure: &[(&Listener, Clients)]) {
    let wanted = secure.iter().filter_map(|(_, clients)| match clients {
        Clients::Anyone => Some(None),
        Clients::SignedBy(_, files) => Some(Some(files)),
        Clients::Unknown(..) => None,
    });
    let is_agreed = BTreeSet::from_iter(wanted).len() == 1;
    for (listener, clients) in secure {
        match clients {
            Clients::Anyone => {}
            Clients::SignedBy(_, files) if is_agreed => {
                keys.out
                    .set(&["tls", "options", "default", "client_ca"], files.clone());
            }
            Clients::SignedBy(option, _) => {
                let cause = "tagway has one client CA for all TLS listeners, and these differ";
                shut(keys, listener, option, cause);
            }
            Clients::Unknown(option, cause) => shut(keys, listener, option, cause),
        }
    }
}

/// tagway has one minimum for all listeners, so it takes the highest.
fn translate_min_version(keys: &mut Keys<'_>, secure: &[&Listener]) -> Result<(), String> {
    let mut newest = Vec::new();
    for option in secure.iter().filter_map(|it| it.min_version.as_ref()) {
        match tls_version(option)? {
            TLS_1_3.. => newest.push(option),
            0x0303 => {}
            _ => keys.difference(option, "tagway accepts nothing older than TLS 1.2"),
        }
    }
    if let Some(option) = newest.first() {
        keys.out.set(&["tls", "min_version"], "1.3");
        if newest.len() < secure.len() {
            keys.unsupported(
                option,
                "every TLS listener needs TLS 1.3, not only this one",
            );
        }
    }
    Ok(())
}

/// tagway has one maximum for all listeners, so it keeps to TLS 1.2 only if all of them do.
fn translate_max_version(keys: &mut Keys<'_>, secure: &[&Listener]) -> Result<(), String> {
    let mut limited = Vec::new();
    for option in secure.iter().filter_map(|it| it.max_version.as_ref()) {
        if tls_version(option)? < TLS_1_3 {
            limited.push(option);
        }
    }
    match limited.first() {
        None => {}
        Some(_) if limited.len() == secure.len() => {
            keys.out
                .set(&["tls", "options", "default", "max_version"], "1.2");
        }
        Some(option) => keys.difference(option, "another listener has TLS 1.3, so all offer it"),
    }
    Ok(())
}

/// Reads a version's name, or its number in the protocol.
fn tls_version(option: &Property) -> Result<u16, String> {
    let text = option.value.to_ascii_lowercase();
    let names = ["ssl30", "tls10", "tls11", "tls12", "tls13"];
    let named = (0x0300..).zip(names).find(|(_, name)| *name == text);
    let number = match text.strip_prefix("0x") {
        Some(digits) => u16::from_str_radix(digits, 16).ok(),
        None => text.parse().ok().filter(|number| *number >= 0x0300),
    };
    let version = named.map(|(version, _)| version).or(number);
    version.ok_or_else(|| option.error("write tls10, tls11, tls12 or tls13"))
}

fn translate_strict_match(keys: &mut Keys<'_>, secure: &[&Listener]) -> Result<(), String> {
    let mut strict = Vec::new();
    for option in secure.iter().filter_map(|it| it.strict_match.as_ref()) {
        if option.flag()? {
            strict.push(option);
        }
    }
    match strict.first() {
        None => {}
        Some(_) if strict.len() == secure.len() => {
            keys.out
                .set(&["tls", "options", "default", "sni_strict"], true);
        }
        Some(option) => {
            let effect = "it applies only if every TLS listener has it, so a client that asks for an unknown name gets the default certificate";
            keys.unsupported(option, effect);
        }
    }
    Ok(())
}
