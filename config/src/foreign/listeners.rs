//! Lets tagway's own listeners replace the translated ones of the same kind.
//!
//! A listener without a name takes over the name of the one that it replaces, so that
//! `--listen :8080` moves an entry point with its routes and guards. Translated settings of a
//! listener that is gone are dropped, and that is listed.

use toml::Value;

use super::{Finding, Translation};
use crate::{Listener, Overrides};

/// The tables whose keys, and the arrays whose items, are names of listeners.
const BY_LISTENER: [&[&str]; 4] = [
    &["listener_filters"],
    &["proxy_protocol"],
    &["private_listeners"],
    &["traefik", "entry_points"],
];

/// Replaces the translated listeners of each kind for which `own` has some. Fails if a listener
/// with guards would give way to one with a new name, which would serve its routes unguarded.
pub(crate) fn replace_listeners(
    translation: &mut Translation,
    own: &mut Overrides,
) -> Result<(), String> {
    let arrays =
        ["listen", "listen_tls", "listen_tcp", "listen_udp"].map(|key| translation.get(&[key]));
    let items = arrays.into_iter().filter_map(|it| it?.as_array()).flatten();
    let old_names: Vec<_> = items.filter_map(name_of).collect();
    let plain = Some(&mut own.listen).filter(|listeners| !listeners.is_empty());
    let mut kinds = [
        ("listen", plain),
        ("listen_tls", own.listen_tls.as_mut()),
        ("listen_tcp", own.listen_tcp.as_mut()),
        ("listen_udp", own.listen_udp.as_mut()),
    ];
    let given = kinds.iter().filter_map(|(_, given)| given.as_deref());
    let mut names: Vec<_> = given.flatten().map(|it| it.name.clone()).collect();
    let mut gone = Vec::new();
    for (key, given) in &mut kinds {
        let Some(Value::Array(translated)) = translation.table.get_mut(*key) else {
            continue;
        };
        // A name that is given anew, even for another kind, is no longer the translated listener's.
        translated.retain(|item| name_of(item).is_none_or(|name| !names.contains(&name)));
        let Some(given) = given else {
            continue;
        };
        // An unnamed listener would be called `web` or `websecure` anyway, so that one comes first.
        translated
            .sort_by_key(|item| !matches!(name_of(item).as_deref(), Some("web" | "websecure")));
        let mut replaced = translated
            .iter()
            .filter_map(|item| Some((name_of(item)?, item)));
        let unnamed = given.iter_mut().filter(|it| it.name.is_empty());
        for (listener, (name, _)) in unnamed.zip(&mut replaced) {
            listener.name.clone_from(&name);
            names.push(name);
        }
        gone.extend(replaced.map(|(name, item)| (*key, name, item.clone())));
        translation.table.remove(*key);
    }
    let given = kinds.iter().filter_map(|(_, given)| given.as_deref());
    let given: Vec<_> = given.flatten().collect();
    move_redirects(translation, &given);
    let newcomer = given.iter().find(|it| !old_names.contains(&it.name));
    for (key, name, written) in gone {
        if newcomer.is_some() && has_guards(translation, &name) {
            return Err(format!(
                "the listener {name} has middlewares or TLS options, which a listener of another name would lack: add {name}=ADDR to `{key}`"
            ));
        }
        forget(translation, &name);
        let origin = translation.origin(&[key.to_owned()], written.as_str());
        let (file, line) = origin.unwrap_or_default();
        let finding = Finding {
            file: file.to_owned(),
            line: line.unwrap_or(1),
            key: format!("listener {name}"),
            effect: format!(
                "tagway's own `{key}` replaces it, so its settings and the routes that name it are not in force. To keep them, add {name}=ADDR to `{key}`"
            ),
            harmless: false,
        };
        translation.findings.push(finding);
    }
    Ok(())
}

/// Whether a listener's translated settings may decide who passes.
fn has_guards(translation: &Translation, name: &str) -> bool {
    let paths: [&[&str]; 4] = [
        &["listener_filters", name],
        &["traefik", "entry_points", name, "middlewares"],
        &["traefik", "entry_points", name, "tls", "options"],
        &["traefik", "entry_points", name, "shut"],
    ];
    paths.iter().any(|path| translation.get(path).is_some())
}

/// Makes each redirection to an entry point follow that entry point to its new port.
fn move_redirects(translation: &mut Translation, given: &[&Listener]) {
    let traefik = translation.table.get_mut("traefik");
    let Some(Value::Table(entry_points)) = traefik.and_then(|it| it.get_mut("entry_points")) else {
        return;
    };
    for (from, to) in &translation.redirect_targets {
        let redirect = entry_points
            .get_mut(from)
            .and_then(|it| it.get_mut("redirect"));
        let port = redirect.and_then(|it| it.get_mut("port"));
        let is_moved = |it: &&&Listener| it.name == *to && it.address.port() != 0;
        if let (Some(port), Some(moved)) = (port, given.iter().find(is_moved)) {
            *port = Value::Integer(moved.address.port().into());
        }
    }
}

fn name_of(written: &Value) -> Option<String> {
    let listener: Listener = written.as_str()?.parse().ok()?;
    Some(listener.name).filter(|name| !name.is_empty())
}

/// Drops the translated settings of a listener.
fn forget(translation: &mut Translation, name: &str) {
    for path in BY_LISTENER {
        let first = translation.table.get_mut(path[0]);
        let mut rest = path[1..].iter();
        match first.and_then(|first| rest.try_fold(first, |value, key| value.get_mut(*key))) {
            Some(Value::Table(table)) => table.retain(|key, _| !key.eq_ignore_ascii_case(name)),
            Some(Value::Array(items)) => items.retain(|item| item.as_str() != Some(name)),
            _ => {}
        }
    }
}
