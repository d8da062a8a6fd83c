//! Finds unexpanded placeholders, such as `${TOKEN}`, in the config file and the flags.
//!
//! tagway expands none of them. A placeholder in a secret is an error, since its text would become
//! the secret. Any other is a warning. No message shows the value.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::placeholder::has_placeholder;
use crate::{Overrides, Secret, Switch, check_expanded};

const CAUSE: &str = "holds a placeholder like ${NAME}, which tagway does not replace";
/// The keys whose values may hold a secret, each with the environment variable that can replace it.
const VARIABLES: [(&str, &str); 7] = [
    ("admin_token", "TAGWAY_ADMIN_TOKEN"),
    ("admin_read_token", "TAGWAY_ADMIN_READ_TOKEN"),
    ("rollout_webhook", "TAGWAY_ROLLOUT_WEBHOOK"),
    ("consul", "TAGWAY_CONSUL"),
    ("nomad", "TAGWAY_NOMAD"),
    ("otlp_endpoint", "TAGWAY_OTLP_ENDPOINT"),
    ("otlp-endpoint", "TAGWAY_OTLP_ENDPOINT"),
];
/// A header whose name contains one of these is taken to carry a secret.
const SECRET_HEADERS: [&str; 7] = [
    "auth",
    "token",
    "key",
    "secret",
    "pass",
    "cookie",
    "credential",
];
/// Bounds the work, since each finding costs a pass over the text to count lines.
const MAX_FINDINGS: usize = 20;

/// One value that holds a placeholder.
pub(super) struct Finding {
    /// The value's byte range in the file. `None` for a flag.
    pub span: Option<Range<usize>>,
    pub message: String,
    pub is_secret: bool,
}

/// Returns the placeholders in `text` and `flags`, with those in secrets first. Messages call the
/// file `name`.
pub(super) fn find(name: &str, text: &str, flags: &Overrides) -> Vec<Finding> {
    let mut findings = in_flags(flags);
    // A file with a syntax error is searched too, since a missing pair of quotes may be the cause.
    let (table, _) = DeTable::parse_recoverable(text);
    in_table(table.get_ref(), &mut Vec::new(), &mut findings);
    findings.sort_by_key(|finding| !finding.is_secret);
    findings.truncate(MAX_FINDINGS);
    for finding in &mut findings {
        if let Some(span) = &finding.span {
            let breaks = text.bytes().take(span.start).filter(|&byte| byte == b'\n');
            finding.message = format!("{name}:{}: {}", breaks.count() + 1, finding.message);
        }
    }
    findings
}

fn in_table<'a>(table: &'a DeTable<'_>, path: &mut Vec<&'a str>, findings: &mut Vec<Finding>) {
    let pattern = table.iter().find(|(key, _)| key.get_ref() == "from");
    let pattern = pattern.and_then(|(_, value)| value.get_ref().as_str());
    for (key, value) in table.iter() {
        path.push(key.get_ref());
        in_value(value, pattern.unwrap_or_default(), path, findings);
        path.pop();
    }
}

/// Searches one value. `pattern` is the `from` key of the value's table, or empty if there is none.
fn in_value<'a>(
    value: &'a Spanned<DeValue<'_>>,
    pattern: &str,
    path: &mut Vec<&'a str>,
    findings: &mut Vec<Finding>,
) {
    match value.get_ref() {
        DeValue::Table(table) => in_table(table, path, findings),
        DeValue::Array(items) => {
            for item in items.iter() {
                in_value(item, pattern, path, findings);
            }
        }
        DeValue::String(text)
            if has_placeholder(&without_own_placeholders(path, pattern, text)) =>
        {
            let variable = VARIABLES.iter().find(|(key, _)| path[..] == [*key]);
            let is_token = path[..] == ["token", "secret"];
            let is_login = matches!(
                path[..],
                ["consul_api" | "nomad_api", "token" | "http_auth"]
            );
            let advice = match variable {
                Some((_, variable)) => format!("remove the key, and set the variable {variable}"),
                None if is_token => "write the secret itself, or use `secret_file`".to_owned(),
                None => "write the value itself".to_owned(),
            };
            findings.push(Finding {
                span: Some(value.span()),
                message: format!("`{}` {CAUSE}: {advice}", path.join(".").escape_debug()),
                is_secret: variable.is_some() || is_token || is_login || is_secret_in_filter(path),
            });
        }
        _ => {}
    }
}

/// Removes from `text` the placeholders that tagway itself fills in for the key at `path`.
fn without_own_placeholders(path: &[&str], pattern: &str, text: &str) -> String {
    match path {
        ["traefik", "default_rule" | "constraints"] | ["filter", _, "from"] => String::new(),
        // Traefik's middlewares hold patterns, their groups and password hashes.
        ["traefik", "http", "middlewares", ..] => String::new(),
        ["filter", _, "to"] => {
            let after_brackets = pattern.split('<').skip(1);
            let groups = after_brackets.filter_map(|rest| Some(rest.split_once('>')?.0));
            groups.fold(text.to_owned(), |text, group| {
                text.replace(&format!("${{{group}}}"), "x")
                    .replace(&format!("${group}"), "x")
            })
        }
        // Traefik's replacements name the groups of a pattern in another tag.
        ["service", "tags"] if text.to_lowercase().contains(".replacement") => String::new(),
        _ => text.to_owned(),
    }
}

fn is_secret_in_filter(path: &[&str]) -> bool {
    match path {
        ["filter", _, "url"] => true,
        ["filter", _, "request", header] => {
            let header = header.to_lowercase();
            SECRET_HEADERS.iter().any(|part| header.contains(part))
        }
        _ => false,
    }
}

fn in_flags(flags: &Overrides) -> Vec<Finding> {
    let secret = |secret: &Option<Secret>| secret.as_ref().map(|it| it.reveal().to_owned());
    let url = |switch: &Option<Switch>| match switch {
        Some(Switch::On(url)) => url.clone(),
        _ => None,
    };
    let path = |path: &Option<std::path::PathBuf>| path.as_ref().map(|it| it.display().to_string());
    let secrets = [
        (
            "TAGWAY_ADMIN_TOKEN or TAGWAY_TOKEN",
            secret(&flags.admin_token),
        ),
        ("TAGWAY_ADMIN_READ_TOKEN", secret(&flags.admin_read_token)),
        ("TAGWAY_ROLLOUT_WEBHOOK", secret(&flags.rollout_webhook)),
        ("--consul", url(&flags.consul)),
        ("--nomad", url(&flags.nomad)),
        ("--otlp-endpoint", secret(&flags.otlp_endpoint)),
    ];
    let others = [
        ("--cert-dir", path(&flags.cert_dir)),
        ("--state-dir", path(&flags.state_dir)),
        ("--access-log", path(&flags.access_log)),
        ("--datacenter", flags.datacenter.clone()),
        ("--kv-prefix", flags.kv_prefix.clone()),
        ("--secret-prefix", flags.secret_prefix.clone()),
        ("--register-as", flags.register_as.clone()),
        ("--failover", Some(flags.failover.join(" "))),
        ("--nomad-namespaces", Some(flags.nomad_namespaces.join(" "))),
    ];
    let check = |(name, value): (&str, Option<String>), is_secret| {
        Some(Finding {
            span: None,
            message: check_expanded(name, &value?).err()?,
            is_secret,
        })
    };
    let secrets = secrets.into_iter().filter_map(|flag| check(flag, true));
    let others = others.into_iter().filter_map(|flag| check(flag, false));
    secrets.chain(others).collect()
}

#[cfg(test)]
mod tests {
    use crate::{Config, Overrides};

    fn parse(text: &str) -> Result<Config, String> {
        Config::parse("t.toml", text, &Overrides::default()).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_placeholder_in_a_secret_is_refused_and_not_shown() {
        let headers = "[filter.h]\ntype = 'headers'\nrequest =";
        for (text, expected) in [
            (
                "admin_token = '${T:-hush}'",
                "t.toml:1: `admin_token` holds",
            ),
            ("admin_token = '$hush'", "the variable TAGWAY_ADMIN_TOKEN"),
            ("admin_read_token = '%hush%'", "TAGWAY_ADMIN_READ_TOKEN"),
            (
                "rollout_webhook = 'https://a.test/hush/$HOOK'",
                "TAGWAY_ROLLOUT_WEBHOOK",
            ),
            ("consul = 'http://me:${hush}@a.test'", "TAGWAY_CONSUL"),
            (
                &format!("{headers} {{ Authorization = 'Bearer ${{hush}}' }}"),
                "t.toml:3: `filter.h.request.Authorization`",
            ),
        ] {
            let error = parse(text).unwrap_err();
            assert!(
                error.contains(expected) && !error.contains("hush"),
                "{error}"
            );
        }
        let config = parse("admin_token = 'pa$$w0rd$X'").unwrap();
        assert_eq!(config.admin_token.unwrap().reveal(), "pa$$w0rd$X");
    }

    #[test]
    fn any_other_is_a_warning_or_is_named_beside_the_error() {
        let warnings = parse("\nstate_dir = '$HOME/state'").unwrap().warnings;
        assert!(warnings[0].starts_with("t.toml:2: `state_dir` holds a placeholder"));
        for text in [
            "listen = ':${PORT}'",
            "timeout = '{{ env \"T\" }}'",
            "threads = $THREADS",
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains("placeholder"), "{error}");
        }
    }

    #[test]
    fn what_tagway_fills_in_itself_passes() {
        let text = "[traefik]\ndefault_rule = 'Host(`{{ normalize .Name }}.test`)'\n\
            [filter.r]\ntype = 'rewrite'\nfrom = '^/(a)/(?P<rest>.*)$'\nto = '/${1}/${rest}'\n\
            [[route]]\nmatch = '/'\nredirect = '301,https://$host$path'";
        assert_eq!(parse(text).unwrap().warnings, [""; 0]);
        let unknown_group = text.replace("${rest}", "${PREFIX}");
        assert_eq!(parse(&unknown_group).unwrap().warnings.len(), 1);
    }
}
