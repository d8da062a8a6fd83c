//! Recognizes text that a shell or a template engine was meant to replace, such as `${TOKEN}`.
//!
//! A password may hold any of the same characters, so the text between them must look like a
//! variable's name.

use std::sync::LazyLock;

use regex::Regex;

/// The forms that are placeholders when they make up the whole text, whatever they enclose.
const WHOLE: [&str; 9] = [
    r"\$?\$\{.*\}",
    r"\$\(.+\)",
    r"`[A-Za-z/].*`",
    r"\$?\{\{.*\}\}",
    r"\[\[ .+ \]\]",
    r"<%.+%>",
    r"\$[A-Z0-9]*(?:TOKEN|SECRET|PASSWORD|KEY)",
    r"(?:\$[A-Z_]{3,}[0-9]{0,2}){2,}",
    r"(?i:\$env:[A-Za-z0-9_]+|\{env\.[A-Za-z0-9_]+\}|\{\$[A-Za-z0-9_]+(:.*)?\}|\$[a-z]*token|%[a-z]*token%)",
];
/// The name of a variable, as opposed to random characters: words in one letter case.
const NAME: &str = r"(?:[A-Z]+[0-9]{0,2}|[A-Z0-9]*_[A-Z0-9_]+|[a-z]+|[a-z0-9]*_[a-z0-9_]+)";
/// Inside other text, a name must be less likely to come about by chance.
const LONG_NAME: &str = r"(?:[A-Z]{3,}[0-9]{0,2}|[A-Z][A-Z0-9]*_[A-Z0-9_]+)";

static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| {
    let whole = WHOLE.join("|");
    let bare = format!(r"\$?\${NAME}|%{NAME}%|@{LONG_NAME}@|__{LONG_NAME}__|#\{{{NAME}\}}");
    let inside = [
        format!(
            r"\$\{{ ?(?:{LONG_NAME}|[A-Za-z][a-z][A-Za-z_.]+|[a-z][a-z_.]{{2,}}|[A-Z]) ?(?:[:?-][^}}]*)?\}}"
        ),
        format!(r"\$\((?:{LONG_NAME}|[a-z]+ [^)]+)\)"),
        format!(
            r"\{{\{{(?:-? [^}}]+|(?:env|key|with) [^}}]+|\.[A-Za-z][A-Za-z0-9_.]+ ?|{LONG_NAME}|[a-z_]{{3,}})\}}\}}"
        ),
        format!(r"(?:^|[ /:=_-])(?:\${LONG_NAME}|\$[a-z_]*token|%{LONG_NAME}%)(?:$|[ /:&?@.-])"),
    ];
    let inside = inside.join("|");
    Regex::new(&format!("(?s)^(?:{whole}|{bare})$|{inside}")).expect("a valid pattern")
});

pub(crate) fn has_placeholder(text: &str) -> bool {
    // Some readers of environment files leave the quotes on.
    let text = text.trim().trim_matches(['"', '\'']);
    // Most text has none of these characters, and then the pattern need not be compiled.
    let has_mark = text.contains(['$', '%', '{', '`', '@', '[']) || text.starts_with("__");
    has_mark && !is_password_hash(text) && PLACEHOLDER.is_match(text)
}

/// Whether `text` has the form `$apr1$SALT$HASH`, whose salt could pass for a variable's name.
fn is_password_hash(text: &str) -> bool {
    let fields: Vec<_> = text.split('$').collect();
    matches!(fields[..], ["", scheme, _, _, ..]
        if !scheme.is_empty() && scheme.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-'))
}

/// Refuses a flag or variable whose `value` holds a placeholder such as `${TOKEN}`.
/// The error names the setting by `name`, and shows nothing of the value.
pub fn check_expanded(name: &str, value: &str) -> Result<(), String> {
    if has_placeholder(value) {
        return Err(format!(
            "{name} holds a placeholder like ${{NAME}} that nothing has replaced: give the value itself"
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_forms_that_people_type_are_found() {
        for text in [
            "${TOKEN}",
            " ${token}\r\n",
            "\"${TOKEN}\"",
            "${X}",
            "$X",
            "$TOKEN",
            "$token",
            "$adminToken",
            "$K8S_TOKEN_2",
            "$${TOKEN}",
            "${TOKEN:-fallback}",
            "${TOKEN:?set it}",
            "${env:Token}",
            "${{ secrets.TOKEN }}",
            "$(cat /run/secrets/token)",
            "$(TOKEN)",
            "`cat token`",
            "{{ env \"X\" }}",
            "{{.Token}}",
            "{{ with secret \"a\" }}{{ .Data.b }}{{ end }}",
            "[[ .token ]]",
            "<%= token %>",
            "%X%",
            "%ADMIN_TOKEN%",
            "$env:Token",
            "{env.TOKEN}",
            "{$TOKEN}",
            "@TOKEN@",
            "__TOKEN__",
            "Bearer $TOKEN",
            "Bearer {{ env \"X\" }}",
            "prod-${TOKEN}",
            "prod-${Token}",
            "prod-$token",
            "$K8STOKEN",
            "$PREFIX$TOKEN",
            "${A}${B}x",
            "me:$PASSWORD",
            "https://chat.test/hooks/${HOOK_ID}/x",
            "https://chat.test/?key=%API_KEY%",
            "https://${var.host}/",
        ] {
            assert!(has_placeholder(text), "{text}");
        }
    }

    #[test]
    fn real_secrets_and_groups_of_a_rewrite_are_not() {
        for text in [
            "$2y$05$ABCDEFGHIJKLMNOPQRSTU./ABCDEFGHIJKLMNOPQRSTUVWXYZ0123",
            "$apr1$SALT/$ABCDEFG.HIJKLMNOPQRSTU",
            "me:$apr1$H6uskkkW$IgXLP6ewTrSuBkTrqE8wj/",
            "$argon2id$v=19$m=65536,t=3,p=4$c2FsdA$aGFzaA",
            "{SHA}W6ph5Mm5Pz8GgiULbPgzG37mj9g=",
            "pa$$word",
            "pa$SWORD",
            "$uperSecret",
            "$xK9fP2mQ7",
            "$A7K2M9Q4",
            "$3cr3t",
            "k9${x",
            "a{{b",
            "100%sure%",
            "%aB3x%",
            "money$",
            "https://chat.test/%C3%A9/%AB%CD%20x",
            "/new/${1}/$2",
            "é$é",
        ] {
            assert!(!has_placeholder(text), "{text}");
        }
    }
}
